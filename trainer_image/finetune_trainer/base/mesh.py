"""How the ranks are arranged. Everything else asks an axis of the mesh for its rank and size."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from finetune_api.plan import Plan
from finetune_trainer.base.devices import select_gpu

T = TypeVar("T")

# Ranks wait in a collective while another loads or exports. The launcher's watchdog, not this limit, notices a stall.
_COLLECTIVE_TIMEOUT = timedelta(hours=12)


@dataclass(frozen=True)
class Axis:
    """The ranks that differ from this one along one axis of the mesh. Every method is collective over them."""

    group: dist.ProcessGroup | None = None
    """None when this rank is alone on the axis."""

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def size(self) -> int:
        return 1 if self.group is None else self.group.size()

    def sum_(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sums the tensor over the axis, in place."""
        if self.group is not None:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks."""
        if self.group is None:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def broadcast(self, value: T) -> T:
        """The first rank's value."""
        values = [value]
        if self.group is not None:
            dist.broadcast_object_list(values, group=self.group, group_src=0)
        return values[0]


@dataclass(frozen=True)
class Mesh:
    """Two views of the same ranks: (data, context) divides the examples, and (replicate, shard) the weights.

    In each view, neighbouring ranks lie along the second axis, which keeps its heavier traffic inside a node.
    """

    device: torch.device
    world: Axis
    data: Axis
    """These ranks have different examples."""
    context: Axis
    """These ranks share the same examples, each computing a part of every sequence."""
    weights: DeviceMesh
    """FSDP's mesh, with the axes (shard) or (replicate, shard)."""

    @classmethod
    def arrange(cls, device: torch.device, *, shard_size: int, context_size: int) -> Self:
        """Collective over the default process group."""
        ranks = torch.arange(dist.get_world_size())
        examples_grid = ranks.view(-1, context_size)
        weights_grid = ranks.view(-1, shard_size)
        shard = _own_group(weights_grid)
        if shard_size == len(ranks):
            weights = DeviceMesh.from_group(shard, device.type, mesh_dim_names=("shard",))
        else:
            groups = [_own_group(weights_grid.T), shard]
            weights = DeviceMesh.from_group(groups, device.type, weights_grid, mesh_dim_names=("replicate", "shard"))
        return cls(device, _axis(ranks[None]), _axis(examples_grid.T), _axis(examples_grid), weights)


def join_ranks(plan: Plan, *, on_cpu: bool) -> Mesh:
    device = torch.device("cpu") if on_cpu else select_gpu(plan)
    if not dist.is_initialized():
        # The start-up check and checkpoints exchange CPU tensors on GPU nodes too.
        dist.init_process_group("gloo" if on_cpu else "cpu:gloo,cuda:nccl", timeout=_COLLECTIVE_TIMEOUT)
    mesh = Mesh.arrange(device, shard_size=plan.shard_size, context_size=plan.context_parallel)
    # NCCL takes its buffers at a group's first collective. In the first step, torch's cache may have left it no room.
    for axis in (mesh.world, mesh.data, mesh.context, *map(Axis, mesh.weights.get_all_groups())):
        if axis.size > 1:
            axis.sum_(torch.zeros(1, device=device))
    return mesh


def _axis(grid: torch.Tensor) -> Axis:
    return Axis(_own_group(grid)) if grid.size(1) > 1 else Axis()


def _own_group(grid: torch.Tensor) -> dist.ProcessGroup:
    """Makes a group of each row of ranks, and returns this rank's. `init_device_mesh` would not pass on the timeout."""
    if len(grid) == 1:
        assert dist.group.WORLD is not None
        return dist.group.WORLD
    group: dist.ProcessGroup = dist.new_subgroups_by_enumeration(grid.tolist(), timeout=_COLLECTIVE_TIMEOUT)[0]
    return group
