"""Expert parallelism: each rank computes only some of a layer's experts, and tokens travel to them by all-to-all.

Between steps nothing differs from plain FSDP: a stack of experts is sharded along its first dimension over the whole
shard group. So loading, clipping, AdamW, checkpoints and the export need not know about expert parallelism. The
difference is that a rank all-gathers a stack only from the ranks that have its own place in their expert groups:

    shard group of 8, expert groups of 4      rank    0   1   2   3 | 4   5   6   7
    holds a shard of 16 experts                      0,1 2,3 4,5 6,7 8,9 ...     14,15
    rank 0 gathers from rank 4, and computes         0,1             8,9
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from finetune_trainer.base.mesh import Axis
from finetune_trainer.model.experts import is_routed
from finetune_trainer.model.parameters import local


@dataclass(frozen=True)
class ExpertPlacement:
    """Says which rank of an expert group computes each of a layer's experts, and at which row of its gathered stack."""

    experts: int
    shard_size: int
    degree: int

    @property
    def per_shard(self) -> int:
        """FSDP pads the last shards to this many experts. The padding never gets a token."""
        return math.ceil(self.experts / self.shard_size)

    @property
    def per_rank(self) -> int:
        """The rows of a rank's gathered stack."""
        return self.per_shard * self.shard_size // self.degree

    def rows(self) -> list[int]:
        """Returns each expert's row, if the gathered stacks of a group's ranks were concatenated."""
        shards = (divmod(expert, self.per_shard) for expert in range(self.experts))
        return [shard % self.degree * self.per_rank + shard // self.degree * self.per_shard + i for shard, i in shards]

    def computed_by(self, rank: int) -> list[int]:
        """Returns the expert at each row of a rank's gathered stack, and expert 0 for padding."""
        by_row = {row: expert for expert, row in enumerate(self.rows())}
        return [by_row.get(rank * self.per_rank + row, 0) for row in range(self.per_rank)]


@dataclass
class DividedExperts:
    """The experts modules that are divided among ranks. It is empty without expert parallelism."""

    placements: dict[nn.Module, ExpertPlacement] = field(default_factory=dict)
    loads: dict[nn.Module, Tensor] = field(default_factory=dict)
    """The tokens that this rank has sent to each row since the last step, as [ranks of the group, rows]."""

    def average_gradients(self) -> None:
        """Makes the experts' gradients a mean over all ranks, as the others are. Call it once after a step's passes.

        FSDP has averaged them over one rank of each expert group, and each of those had the whole group's tokens.
        FSDP's own `set_gradient_divide_factor` divides twice if a shard group has one rank.
        """
        for module, placement in self.placements.items():
            if gradients := [local(weight.grad) for weight in module.parameters() if weight.grad is not None]:
                torch._foreach_div_(gradients, placement.degree)

    def take_imbalance(self, world: Axis) -> dict[str, Tensor]:
        """Collective. Returns the busiest expert's and rank's tokens over the mean, averaged over the layers.

        It starts the counts again, and does not wait for the device.
        """
        if not self.loads:
            return {}
        own = list(self.loads.values())
        totals = world.sum_(nn.utils.rnn.pad_sequence([load.T for load in own], batch_first=True)).double()
        torch._foreach_zero_(own)
        by_rank, tokens = totals.sum(dim=1), totals.sum(dim=(1, 2)).clamp(min=1)
        experts = torch.tensor([self.placements[module].experts for module in self.loads])
        return {
            "expertImbalance": (totals.amax(dim=(1, 2)) * experts.to(tokens.device, non_blocking=True) / tokens).mean(),
            "expertRankImbalance": (by_rank.amax(dim=1) * by_rank.size(1) / tokens).mean(),
        }


def divisible_experts(model: nn.Module, kept_in_fp32: set[nn.Module]) -> list[Any]:
    """Returns the model's experts modules if expert parallelism can divide all of them, and otherwise none.

    Each must have transformers' common interface, and hold only tensors with a row for each expert. FSDP must hold
    those, which it does not for a module in `kept_in_fp32`.
    """
    modules: list[Any] = [module for module in model.modules() if is_routed(module)]

    def is_divisible(experts: Any) -> bool:
        has_rows = all(weight.ndim > 1 and len(weight) == experts.num_experts for weight in experts.parameters())
        return has_rows and not list(experts.buffers()) and kept_in_fp32.isdisjoint(experts.modules())

    return modules if all(map(is_divisible, modules)) else []
