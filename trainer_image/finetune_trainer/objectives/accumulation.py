"""Gradient accumulation: taking a step's micro-batches through the model, without waiting for the device."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch

from finetune_trainer.model.build import ModelBuild
from finetune_trainer.model.forward import PackedForward
from finetune_trainer.model.transforms.sharding import defer_communication, release_gathered
from finetune_trainer.objectives.objective import LossSums, Objective
from finetune_trainer.objectives.scoring import Scorecard, ScoredForward
from finetune_trainer.packing.packer import MicroBatch

T = TypeVar("T")

_LOSS = "loss"


@dataclass(frozen=True)
class Means:
    """The objective's sums over all ranks, divided by its count. They stay on the device until they are read."""

    names: list[str]
    values: torch.Tensor

    def read(self) -> tuple[float, dict[str, float]]:
        """The loss, and the named metrics."""
        metrics = dict(zip(self.names, self.values.tolist(), strict=True))
        return metrics.pop(_LOSS), metrics


@dataclass(frozen=True)
class TokenCounts:
    """What all ranks computed in a step."""

    trained_tokens: int
    computed_tokens: int
    """With padding, and with a shared prefix counted once."""
    pairs: int
    """Queries times the keys that they see, windows aside."""


class Accumulator:
    def __init__(self, build: ModelBuild, objective: Objective) -> None:
        self._build = build
        self._objective = objective
        self._mesh = build.settings.mesh

    def backward(self, micro_batches: Sequence[MicroBatch], scaler: torch.amp.GradScaler) -> tuple[Means, TokenCounts]:
        """Leaves the gradient of the whole step's loss, times the scaler's scale, on the trained weights."""
        root, mesh = self._build.fsdp_root, self._mesh
        divisor, counts = self._count(micro_batches)
        # FSDP averages gradients over the ranks, where their sum is wanted.
        gradient_scale = scaler.scale(torch.full((), mesh.world.size / divisor, device=mesh.device))
        sums = []
        with self._build.compute_copies.in_use():
            for number, micro_batch in enumerate(micro_batches, start=1):
                is_last = number == len(micro_batches)
                defer_communication(root, is_last=is_last, keep_gathered=self._build.settings.plan.keep_gathered)
                own = self._forward(self._objective.loss, micro_batch, gradient_scale)
                own.loss.backward(gradient_scale)
                sums.append(_detached(own))
        self._build.compute_copies.reduce_gradients(mesh.world)
        return self._means(sums, divisor), counts

    @torch.no_grad()
    def evaluate(self, micro_batches: Iterable[MicroBatch]) -> tuple[Means, Scorecard]:
        unit_scale = torch.ones((), device=self._mesh.device)
        sums, own_count, scorecard = [], 0, Scorecard()

        def scored_loss(forward: PackedForward) -> LossSums:
            scored = ScoredForward(forward)
            scorecard.add(scored)
            return self._objective.loss(scored)

        with self._inference():
            for micro_batch in micro_batches:
                sums.append(_detached(self._forward(scored_loss, micro_batch, unit_scale)))
                own_count += sum(map(self._objective.count, micro_batch.examples))
        means = self._means(sums, divisor=max(sum(self._mesh.data.all_gather(own_count)), 1))
        return means, Scorecard.total(self._mesh.data.all_gather(scorecard))

    def token_logprobs(self, micro_batch: MicroBatch) -> torch.Tensor:
        """Collective. Of every trained token, without dropout."""
        return self._infer(lambda forward: forward.token_logprobs(), [micro_batch])[0]

    def sequence_logprobs(self, micro_batches: Sequence[MicroBatch]) -> list[torch.Tensor]:
        """Collective. Their sums as [examples, sequences], for each micro-batch."""
        return self._infer(lambda forward: forward.sequence_sums(forward.token_logprobs()), micro_batches)

    @torch.no_grad()
    def _infer(
        self, compute: Callable[[PackedForward], torch.Tensor], micro_batches: Sequence[MicroBatch]
    ) -> list[torch.Tensor]:
        unit_scale = torch.ones((), device=self._mesh.device)
        with self._inference():
            results = [self._forward(compute, micro_batch, unit_scale) for micro_batch in micro_batches]
        return [result.cpu() for result in results]

    @contextmanager
    def _inference(self) -> Iterator[None]:
        """Switches dropout off. Where the plan has room for whole weights, they are gathered only once."""
        root = self._build.fsdp_root
        defer_communication(root, is_last=True, keep_gathered=self._build.settings.plan.keep_gathered)
        root.eval()
        with self._build.compute_copies.in_use():
            yield
        root.train()
        release_gathered(root)

    def _forward(self, loss: Callable[[PackedForward], T], micro_batch: MicroBatch, gradient_scale: torch.Tensor) -> T:
        on_device = micro_batch.map_tensors(lambda tensor: tensor.to(self._mesh.device, non_blocking=True))
        # The root calls the objective's loss, which runs the model through the Forward that it is given.
        sums: T = self._build.fsdp_root(loss, on_device, gradient_scale)
        return sums

    def _count(self, micro_batches: Sequence[MicroBatch]) -> tuple[int, TokenCounts]:
        """The step's divisor and counts. They are all-reduced as CPU tensors over gloo, which waits for no GPU."""
        examples = [example for micro_batch in micro_batches for example in micro_batch.examples]
        packs = [pack for micro_batch in micro_batches for pack in micro_batch.packs]
        own = [
            sum(map(self._objective.count, examples)),
            sum(len(pack.targets) for pack in packs),
            sum(len(pack.tokens) for pack in packs),
            round(sum(pack.segments.pairs() for pack in packs)),
        ]
        count, trained_tokens, computed_tokens, pairs = self._mesh.world.sum_(torch.tensor(own)).tolist()
        divisor = count // self._mesh.context.size  # Every rank of a context group has counted the same examples.
        return max(divisor, 1), TokenCounts(trained_tokens, computed_tokens, pairs)

    def _means(self, sums: list[dict[str, torch.Tensor]], divisor: int) -> Means:
        parts: dict[str, list[torch.Tensor]] = defaultdict(list)
        for of_micro_batch in sums:
            for name, value in of_micro_batch.items():
                parts[name].append(value)
        totals = torch.stack([torch.stack(values).double().sum() for values in parts.values()])
        return Means(list(parts), self._mesh.data.sum_(totals) / divisor)


def _detached(sums: LossSums) -> dict[str, torch.Tensor]:
    return {name: value.detach() for name, value in {_LOSS: sums.loss, **sums.metrics}.items()}
