"""FSDP2 and activation checkpointing, block by block, with no wrapper that would show in a parameter's name."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from finetune_trainer.model.blocks import outermost


def checkpoint_activations(blocks: Sequence[nn.Module]) -> None:
    for block in outermost(blocks):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def shard(root: nn.Module, blocks: Sequence[nn.Module], mesh: DeviceMesh, dtype: torch.dtype) -> None:
    """The root keeps embedding and head, so that tied weights share a unit and the loss finds the head whole."""
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for block in reversed(blocks):  # Inner ones first.
        unit = fully_shard(block, mesh=mesh, mp_policy=policy)
        # Without this, a rank whose tokens missed an expert would send a shorter message than the others.
        unit.set_reduce_scatter_unused_params(bool(routed_parameters(block)), recurse=False)
    fully_shard(root, mesh=mesh, mp_policy=policy, reshard_after_forward=False)


def routed_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Those of experts that are separate modules, and so get no gradient when no token reaches them."""
    stacks = (module for name, module in model.named_modules() if name.endswith("experts"))
    separate = (stack for stack in stacks if isinstance(stack, nn.ModuleList | nn.ModuleDict))
    return [parameter for stack in separate for parameter in stack.parameters() if parameter.requires_grad]


def defer_communication(root: nn.Module, *, more_to_come: bool, keep_gathered: bool) -> None:
    """Set before each micro-batch. Replicas always meet once a step; shards do too if `keep_gathered`."""
    if not isinstance(root, FSDPModule):
        return
    if keep_gathered:
        root.set_reshard_after_forward(False)
        root.set_reshard_after_backward(not more_to_come)
        root.set_requires_gradient_sync(not more_to_come)
    root.set_requires_all_reduce(not more_to_come)


def release_gathered(root: nn.Module) -> None:
    """A forward pass with no backward pass leaves whole weights in place of the shards."""
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
