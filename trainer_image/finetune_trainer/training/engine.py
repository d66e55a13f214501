"""The engine, which verifies and loads one rank's model and then takes optimizer steps.

accelerate's `Accelerator` is not used, because it would own the data loader, gradient accumulation and checkpoints.
Here packing decides the first two, and checkpoints need hashes and fencing.
"""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from finetune_api.errors import JobError
from finetune_api.progress import MAX_NOTE_LENGTH, MAX_NOTES, RuntimeReport
from finetune_api.reasons import Reason
from finetune_trainer.checks.loaded_weights import verify_loaded_weights
from finetune_trainer.checks.network import check_network
from finetune_trainer.checks.startup import TrainingSetup, Verified, verify
from finetune_trainer.model.assembly import build_model
from finetune_trainer.model.build import BuildSettings, ModelBuild
from finetune_trainer.model.earlier_adapter import EarlierAdapter
from finetune_trainer.model.flops import FlopsModel
from finetune_trainer.model.forward import Forward
from finetune_trainer.model.image_tower import load_tower
from finetune_trainer.model.images import ImageInputs
from finetune_trainer.model.roles import Frozen
from finetune_trainer.model.tower_merging import merge_into_tower
from finetune_trainer.objectives.scorecard import Miss
from finetune_trainer.packing.balancing import PackingBudget
from finetune_trainer.packing.batch_source import Collator, StepBatch
from finetune_trainer.packing.documents import Document
from finetune_trainer.packing.packer import MicroBatch
from finetune_trainer.training.accumulation import Accumulator, Means, TokenCounts, accumulate_gradients
from finetune_trainer.training.optimizer import build_optimizer, clip_gradients, learning_rates

LEARNING_RATE_FIELD = "spec.training.learningRate"
_MEMORIZED_LOSS = 0.01
"""The loss below which a gradient norm of zero means that the model has fitted its data, and not an overflow."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StartingWeights:
    """Where the model's weights come from, and how they are changed before step 1."""

    directory: Path
    vocabulary_size: int | None
    earlier_adapter: EarlierAdapter | None
    has_lost_head: bool
    notes: list[str]
    """Notes to add to those in the status."""


@dataclass(frozen=True)
class StepResult:
    loss: float
    """The loss before the update."""
    metrics: dict[str, float]
    """The objective's own metrics and, under expert parallelism, the experts' imbalance, by name."""
    grad_norm: float
    """The norm before clipping."""
    learning_rate: float
    tokens: int
    trained_tokens: int
    flops: float


class Evaluation(NamedTuple):
    loss: float | None
    metrics: dict[str, float]
    worst: list[Miss]
    scores: NDArray[np.float32] | None = None
    """A sequence head's scores as [examples, sequences, outputs], in the order of the held-out examples."""


class Engine:
    """Holds one rank's model and optimizer, and steps on the micro-batches that it is given.

    The learning rate and the random state follow from the seed and the step, so neither needs saving.
    """

    def __init__(self, setup: TrainingSetup, start: StartingWeights, total_steps: int) -> None:
        plan, objective = setup.plan, setup.objective
        network = check_network(setup.mesh, plan)
        verified = verify(setup, accumulate_gradients)
        build = _load_model(setup, verified.settings, start)
        self.build = build
        self.miniature = verified.miniature
        self.model = build.checkpoint_model
        self.architecture = setup.architecture
        self.objective = objective
        self.mesh = setup.mesh
        self.device = setup.mesh.device
        self.runtime = _report(verified, build).model_copy(update={"network": network})
        self.precision = plan.base_precision
        self._training = objective.training
        self._accumulator = Accumulator(build, objective)
        self._flops = FlopsModel.of(setup.facts.model, frozen=setup.spec.lora is not None)
        if setup.facts.teacher:
            self._flops = self._flops.with_teacher(setup.facts.teacher)
        budget = PackingBudget(
            ranks=self.mesh.data.size,
            capacity=plan.micro_batch_tokens * self.mesh.context.size,
            query_key_cost=self._flops.per_query_key / self._flops.per_token,
        )
        self.collator = Collator(verified.packer, budget, self.mesh)
        """The collator with which this engine's micro-batches must be built."""
        self._total_steps = total_steps
        self.scaler = torch.amp.GradScaler(self.device.type, backoff_factor=0.25, enabled=plan.precision == "fp16")

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        """The optimizer is built on first use, because a job of no steps has no weights to give it."""
        return build_optimizer(self.model, self._training)

    @cached_property
    def _learning_rate(self) -> Callable[[int], float]:
        return learning_rates(self.optimizer, self._training, self._total_steps)

    def step(self, batch: StepBatch, step: int) -> StepResult:
        for group in self.optimizer.param_groups:
            group["lr"] = self._learning_rate(step)
        while True:
            can_lower_scale = self.scaler.get_scale() > 1
            means, counts, norm = self._update(batch, step)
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
        skipped_tokens = sum(document.trained_tokens for example in batch.skipped for document in example)
        return StepResult(
            loss=loss,
            metrics=metrics,
            grad_norm=grad_norm,
            learning_rate=self._learning_rate(step),
            tokens=counts.tokens,
            trained_tokens=counts.trained_tokens + skipped_tokens,
            flops=self._flops.total(counts.computed_tokens, counts.attention_area, counts.trained_tokens),
        )

    def evaluate(self, micro_batches: Iterable[MicroBatch], step: int) -> Evaluation:
        """Returns the objective's loss and metrics on held-out micro-batches, after `step` steps."""
        means, scorecard = self._accumulator.evaluate(micro_batches)
        loss, metrics = means.read()
        if not math.isfinite(loss):
            raise self.non_finite(f"At step {step} the held-out loss is {loss}.", updates=step)
        return Evaluation(loss, metrics | scorecard.metrics(), scorecard.worst, scorecard.scores_in_order())

    def token_logprobs(self, example: Sequence[Document]) -> torch.Tensor:
        """Collective. Returns the log-probabilities of an example's targets. Every rank must pass the same example."""
        micro_batch = self.collator.packer.micro_batch([example], len(example))
        return self.infer(lambda forward: forward.token_logprobs(), [micro_batch])[0]

    def infer(
        self, compute: Callable[[Forward], torch.Tensor], micro_batches: Sequence[MicroBatch]
    ) -> list[torch.Tensor]:
        return self._accumulator.infer(compute, micro_batches)

    def _update(self, batch: StepBatch, step: int) -> tuple[Means, TokenCounts, torch.Tensor]:
        dropout_seed = np.random.SeedSequence([self._training.seed, step, self.mesh.world.rank])
        torch.manual_seed(int(dropout_seed.generate_state(1)[0]))
        means, counts = self._accumulator.backward(batch, self.scaler)
        if batch.review:
            loss, metrics = means.read()
            if math.isfinite(loss):  # Otherwise the step fails for that reason.
                means = Means.of(loss, batch.review(metrics))
        if batch.micro_batches:
            means = means.with_metrics(self.build.divided_experts.take_imbalance(self.mesh.world))
        self.scaler.unscale_(self.optimizer)
        norm = clip_gradients(self.optimizer, self._training.max_grad_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return means, counts, norm

    def non_finite(self, problem: str, updates: int) -> JobError:
        """Returns the error for a non-finite loss.

        In fp16 it names the precision field, which makes a job with `auto` precision retry in fp32.
        """
        if self.precision == "fp16":
            advice = (
                "fp16 cannot hold values above 65,504. Set runtime.precision to fp32, or to bf16 if the GPU has it."
            )
            return JobError(Reason.NON_FINITE_LOSS, f"{problem} {advice}", "spec.runtime.precision")
        if updates == 0:
            advice = "No update has been made yet, so check the model's weights."
            return JobError(Reason.NON_FINITE_LOSS, f"{problem} {advice}", "spec.model.uri")
        return JobError(Reason.NON_FINITE_LOSS, f"{problem} Lower the learning rate.", LEARNING_RATE_FIELD)


def _load_model(setup: TrainingSetup, settings: BuildSettings, start: StartingWeights) -> ModelBuild:
    settings = replace(
        settings,
        vocabulary_size=start.vocabulary_size,
        earlier_adapter=start.earlier_adapter,
        keeps_own_head=not start.has_lost_head,
    )
    if setup.spec.training.only_evaluates and setup.spec.lora is None:
        settings = replace(settings, role=Frozen())
    if setup.images:
        tower = load_tower(setup.architecture, start.directory, settings)
        if start.earlier_adapter:
            merge_into_tower(tower, start.earlier_adapter)
        settings = replace(settings, images=ImageInputs(setup.images, tower, setup.architecture.config))
    build = build_model(setup.architecture, start.directory, settings)
    if not start.has_lost_head:
        verify_loaded_weights(build, start.directory)
    build.notes += start.notes
    return build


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
    """Returns whether the step shows divergence, which includes a high loss with a zero gradient.

    A norm layer turns activations that overflow into zeros, which leaves a finite loss and no gradient at all.
    """
    return not (math.isfinite(loss) and math.isfinite(grad_norm)) or (grad_norm == 0 and loss > _MEMORIZED_LOSS)
