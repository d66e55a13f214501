"""One rank's model, data and optimizer: patched, verified and loaded, and then stepped."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.progress import MAX_NOTE_LENGTH, MAX_NOTES, RuntimeReport
from finetune_api.reasons import Reason
from finetune_trainer.base.devices import DTYPES
from finetune_trainer.base.mesh import join_ranks
from finetune_trainer.checks.loaded_weights import verify_loaded_weights
from finetune_trainer.checks.network import check_network
from finetune_trainer.checks.startup import TrainingSetup, Verified, verify
from finetune_trainer.data.images.processor import ImageProcessor
from finetune_trainer.data.prepared import LAST_LENIENT_RULES, Prepared
from finetune_trainer.kernels.attention.segmentwise import avoid_cudnn
from finetune_trainer.kernels.cpu.onednn import onednn_pays, use_onednn
from finetune_trainer.model.adaptation import find_adaptation
from finetune_trainer.model.architecture import find_architecture
from finetune_trainer.model.assembly import build_model
from finetune_trainer.model.build import ModelBuild
from finetune_trainer.model.dropout import switch_off_dropout
from finetune_trainer.model.flops import FlopsModel
from finetune_trainer.model.image_tower import load_tower
from finetune_trainer.model.images import ImageInputs
from finetune_trainer.model.ties import claims_tie
from finetune_trainer.model.tower_merging import merge_into_tower
from finetune_trainer.objectives.accumulation import Accumulator, Means, TokenCounts
from finetune_trainer.objectives.objective import find_objective
from finetune_trainer.objectives.scoring import Miss
from finetune_trainer.packing.balancing import PackingBudget
from finetune_trainer.packing.documents import Document
from finetune_trainer.packing.packer import MicroBatch
from finetune_trainer.training.feed import Feed, Split, has_shared_prefixes
from finetune_trainer.training.image_feed import ImageFeed
from finetune_trainer.training.optimizer import build_optimizer, clip_gradients, learning_rates
from finetune_trainer.training.reference import Reference

LEARNING_RATE_FIELD = "spec.training.learningRate"
_MEMORIZED_LOSS = 0.01
"""Below this loss, a gradient norm of zero means that the model has fitted its data, and not an overflow."""

logger = logging.getLogger(__name__)

_LOST_HEAD = (
    "When this run began, adding tokens replaced the model's head with its embedding. It goes on with that model, so "
    "its loaded weights are unchecked. To keep the head, start again in a new output."
)


@dataclass(frozen=True)
class StepResult:
    loss: float
    """Before the update."""
    metrics: dict[str, float]
    """The objective's own, by name."""
    grad_norm: float
    """Before clipping."""
    learning_rate: float
    tokens: int
    trained_tokens: int
    flops: float


class Evaluation(NamedTuple):
    loss: float
    metrics: dict[str, float]
    worst: list[Miss]


class Engine:
    """Holds one rank's model, optimizer and data, and takes optimizer steps.

    Data position, learning rate and random state all follow from the seed and the step, so none needs saving.
    """

    def __init__(self, assignment: Assignment, prepared: Prepared) -> None:
        task = find_objective(assignment.spec.training.objective).task
        lora, earlier, _ = find_adaptation(
            assignment.spec,
            task,
            prepared.tuned_dir,
            has_adapter=bool(prepared.adapter),
            token_rules=prepared.token_rules,
        )
        self.spec = assignment.spec.model_copy(update={"lora": lora})
        """With the rank, the scale and the layers of the adapter that the job goes on from."""
        if earlier and lora:
            earlier_ids = earlier.token_ids(prepared.facts.model.vocabulary_size)
            prepared = replace(prepared, new_token_ids=sorted({*prepared.new_token_ids, *earlier_ids}))
        self.earlier_adapter = earlier
        self.prepared = prepared
        setup, self.image_feed = _set_up(assignment.model_copy(update={"spec": self.spec}), prepared)
        plan, objective = setup.plan, setup.objective
        network = check_network(setup.mesh, plan)
        verified = verify(setup)
        settings = replace(verified.settings, vocabulary_size=prepared.vocabulary_size, earlier_adapter=earlier)
        has_lost_head = _has_lost_its_head(prepared, setup.architecture.config)
        settings = replace(settings, keeps_own_head=not has_lost_head)
        if setup.images:
            tower = load_tower(setup.architecture, prepared.model_dir, settings)
            if earlier:
                merge_into_tower(tower, earlier)
            settings = replace(settings, images=ImageInputs(setup.images, tower, setup.architecture.config))
        self.image_family = setup.images
        build = build_model(setup.architecture, prepared.model_dir, settings)
        if has_lost_head:
            build.notes.append(_LOST_HEAD)
        else:
            verify_loaded_weights(build, prepared.model_dir)
        asked = assignment.spec.lora
        if lora and asked and (lora.rank, lora.alpha) != (asked.rank, asked.alpha):
            build.notes.append(f"The adapter keeps its own rank {lora.rank} and alpha {lora.alpha:g}.")
        self.model = build.checkpoint_model
        self.architecture = setup.architecture
        self.objective = objective
        self.mesh = setup.mesh
        self.device = setup.mesh.device
        self.runtime = _report(verified, build).model_copy(update={"network": network})
        self.precision = plan.precision
        self._packer = verified.packer
        self._training = objective.training
        uses_reference = self._training.uses_reference
        self._train = Split(prepared.train, uses_reference=uses_reference)
        self._held_out = Split(prepared.eval, uses_reference=uses_reference) if prepared.eval else None
        self._accumulator = Accumulator(build, objective)

        self._flops = FlopsModel.of(prepared.facts.model, frozen=assignment.spec.lora is not None)
        budget = PackingBudget(
            ranks=self.mesh.data.size,
            capacity=plan.micro_batch_tokens * self.mesh.context.size,
            pair_cost=self._flops.per_pair / self._flops.per_token,
        )
        self._feed = Feed(self._train, objective, verified.packer, budget, self.mesh, self.image_feed)
        self.reference = None
        if uses_reference:
            self.reference = Reference(self._train, self._held_out, self._feed, self._accumulator, self.mesh)
        self.total_steps = self._feed.schedule.total
        self.optimizer = build_optimizer(self.model, self._training)
        self.scaler = torch.amp.GradScaler(self.device.type, backoff_factor=0.25, enabled=plan.precision == "fp16")
        self._learning_rate = learning_rates(self.optimizer, self._training, self.total_steps)

    def step(self, step: int) -> StepResult:
        micro_batches = self._feed.training_step(step)
        for group in self.optimizer.param_groups:
            group["lr"] = self._learning_rate(step)
        while True:
            can_lower_scale = self.scaler.get_scale() > 1
            means, counts, norm = self._update(micro_batches, step)
            # This is the step's one wait for the device. The update is already queued behind the backward pass.
            loss, metrics = means.read()
            grad_norm = float(norm)
            # When gradients overflow fp16, the scaler skips the update and lowers its scale. The step is then
            # repeated, since leaving it out would make the result depend on the precision.
            overflowed = math.isfinite(loss) and not math.isfinite(grad_norm)
            if not (overflowed and can_lower_scale):
                break
        if _has_diverged(loss, grad_norm):
            problem = f"At step {step} the loss is {loss:.4g} and the gradient norm {grad_norm:.4g}."
            raise self.non_finite(problem, updates=step - 1)
        _, indices = self._feed.schedule.examples(step)
        return StepResult(
            loss=loss,
            metrics=metrics,
            grad_norm=grad_norm,
            learning_rate=self._learning_rate(step),
            tokens=int(self._train.examples.lengths[indices].sum()),
            trained_tokens=counts.trained_tokens,
            flops=self._flops.total(counts.computed_tokens, counts.pairs, counts.trained_tokens),
        )

    def evaluate(self, step: int) -> Evaluation:
        """The objective's loss and metrics on the held-out examples, after `step` steps."""
        assert self._held_out is not None
        means, scorecard = self._accumulator.evaluate(self._feed.evaluation(self._held_out))
        loss, metrics = means.read()
        if not math.isfinite(loss):
            raise self.non_finite(f"At step {step} the held-out loss is {loss}.", updates=step)
        return Evaluation(loss, metrics | scorecard.metrics(), scorecard.worst)

    def token_logprobs(self, example: Sequence[Document]) -> torch.Tensor:
        """Collective. Every rank passes the same example."""
        return self._accumulator.token_logprobs(self._packer.micro_batch([example], len(example)))

    def _update(self, micro_batches: Sequence[MicroBatch], step: int) -> tuple[Means, TokenCounts, torch.Tensor]:
        dropout_seed = np.random.SeedSequence([self._training.seed, step, self.mesh.world.rank])
        torch.manual_seed(int(dropout_seed.generate_state(1)[0]))
        means, counts = self._accumulator.backward(micro_batches, self.scaler)
        self.scaler.unscale_(self.optimizer)
        norm = clip_gradients(self.optimizer, self._training.max_grad_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return means, counts, norm

    def non_finite(self, problem: str, updates: int) -> JobError:
        """The error for a loss that is not finite. Naming the precision makes a job with `auto` retry in fp32."""
        if self.precision == "fp16":
            advice = (
                "fp16 cannot hold values above 65,504. Set runtime.precision to fp32, or to bf16 if the GPU has it."
            )
            return JobError(Reason.NON_FINITE_LOSS, f"{problem} {advice}", "spec.runtime.precision")
        if updates == 0:
            advice = "No update has been made yet, so check the model's weights."
            return JobError(Reason.NON_FINITE_LOSS, f"{problem} {advice}", "spec.model.uri")
        return JobError(Reason.NON_FINITE_LOSS, f"{problem} Lower the learning rate.", LEARNING_RATE_FIELD)


def _has_lost_its_head(prepared: Prepared, config: object) -> bool:
    """Whether the run began when resizing overwrote a head that the files hold apart from a config that says tied."""
    was_resized = prepared.vocabulary_size is not None and prepared.token_rules <= LAST_LENIENT_RULES
    return was_resized and claims_tie(config) and not prepared.facts.model.tied_embeddings


def _set_up(assignment: Assignment, prepared: Prepared) -> tuple[TrainingSetup, ImageFeed | None]:
    spec, plan = assignment.spec, assignment.plan
    assert plan is not None
    if assignment.train_on_cpu:
        plan = plan.model_copy(update={"precision": "fp32"})
    mesh = join_ranks(plan, on_cpu=plan.vendor == "cpu" or assignment.train_on_cpu)
    if mesh.device.type != "cpu":
        avoid_cudnn()
    elif onednn_pays():
        use_onednn()

    objective_class = find_objective(spec.training.objective)
    trust_remote_code = spec.model.trust_remote_code
    architecture = find_architecture(prepared.model_dir, objective_class.task, trust_remote_code=trust_remote_code)
    if not objective_class.allows_dropout:
        switch_off_dropout(architecture.config)
    training = spec.training.resolved(lora=spec.lora is not None)
    objective = objective_class(training, architecture.config, prepared.tokenizer_dir)
    family = feed = None
    if prepared.train.images:
        processor = ImageProcessor(prepared.train.images.processor_dir)
        family = processor.family
        feed = ImageFeed(processor, architecture.config.image_token_id, DTYPES[plan.precision])
    sharing = has_shared_prefixes(prepared.train, objective, feed)
    new_ids = prepared.new_token_ids
    return TrainingSetup(spec, plan, mesh, prepared.facts, architecture, objective, new_ids, sharing, family), feed


def _report(verified: Verified, build: ModelBuild) -> RuntimeReport:
    """Logs every patch and note. The status has room for only some of the notes."""
    patches, notes = verified.patches + build.patches, verified.notes + build.notes
    for patch in patches:
        logger.info("Applied the patch %s", patch)
    for note in notes:
        logger.warning("%s", note)
    if len(notes) > MAX_NOTES:
        notes[MAX_NOTES - 1 :] = [f"The log has {len(notes) - MAX_NOTES + 1} more notes."]
    return RuntimeReport(
        attention=verified.kernel_name,
        patches=patches,
        fused_layers=build.fused_layers,
        packing=verified.packer.packing,
        context_parallel=build.settings.mesh.context.size,
        shared_prefixes=verified.packer.share_prefixes,
        notes=[note[:MAX_NOTE_LENGTH] for note in notes],
    )


def _has_diverged(loss: float, grad_norm: float) -> bool:
    """A norm layer turns activations that overflow into zeros, which leaves a finite loss and no gradient at all."""
    return not (math.isfinite(loss) and math.isfinite(grad_norm)) or (grad_norm == 0 and loss > _MEMORIZED_LOSS)
