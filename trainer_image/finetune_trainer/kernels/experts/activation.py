"""The activation between an expert's two matrices, multiplied by the routing weight.

It is computed again in the backward pass, so only its input is saved. The common kinds are one kernel in each pass.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.activations import ReLUSquaredActivation
from transformers.integrations.moe import _default_apply_gate
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from finetune_trainer.kernels.layers.compiled import TokenwiseKernel
from finetune_trainer.kernels.layers.fusion import same_code
from finetune_trainer.kernels.layers.gate import FusedGate, activated, activation_gradient

Activate = Callable[[Tensor, Tensor], Tensor]
"""Takes the rows and their fp32 weights, which are [rows, 1]."""


class FusedActivation(NamedTuple):
    kind: str
    """`silu` or `gelu` for a gate, `clamped` for gpt-oss's gate, or `relu2`."""
    alpha: float = 0
    limit: float = 0

    def run(self, rows: Tensor, weights: Tensor) -> Any:
        return _Activation.apply(rows, weights, self)  # type: ignore[no-untyped-call]


def fused_activation(experts: Any) -> FusedActivation | None:
    if not experts.has_gate:
        return FusedActivation("relu2") if type(experts.act_fn) is ReLUSquaredActivation else None
    gate = type(experts)._apply_gate
    if same_code(gate, GptOssExperts._apply_gate):
        return FusedActivation("clamped", experts.alpha, experts.limit)
    if same_code(gate, _default_apply_gate) and type(experts.act_fn) in FusedGate.activations:
        return FusedActivation(FusedGate.activations[type(experts.act_fn)])
    return None


def own_activation(experts: Any) -> Callable[[Tensor], Tensor]:
    function: Callable[[Tensor], Tensor] = experts._apply_gate if experts.has_gate else experts.act_fn
    return function


def unfused_activation(function: Callable[[Tensor], Tensor], rows: Tensor, weights: Tensor) -> Tensor:
    return recomputed(lambda rows, weights: (function(rows) * weights).to(rows.dtype), rows, weights)


def recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Calls a function that draws no random numbers, and saves only its inputs for the backward pass."""
    if not torch.is_grad_enabled():
        return function(*inputs)
    output: Tensor = checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
    return output


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, activation: FusedActivation) -> Any:
        ctx.save_for_backward(rows, weights)
        ctx.activation = activation
        return _forward_kernel(rows, weights, *activation)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward_kernel(d_outputs[0], *ctx.saved_tensors, *ctx.activation), None


@TokenwiseKernel
def _forward_kernel(rows: Tensor, weights: Tensor, kind: str, alpha: float, limit: float) -> Tensor:
    return (_values(rows.float(), kind, alpha, limit) * weights).to(rows.dtype)


@TokenwiseKernel
def _backward_kernel(
    d_output: Tensor, rows: Tensor, weights: Tensor, kind: str, alpha: float, limit: float
) -> tuple[Tensor, Tensor]:
    x, d_values = rows.float(), d_output.float() * weights
    d_weights = (d_output.float() * _values(x, kind, alpha, limit)).sum(1, keepdim=True)
    if kind == "relu2":
        return (2 * x.relu() * d_values).to(rows.dtype), d_weights
    if kind == "clamped":
        gate, up = x[:, ::2].clamp(max=limit), x[:, 1::2].clamp(-limit, limit)
        sigmoid = torch.sigmoid(alpha * gate)
        d_gate = d_values * (up + 1) * sigmoid * (1 + alpha * gate * (1 - sigmoid)) * (x[:, ::2] <= limit)
        d_up = d_values * gate * sigmoid * (x[:, 1::2].abs() <= limit)
        return torch.stack([d_gate.to(rows.dtype), d_up.to(rows.dtype)], 2).flatten(1), d_weights
    gate, up = x.chunk(2, 1)
    d_gate, d_up = activation_gradient(d_values * up, gate, kind), d_values * activated(gate, kind)
    return torch.cat([d_gate.to(rows.dtype), d_up.to(rows.dtype)], 1), d_weights


def _values(x: Tensor, kind: str, alpha: float, limit: float) -> Tensor:
    if kind == "relu2":
        return x.relu().square()
    if kind == "clamped":
        gate, up = x[:, ::2].clamp(max=limit), x[:, 1::2].clamp(-limit, limit)
        return (up + 1) * gate * torch.sigmoid(alpha * gate)
    gate, up = x.chunk(2, 1)
    return activated(gate, kind) * up
