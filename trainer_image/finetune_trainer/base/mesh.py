"""How the ranks are arranged: one root mesh, its named views, and collectives along one axis of a view."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from finetune_api.plan import Plan
from finetune_trainer.base.devices import select_gpu

T = TypeVar("T")

# Ranks wait in a collective while another one loads, saves or exports, so these limits are long. The launcher's
# watchdog ends a stalled run much sooner, and says more about the cause than a timeout would.
_COLLECTIVE_TIMEOUT = timedelta(hours=12)
_HOST_TIMEOUT = timedelta(days=1)

# torch 2.13 renamed these two functions, and warns about the old names, which torch 2.11 needs.
all_gather_into = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_into = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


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

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def sum_(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sums the tensor over the axis, in place."""
        if self.group is not None:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def any(self, *flags: bool) -> list[bool]:
        """Returns, for each flag, whether it is true on at least one rank."""
        return [count > 0 for count in self.sum_(torch.tensor(flags, dtype=torch.int32)).tolist()]

    def barrier(self) -> None:
        self.any(False)

    def all_gather(self, value: T) -> list[T]:
        """Returns every rank's value, in rank order."""
        if self.group is None:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def gather_on_rank_zero(self, value: T) -> list[T]:
        """Returns every rank's value on rank 0, and an empty list on the others."""
        if self.group is None:
            return [value]
        values: list[Any] | None = [None] * self.size if self.is_rank_zero else None
        dist.gather_object(value, values, group=self.group, group_dst=0)
        return values or []

    def broadcast(self, value: T) -> T:
        """Returns rank 0's value on every rank."""
        values = [value]
        if self.group is not None:
            dist.broadcast_object_list(values, group=self.group, group_src=0)
        return values[0]

    def compute_on_rank_zero(self, compute: Callable[[], T]) -> T:
        """Calls `compute` on rank 0 only, and returns its result on every rank."""
        return cast(T, self.broadcast(compute() if self.is_rank_zero else None))


def new_host_axis() -> Axis:
    """Collective. Returns all ranks over a new gloo group, whose collectives never wait for a GPU.

    Every rank must issue a group's collectives in the same order, so each thread that communicates needs its own.
    """
    return Axis(cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=_HOST_TIMEOUT)))


@dataclass(frozen=True)
class Mesh:
    """Views of one root mesh: (data, context) splits the examples, (replicate, shard) the weights, and a third
    the experts.

    In each view, neighbouring ranks are along the last axis, which keeps its heavier traffic inside a node.
    """

    device: torch.device
    world: Axis
    data: Axis
    """The data-parallel ranks, which get different examples."""
    context: Axis
    """The context-parallel ranks, which get the same examples and each compute a part of every sequence."""
    weights: DeviceMesh
    """FSDP's mesh, with the axes (shard) or (replicate, shard)."""
    experts: DeviceMesh | None = None
    """Under expert parallelism, `weights` with its shard axis split into (expert_shard, expert).

    Tokens travel along `expert`. A last axis, `tensor`, has one rank, because transformers' dispatcher asks for it.
    """

    @property
    def expert_weights(self) -> DeviceMesh:
        """FSDP's mesh for the experts that this rank computes, with the axes ([replicate,] expert_shard)."""
        assert self.experts is not None
        assert self.experts.mesh_dim_names is not None
        return self.experts[self.experts.mesh_dim_names[:-2]]

    @classmethod
    def arrange(cls, device: torch.device, *, shard_size: int, context_size: int, expert_size: int = 1) -> Self:
        """Builds the mesh. This is a collective over the default process group."""
        assert dist.group.WORLD is not None
        root = DeviceMesh.from_group(dist.group.WORLD, device.type, mesh_dim_names=("world",))
        replicas = root.size() // shard_size
        replicate = {"replicate": replicas} if replicas > 1 else {}
        weights, experts = _view(root, **replicate, shard=shard_size), None
        examples = _view(root, data=root.size() // context_size, context=context_size)
        if expert_size > 1:
            experts = _view(root, **replicate, expert_shard=shard_size // expert_size, expert=expert_size, tensor=1)
        return cls(device, _axis(root, "world"), _axis(examples, "data"), _axis(examples, "context"), weights, experts)


def join_ranks(plan: Plan, *, on_cpu: bool) -> Mesh:
    device = torch.device("cpu") if on_cpu else select_gpu(plan)
    if not dist.is_initialized():
        # The start-up check and checkpoints exchange CPU tensors on GPU nodes too.
        dist.init_process_group("gloo" if on_cpu else "cpu:gloo,cuda:nccl", timeout=_COLLECTIVE_TIMEOUT)
    mesh = Mesh.arrange(
        device, shard_size=plan.shard_size, context_size=plan.context_parallel, expert_size=plan.expert_parallel
    )
    groups = [mesh.world.group, mesh.data.group, mesh.context.group, *mesh.weights.get_all_groups()]
    for group in groups + (mesh.experts.get_all_groups() if mesh.experts else []):
        if group is not None:
            # A view's groups do not inherit the timeout. They start with torch's default, which is 10 or 30 minutes.
            group.set_timeout(_COLLECTIVE_TIMEOUT)
        if group is not None and group.size() > 1:
            # NCCL allocates its buffers in a group's first collective. Run one now, because by step 1 torch's caching
            # allocator may have taken all free memory.
            Axis(group).sum_(torch.zeros(1, device=device))
    return mesh


def _view(root: DeviceMesh, **sizes: int) -> DeviceMesh:
    """Returns a reshaped view of the root mesh.

    This uses a private method, because torch has no public one and combines only meshes with a common root.
    """
    return root._unflatten(0, tuple(sizes.values()), tuple(sizes))


def _axis(view: DeviceMesh, name: str) -> Axis:
    group = view.get_group(name)
    return Axis(group if group.size() > 1 else None)
