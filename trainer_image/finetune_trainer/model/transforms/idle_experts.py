"""Gives a zero gradient to experts that received no token, in models that keep each expert as a separate module.

Without it, ranks with different routing would reduce gradients of different sizes in FSDP, and AdamW would update an
idle expert in some layouts but not in others.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from finetune_trainer.model.build import ModelBuild


def give_idle_experts_gradients(build: ModelBuild) -> None:
    for module in build.hf_model.modules():
        for name, experts in module.named_children():
            if name.endswith("experts") and isinstance(experts, nn.ModuleList | nn.ModuleDict):
                module.forward = partial(_depending_on, experts, module.forward)


def _depending_on(experts: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    (hidden, *others), structure = tree_flatten(forward(*args, **kwargs))
    trained = [parameter for parameter in experts.parameters() if parameter.requires_grad]
    hidden = _ZeroGradients.apply(hidden, *trained)  # type: ignore[no-untyped-call]
    return tree_unflatten([hidden, *others], structure)


class _ZeroGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.zeros = [partial(torch.zeros, own.shape, dtype=own.dtype, device=own.device) for own in parameters]
        # Clone, because a residual connection may modify the result in place, which autograd forbids for a returned
        # input.
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, *d_outputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return d_outputs[0], *(make() for make in ctx.zeros)
