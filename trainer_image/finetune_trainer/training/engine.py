"""One rank's model, data and optimizer: patched, verified and loaded, and then stepped."""

import logging
import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.progress import RuntimeReport
from finetune_api.reasons import Reason
from finetune_trainer.attention.function import PACKED_ATTENTION
from finetune_trainer.base.mesh import join_ranks
from finetune_trainer.checks.kernel_choice import DTYPES
from finetune_trainer.checks.startup import verify
from finetune_trainer.data.prepared import Prepared
from finetune_trainer.kernels.cpu.onednn import onednn_pays, use_onednn
from finetune_trainer.model.architecture import find_architecture
from finetune_trainer.model.assembly import assemble
from finetune_trainer.model.flops import Work
from finetune_trainer.model.loading import load_weights
from finetune_trainer.model.patches.isolation import isolate
from finetune_trainer.objectives.accumulation import Accumulator
from finetune_trainer.objectives.reading import choose_reader, prefixes_pay
from finetune_trainer.packing.assignment import Table
from finetune_trainer.training.feed import Feed
from finetune_trainer.training.optimizer import build_optimizer, clip_gradients, learning_rates

_LEARNT_LOSS = 0.01
"""Below this, a gradient may round to zero because the examples are known by heart."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StepResult:
    loss: float
    """Before the update."""
    grad_norm: float
    """Before clipping."""
    learning_rate: float
    tokens: int
    trained_tokens: int
    flops: float


class Engine:
    """Data position, learning rate and random state all follow from the seed and the step, so none needs saving."""

    def __init__(self, assignment: Assignment, prepared: Prepared) -> None:
        assert assignment.plan is not None
        spec, plan, facts = assignment.spec, assignment.plan, prepared.facts.model
        if assignment.train_on_cpu:
            plan = plan.model_copy(update={"precision": "fp32"})
        frozen, dtype = spec.lora is not None, DTYPES[plan.precision]
        self._training = spec.training.resolved(lora=frozen, context_length=facts.context_length)
        self._held_out = prepared.eval
        self._work = Work.of(facts, frozen=frozen)
        mesh = join_ranks(plan, on_cpu=plan.vendor == "cpu" or assignment.train_on_cpu)
        self.device = mesh.device
        if mesh.device.type == "cpu" and onednn_pays():
            use_onednn()

        architecture = find_architecture(
            prepared.model_dir, self._training.objective, trust_remote_code=spec.model.trust_remote_code
        )
        read = choose_reader(self._training, architecture.config, prepared.tokenizer_dir)
        sharing = prefixes_pay(prepared.train, self._training)
        verified = verify(architecture, spec.runtime, plan, mesh, dropout=facts.attention_dropout, prefixes_pay=sharing)
        route, patches = verified.route, verified.patches

        stored_dtype = dtype if frozen else torch.float32
        model, values = load_weights(
            architecture, prepared.model_dir, route.attention, stored_dtype, mesh.device, mesh.weights
        )
        if route.attention == PACKED_ATTENTION:
            patches = patches + isolate(model, spec.runtime.disabled_patches, mesh.device, dtype)
        self.model, objective = assemble(model, values, route, spec, plan, mesh, prepared.new_token_ids)
        self._accumulator = Accumulator(
            objective, verified.kernel, mesh.device, plan.activation_checkpointing, plan.keep_gathered
        )

        capacity = plan.micro_batch_tokens * plan.context_parallel
        table = Table(mesh.data_size, capacity, pair_cost=self._work.per_pair / self._work.per_row)
        self._feed = Feed(prepared.train, self._training, read, route.layout, table, mesh.data_rank)
        self.total_steps = self._feed.steps.total
        self.optimizer = build_optimizer(self.model, self._training)
        self.scaler = torch.amp.GradScaler(mesh.device.type, enabled=plan.precision == "fp16")
        self._learning_rate = learning_rates(self.optimizer, self._training, self.total_steps)

        self.runtime = RuntimeReport(
            attention=verified.attention,
            patches=patches,
            packing=route.layout.packing,
            context_parallel=plan.context_parallel,
            shared_prefixes=route.layout.share_prefixes,
            notes=verified.notes,
        )
        for patch in patches:
            logger.info("Applied the patch %s", patch)
        for note in verified.notes:
            logger.warning("%s", note)

    def step(self, step: int) -> StepResult:
        batch = self._feed.training_batch(step)
        while True:
            torch.manual_seed(
                int(np.random.SeedSequence([self._training.seed, step, dist.get_rank()]).generate_state(1)[0])
            )
            totals = self._accumulator.backward(batch.packs, self.scaler)
            self.scaler.unscale_(self.optimizer)
            grad_norm = clip_gradients(self.model, self._training.max_grad_norm)
            if math.isfinite(grad_norm) or self.scaler.get_scale() <= 1:
                break
            # fp16 overflowed. Skipping the step, as is usual, would make the result depend on the precision.
            self.scaler.update(self.scaler.get_scale() / 4)
            self.optimizer.zero_grad()

        loss, trained_tokens, learning_rate = float(totals.loss), int(totals.trained_tokens), self._learning_rate(step)
        if _has_diverged(loss, grad_norm):
            message = (
                f"At step {step} the loss is {loss:.4g} and the gradient norm {grad_norm:.4g}. Lower the learning rate."
            )
            raise JobError(Reason.NON_FINITE_LOSS, message, "spec.training.learningRate")
        flops = self._work.total(float(totals.rows), float(totals.pairs), trained_tokens)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return StepResult(loss, grad_norm, learning_rate, int(batch.lengths.sum()), trained_tokens, flops)

    def evaluate(self) -> float:
        """The loss for each trained token of the held-out examples."""
        assert self._held_out is not None
        return self._accumulator.mean_loss(self._feed.evaluation_packs(self._held_out))


def _has_diverged(loss: float, grad_norm: float) -> bool:
    """A norm layer turns activations that overflow into zeros, which leaves a finite loss and no gradient at all."""
    return not (math.isfinite(loss) and math.isfinite(grad_norm)) or (grad_norm == 0 and loss > _LEARNT_LOSS)
