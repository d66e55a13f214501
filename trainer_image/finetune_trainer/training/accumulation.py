"""Gradient accumulation: taking a step's micro-batches through the model, without waiting for the device."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from finetune_trainer.model.build import ModelBuild
from finetune_trainer.model.forward import Forward
from finetune_trainer.model.inference import inference
from finetune_trainer.model.transforms.sharding import defer_communication
from finetune_trainer.objectives.objective import LossSums, Objective
from finetune_trainer.objectives.scorecard import CachedForward, Scorecard
from finetune_trainer.packing.batch_source import StepBatch
from finetune_trainer.packing.packer import MicroBatch

T = TypeVar("T")

_LOSS = "loss"


@dataclass(frozen=True)
class Means:
    """The objective's sums over all ranks, divided by its count. They stay on the device until they are read."""

    names: list[str]
    values: torch.Tensor

    @classmethod
    def of(cls, loss: float, metrics: dict[str, float]) -> "Means":
        return cls([_LOSS, *metrics], torch.tensor([loss, *metrics.values()], dtype=torch.float64))

    def with_metrics(self, metrics: dict[str, torch.Tensor]) -> "Means":
        if not metrics:
            return self
        added = torch.stack(list(metrics.values()))
        return Means([*self.names, *metrics], torch.cat([self.values.to(added.device, non_blocking=True), added]))

    def read(self) -> tuple[float, dict[str, float]]:
        """Waits for the device, and returns the loss and the named metrics."""
        metrics = dict(zip(self.names, self.values.tolist(), strict=True))
        return metrics.pop(_LOSS), metrics


@dataclass(frozen=True)
class TokenCounts:
    """What all ranks computed in a step."""

    tokens: int
    trained_tokens: int
    computed_tokens: int
    """The number of tokens that went through the model, including padding and counting a shared prefix once."""
    attention_area: int
    """The number of query-key products under causal attention, ignoring sliding windows."""


class Accumulator:
    def __init__(self, build: ModelBuild, objective: Objective) -> None:
        self._build = build
        self._objective = objective
        self._mesh = build.settings.mesh

    def backward(self, batch: StepBatch, scaler: torch.amp.GradScaler) -> tuple[Means, TokenCounts]:
        """Leaves the gradient of the whole step's loss, times the scaler's scale, on the trained weights."""
        root, mesh, micro_batches = self._build.fsdp_root, self._mesh, batch.micro_batches
        divisor, counts = self._count(batch)
        # FSDP averages gradients over the ranks, so multiply by the world size to get their sum.
        gradient_scale = scaler.scale(torch.full((), mesh.world.size / divisor, device=mesh.device))
        if not micro_batches:
            # The gradients are zeros and not None, so that AdamW's momentum acts as it would after a backward pass.
            for parameter in root.parameters():
                parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
            return Means.of(0, {}), counts
        sums = []
        with self._build.compute_copies.in_use():
            for number, micro_batch in enumerate(micro_batches, start=1):
                is_last = number == len(micro_batches)
                defer_communication(root, is_last=is_last, keep_gathered=self._build.settings.plan.keep_gathered)
                own = self._forward(self._objective.loss, micro_batch, gradient_scale)
                own.loss.backward(gradient_scale)
                sums.append(_detached(own))
        self._build.compute_copies.reduce_gradients(mesh.world)
        self._build.divided_experts.average_gradients()
        return self._means(sums, divisor), counts

    @torch.no_grad()
    def evaluate(self, micro_batches: Iterable[MicroBatch]) -> tuple[Means, Scorecard]:
        unit_scale = torch.ones((), device=self._mesh.device)
        sums, own_count, scorecard = [], 0, Scorecard()
        add = scorecard.add_scores if self._objective.head.scores_sequences else scorecard.add_tokens

        def scored_loss(forward: Forward) -> LossSums:
            cached = CachedForward(forward)
            add(cached)
            return self._objective.loss(cached)

        with inference(self._build):
            for micro_batch in micro_batches:
                sums.append(_detached(self._forward(scored_loss, micro_batch, unit_scale)))
                own_count += sum(map(self._objective.count, micro_batch.examples))
        means = self._means(sums, divisor=max(sum(self._mesh.data.all_gather(own_count)), 1))
        return means, Scorecard.total(self._mesh.data.all_gather(scorecard))

    @torch.no_grad()
    def infer(
        self, compute: Callable[[Forward], torch.Tensor], micro_batches: Sequence[MicroBatch]
    ) -> list[torch.Tensor]:
        """Collective. Returns the result of `compute` for each micro-batch, without dropout and on the CPU."""
        unit_scale = torch.ones((), device=self._mesh.device)
        with inference(self._build):
            results = [self._forward(compute, micro_batch, unit_scale) for micro_batch in micro_batches]
        return [result.cpu() for result in results]

    def _forward(self, loss: Callable[[Forward], T], micro_batch: MicroBatch, gradient_scale: torch.Tensor) -> T:
        root = self._build.fsdp_root
        on_device = micro_batch.map_tensors(lambda tensor: tensor.to(self._mesh.device, non_blocking=True))
        forward = self._objective.head.packed_forward(root, on_device, gradient_scale)
        sums: T = root(lambda: loss(forward))
        return sums

    def _count(self, batch: StepBatch) -> tuple[int, TokenCounts]:
        """Returns the step's divisor and counts. They are all-reduced over gloo, which avoids a GPU synchronization."""
        examples = [example for micro_batch in batch.micro_batches for example in micro_batch.examples]
        examples += batch.skipped if self._mesh.data.is_rank_zero else ()
        packs = [pack for micro_batch in batch.micro_batches for pack in micro_batch.packs]
        own = [
            sum(map(self._objective.count, examples)),
            sum(len(document) for example in examples for document in example),
            sum(len(pack.targets) for pack in packs),
            sum(len(pack.tokens) for pack in packs),
            round(sum(pack.segments.attention_area() for pack in packs)),
        ]
        count, tokens, *pack_counts = self._mesh.world.sum_(torch.tensor(own)).tolist()
        copies = self._mesh.context.size  # Every rank of a context group has the same examples, but its own packs.
        return max(count // copies, 1), TokenCounts(tokens // copies, *pack_counts)

    def _means(self, sums: list[dict[str, torch.Tensor]], divisor: int) -> Means:
        parts: dict[str, list[torch.Tensor]] = defaultdict(list)
        for micro_batch_sums in sums:
            for name, value in micro_batch_sums.items():
                parts[name].append(value)
        totals = torch.stack([torch.stack(values).double().sum() for values in parts.values()])
        return Means(list(parts), self._mesh.data.sum_(totals) / divisor)


def accumulate_gradients(
    build: ModelBuild, objective: Objective, micro_batches: Sequence[MicroBatch], scaler: torch.amp.GradScaler
) -> float:
    """Runs one step's backward passes and returns its loss. The start-up check tests training through this."""
    means, _ = Accumulator(build, objective).backward(StepBatch(micro_batches), scaler)
    return means.read()[0]


def _detached(sums: LossSums) -> dict[str, torch.Tensor]:
    return {name: value.detach() for name, value in {_LOSS: sums.loss, **sums.metrics}.items()}
