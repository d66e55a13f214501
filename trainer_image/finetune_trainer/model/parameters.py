"""Addresses parameters by module and name, so that their values can be swapped for meta, sharded or loaded ones."""

import math
from collections.abc import Callable

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from finetune_trainer.base.mesh import all_gather_into

Slot = tuple[nn.Module, str]
"""A parameter's module and name, which stay the same when LoRA wraps that module."""


def local_shard(whole: torch.Tensor, mesh: DeviceMesh | None) -> torch.Tensor:
    """Returns this rank's FSDP shard of a tensor that every rank has in full."""
    if mesh is None:
        return whole
    placements = [Replicate()] * (mesh.ndim - 1) + [Shard(0)]
    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the part of the tensor that this rank holds, as a view."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def gathered(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the full tensor, detached. For a sharded tensor this is an all-gather.

    Use this and not `DTensor.full_tensor`, whose coalesced all-gather sometimes corrupts the heap on gloo. Gloo's two
    worker threads write the name of their last collective to one string without a lock, and only the names of the
    coalesced collectives are long enough to be allocated on the heap, where both threads may free them.
    """
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    *replicated, sharded = tensor.placements
    assert sharded == Shard(0), tensor.placements
    assert all(placement.is_replicate() for placement in replicated), tensor.placements
    group, shard = tensor.device_mesh.get_group(len(replicated)), tensor.to_local().detach()
    if group.size() == 1:
        return shard
    # The last ranks' shards may be shorter or empty, and an all-gather needs equal sizes.
    rows = math.ceil(len(tensor) / group.size())
    whole = shard.new_empty(rows * group.size(), *tensor.shape[1:])
    own = whole[rows * group.rank() :][:rows]
    own[: len(shard)] = shard
    all_gather_into(whole, own, group)
    return whole[: len(tensor)]


def slots(model: nn.Module) -> list[Slot]:
    return [
        (module, name)
        for module in model.modules()
        for name, _ in module.named_parameters(recurse=False, remove_duplicate=False)
    ]


def named_slots(model: nn.Module) -> dict[str, Slot]:
    paths = {module: path for path, module in model.named_modules()}
    return {f"{paths[module]}.{name}".lstrip("."): (module, name) for module, name in slots(model)}


def replace_parameters(model: nn.Module, value_for: Callable[[Slot, nn.Parameter], torch.Tensor]) -> None:
    """Gives every parameter a new value. Tied parameters stay tied."""
    replaced: dict[nn.Parameter, nn.Parameter] = {}
    for slot in slots(model):
        old = getattr(*slot)
        if old not in replaced:
            replaced[old] = nn.Parameter(value_for(slot, old).detach(), requires_grad=old.requires_grad)
        setattr(*slot, replaced[old])
