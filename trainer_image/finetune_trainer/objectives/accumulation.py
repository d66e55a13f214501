"""Taking a step's packs through the model, without waiting for the device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from finetune_trainer.attention.function import Pass, passing
from finetune_trainer.kernels.attention.interface import Kernel
from finetune_trainer.model.forward import Objective
from finetune_trainer.model.sharding import defer_communication, release_gathered, routed_parameters
from finetune_trainer.packing.packs import Pack


@dataclass(frozen=True)
class Totals:
    """Over all ranks, and still on the device."""

    loss: torch.Tensor
    """For each trained token."""
    trained_tokens: torch.Tensor
    rows: torch.Tensor
    pairs: torch.Tensor
    """Queries times the keys that they see, windows aside."""


@dataclass(frozen=True)
class Accumulator:
    objective: Objective
    kernel: Kernel
    device: torch.device
    checkpointed: bool
    keep_gathered: bool

    def backward(self, packs: Sequence[Pack], scaler: torch.amp.GradScaler) -> Totals:
        """Leaves the gradient of the summed loss over the trained tokens of the whole step."""
        own = [(len(pack.targets), len(pack.tokens), pack.segments.pairs()) for pack in packs]
        counts = torch.tensor(own, dtype=torch.float64).sum(0).to(self.device, non_blocking=True)
        dist.all_reduce(counts)
        trained_tokens, rows, pairs = counts.unbind()
        share = trained_tokens.clamp(min=1).reciprocal().float()
        loss = torch.zeros((), device=self.device)
        for remaining, pack in zip(range(len(packs) - 1, -1, -1), packs, strict=True):
            defer_communication(self.objective, more_to_come=remaining > 0, keep_gathered=self.keep_gathered)
            current = Pass(pack.to(self.device), self.kernel, self.checkpointed)
            with passing(current):
                pack_loss = self.objective(current.pack) * share
                # FSDP averages over the ranks, where the sum is wanted.
                scaler.scale(pack_loss * dist.get_world_size()).backward()
            loss += pack_loss.detach()
        for parameter in routed_parameters(self.objective):
            if parameter.grad is None:  # As FSDP does, so that one rank updates an idle expert like several do.
                parameter.grad = torch.zeros_like(parameter)
        dist.all_reduce(loss)
        return Totals(loss, trained_tokens, rows, pairs)

    @torch.no_grad()
    def mean_loss(self, packs: Iterable[Pack]) -> float:
        sums = torch.zeros(2, dtype=torch.float64, device=self.device)
        self.objective.eval()
        for pack in packs:
            current = Pass(pack.to(self.device), self.kernel)
            with passing(current):
                sums[0] += self.objective(current.pack)
            sums[1] += len(pack.targets)
        self.objective.train()
        release_gathered(self.objective)
        dist.all_reduce(sums)
        return float(sums[0] / sums[1].clamp(min=1))
