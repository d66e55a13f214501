"""Applies FSDP2 block by block, or sets up compute copies when there is nothing to shard."""

from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from finetune_trainer.model.blocks import outermost
from finetune_trainer.model.build import ModelBuild
from finetune_trainer.model.parameters import gathered, local, replace_parameters, slots


def shard(build: ModelBuild) -> None:
    settings = build.settings
    trained = [slot for slot in slots(build.hf_model) if getattr(*slot).requires_grad]
    if settings.trained_mesh is None:
        if settings.dtype != torch.float32:
            build.compute_copies.dtypes = {slot: settings.dtype for slot in trained if slot not in build.kept_in_fp32}
        return

    # FSDP casts all of a unit's weights to one dtype, so it must ignore those that stay in fp32.
    outside_fsdp = set(build.kept_in_fp32)
    build.compute_copies.dtypes = {slot: torch.float32 for slot in trained if slot in build.kept_in_fp32}
    for slot, value in build.values.items():
        if slot in build.kept_in_fp32 and slot not in build.compute_copies.dtypes and isinstance(value, DTensor):
            build.values[slot] = gathered(value)  # A frozen weight is gathered only once.
    blocks = build.blocks
    if settings.base_mesh is None:
        if not trained:
            return
        # The frozen base stays whole on every rank. The adapters are small enough to be one unit.
        outside_fsdp |= set(slots(build.hf_model)) - set(trained)
        blocks = []

    policy = MixedPrecisionPolicy(param_dtype=settings.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    ignored = {getattr(*slot) for slot in outside_fsdp}
    divided = build.divided_experts.placements
    for experts, placement in divided.items():
        _shard_experts(build, experts, placement.per_rank, policy)
    for block in reversed(blocks):  # FSDP needs inner units first.
        if block not in divided:
            fully_shard(block, mesh=settings.trained_mesh, mp_policy=policy, ignored_params=ignored)
    if divided:
        _prefetch_neighbours(outermost(blocks))
    # The root keeps embedding and head, so that tied weights share a unit and the loss finds the head whole.
    fully_shard(
        build.fsdp_root,
        mesh=settings.trained_mesh,
        mp_policy=policy,
        ignored_params=ignored,
        reshard_after_forward=False,
    )


def _shard_experts(build: ModelBuild, experts: Any, rows: int, policy: MixedPrecisionPolicy) -> None:
    """Makes the experts a unit of their own, which gathers only the `rows` experts that this rank computes.

    FSDP is shown stacks of that size. It later takes over this rank's shards of the whole stacks, which are as large as
    the shards that it expects, and gives their gradients the same global shape and mesh.
    """
    replace_parameters(experts, lambda _, whole: whole.new_empty(rows, *whole.shape[1:]))
    fully_shard(experts, mesh=build.settings.mesh.expert_weights, mp_policy=policy)
    # The last ranks' shards may be shorter or empty. FSDP pads them, but has no public way to learn their true size.
    sizes = {getattr(*slot): local(build.values[slot]).size() for slot in slots(experts)}
    for held in experts._get_fsdp_state()._fsdp_param_group.fsdp_params:
        held.sharded_size = sizes[held.sharded_param]


def _prefetch_neighbours(blocks: list[Any]) -> None:
    """Makes each block start the all-gathers of its own experts and of the block that runs next.

    By itself FSDP overlaps them with computing only while the host runs ahead of the device, and under expert
    parallelism the host waits in every layer to learn how many tokens it will receive.
    """
    units = [[module for module in block.modules() if isinstance(module, FSDPModule)] for block in blocks]
    for block, before, own, after in zip(blocks, [[], *units], units, [*units[1:], []], strict=False):
        block.set_modules_to_forward_prefetch(own[1:] + after)
        block.set_modules_to_backward_prefetch(own[1:] + before)


def defer_communication(root: nn.Module, *, is_last: bool, keep_gathered: bool) -> None:
    """Configures FSDP before each micro-batch, so that replicas all-reduce only after the last one.

    With `keep_gathered`, resharding and the reduce-scatter also wait for the last one.
    """
    if not isinstance(root, FSDPModule):
        return
    if keep_gathered:
        root.set_reshard_after_forward(False)
        root.set_reshard_after_backward(is_last)
        root.set_requires_gradient_sync(is_last)
    root.set_requires_all_reduce(is_last)


def release_gathered(root: nn.Module) -> None:
    """Reshards every unit, because a forward pass without a backward pass leaves the weights gathered."""
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
