"""The gated activation of Llama's feed-forward layer (SwiGLU or GeGLU), computed again in the backward pass."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers.activations import GELUTanh, SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP

from finetune_trainer.base.comparison import Tensors, gradients_of, random_input
from finetune_trainer.kernels.layers.compiled import TokenwiseKernel
from finetune_trainer.kernels.layers.fusion import Fusion, same_code, sample_token_count

SILU: dict[type, str] = {SiLUActivation: "silu", nn.SiLU: "silu"}


class FusedGate(Fusion):
    name = "gated-activation"
    activations: dict[type, str] = SILU | {GELUTanh: "gelu"}

    def variant(self, layer: Any) -> Hashable | None:
        if same_code(type(layer).forward, LlamaMLP.forward) and type(layer.act_fn) in self.activations:
            return self.activations[type(layer.act_fn)], layer.gate_proj.out_features
        return None

    def forward(self, layer: Any, x: torch.Tensor) -> Any:
        # Flatten once, or each of the four operations would reshape its input and output.
        flat = x.reshape(-1, x.size(-1))
        output = layer.down_proj(self.activate(layer, layer.gate_proj(flat), layer.up_proj(flat)))
        # Like `matmul`, return a tensor that autograd does not treat as a view. An in-place change to a view would drop
        # the hook that FSDP puts on it.
        return torch.ops.aten._unsafe_view.default(output, (*x.shape[:-1], output.size(-1)))

    def activate(self, layer: Any, gate: torch.Tensor, up: torch.Tensor) -> Any:
        return _Gate.apply(gate, up, self.activations[type(layer.act_fn)])  # type: ignore[no-untyped-call]

    def sample(self, layer: Any, device: torch.device, dtype: torch.dtype, *, fused: bool) -> Tensors:
        shape = (sample_token_count(device), layer.gate_proj.out_features)
        gate, up = (random_input(*shape, device=device, dtype=dtype, seed=seed) for seed in range(2))
        output = self.activate(layer, gate, up) if fused else layer.act_fn(gate) * up
        return gradients_of(output, {"the gate": gate, "the gated input": up})


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor, activation: str) -> Any:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return _forward_kernel(gate, up, activation)

    @staticmethod
    def backward(ctx: Any, *d_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        d_gate, d_up = _backward_kernel(d_outputs[0], *ctx.saved_tensors, ctx.activation)
        return d_gate, d_up, None


@TokenwiseKernel
def _forward_kernel(gate: torch.Tensor, up: torch.Tensor, activation: str) -> torch.Tensor:
    return (activated(gate.float(), activation) * up.float()).to(gate.dtype)


@TokenwiseKernel
def _backward_kernel(
    d_output: torch.Tensor, gate: torch.Tensor, up: torch.Tensor, activation: str
) -> tuple[torch.Tensor, torch.Tensor]:
    d_gate = activation_gradient(d_output.float() * up.float(), gate.float(), activation)
    d_up = d_output.float() * activated(gate.float(), activation)
    return d_gate.to(gate.dtype), d_up.to(up.dtype)


def activated(gate: torch.Tensor, activation: str) -> torch.Tensor:
    return functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")


def activation_gradient(d_activated: torch.Tensor, gate: torch.Tensor, activation: str) -> Any:
    if activation == "silu":
        return torch.ops.aten.silu_backward(d_activated, gate)
    return torch.ops.aten.gelu_backward(d_activated, gate, approximate="tanh")
