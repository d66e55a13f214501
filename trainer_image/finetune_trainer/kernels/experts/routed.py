"""The forward pass of experts that have transformers' common interface.

transformers multiplies an expert's output by its routing weight, and saves that output for the weight's gradient. The
second matrix is linear, so here its input is multiplied instead, which is narrower and is computed again anyway.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import _unsort

from finetune_trainer.kernels.experts.activation import Activate, own_activation, recomputed, unfused_activation
from finetune_trainer.kernels.experts.grouped import GroupedMatmuls, TorchMatmuls
from finetune_trainer.kernels.experts.projection import Weights, project

Adapters = Mapping[str, Any]
"""PEFT's wrapper of each adapted stack, by the stack's name."""


@dataclass(frozen=True, eq=False)
class RoutedForward:
    """Takes the place of a module's `forward`. It has as many experts as its stacks do, and accepts zero tokens."""

    experts: Any
    adapters: Adapters
    matmuls: GroupedMatmuls = field(default_factory=TorchMatmuls)
    activate: Activate | None = None
    """None runs the module's own activation."""

    @property
    def stack_names(self) -> tuple[str, str]:
        return "gate_up_proj" if self.experts.has_gate else "up_proj", "down_proj"

    # The compiler cannot fuse anything into these kernels, and would compile again for a rank without tokens.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts = self.experts
        first, second = map(self._weights, self.stack_names)
        activate = self.activate or partial(unfused_activation, own_activation(experts))
        norm = experts._apply_post_expert_norm if experts.has_post_expert_norm else None
        x = hidden_states.to(first.stack.dtype)
        return run_experts(self.matmuls, first, activate, second, norm, x, top_k_index, top_k_weights).to(
            hidden_states.dtype
        )

    def _weights(self, name: str) -> Weights:
        experts, adapter = self.experts, self.adapters.get(name)
        stack = getattr(experts, name)
        bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
        weights = Weights(stack if experts.is_transposed else stack.mT, bias)
        if adapter is None or adapter.disable_adapters:
            return weights
        # The stack's update is `left @ right * scaling`.
        left, right, scaling = adapter.get_delta_factors(*adapter.active_adapters)
        down, up = (left, right) if experts.is_transposed else (right.mT, left.mT)
        return weights.with_adapter(down, up, scaling)


def run_experts(
    matmuls: GroupedMatmuls,
    first: Weights,
    activate: Activate,
    second: Weights,
    norm: Callable[[Tensor, Tensor], Tensor] | None,
    x: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """`norm` takes each expert's output, and that expert's number."""
    routing = matmuls.route(top_k_index, len(first.stack))
    weights = top_k_weights.flatten().gather(0, routing.slots).float()[:, None]
    rows = project(matmuls, x, first, routing, "input")
    if norm:
        # A norm is not linear, so the weights must come after it. It would save several wide tensors for each slot, so
        # the backward pass computes them again.
        def normalized(rows: Tensor, weights: Tensor) -> Tensor:
            rows = project(matmuls, activate(rows, torch.ones_like(weights)), second, routing, None)
            rows = (norm(rows, top_k_index.flatten()[routing.slots]) * weights).to(x.dtype)
            slots: Tensor = _unsort(rows, routing.slots)
            return slots.view(*top_k_index.shape, slots.size(1)).sum(1)

        return recomputed(normalized, rows, weights)
    rows = activate(rows, weights)
    output = project(matmuls, rows, second._replace(bias=None), routing, "output")
    if second.bias is None:
        return output
    by_expert = x.new_zeros(len(x), len(second.bias)).scatter_add(1, top_k_index, top_k_weights.to(x.dtype))
    return output.addmm(by_expert, second.bias.to(x.dtype))
