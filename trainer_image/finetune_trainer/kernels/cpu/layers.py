"""The fused norm and gate for fp32 on CPU. They work in place and need no compiler, which the CPU image lacks."""

from typing import Any

import torch
from torch.nn import functional

from finetune_trainer.kernels.layers.gate import SILU, FusedGate
from finetune_trainer.kernels.layers.norm import LLAMA_NORM, FusedRmsNorm


class CpuRmsNorm(FusedRmsNorm):
    families = (LLAMA_NORM,)

    def normalize(self, x: torch.Tensor, weight: torch.Tensor, epsilon: float, offset: float) -> Any:
        return _InPlaceRmsNorm.apply(x, weight, epsilon)  # type: ignore[no-untyped-call]


class CpuGate(FusedGate):
    activations = SILU

    def activate(self, layer: Any, gate: torch.Tensor, up: torch.Tensor) -> Any:
        return _InPlaceSiluGate.apply(gate, up)  # type: ignore[no-untyped-call]


class _InPlaceRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        inverse: torch.Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        inverse.square_().div_(x.size(-1)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, inverse)
        return (x * inverse).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *d_outputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None, None]:
        x, weight, inverse = ctx.saved_tensors
        scaled = d_outputs[0] * inverse
        products = scaled * x
        d_weight = products.reshape(-1, len(weight)).sum(0) if ctx.needs_input_grad[1] else None
        along_x = (products @ weight)[..., None].mul_(inverse.square())
        return scaled.mul_(weight).addcmul_(x, along_x, value=-1 / x.size(-1)), d_weight, None


class _InPlaceSiluGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(gate, up)
        return functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *d_outputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        gate, up = ctx.saved_tensors
        d_gate = d_outputs[0] * up
        torch.ops.aten.silu_backward(d_gate, gate, grad_input=d_gate)
        return d_gate, functional.silu(gate).mul_(d_outputs[0])
