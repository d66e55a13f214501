"""Llama's RMSNorm in fp32, keeping its input alone where autograd would also keep the normalised copy."""

from typing import Any

import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from finetune_trainer.kernels.layers.fusing import SAMPLE_WIDTH, Fusion, has_forward_of


def _applies(norm: Any) -> bool:
    return has_forward_of(LlamaRMSNorm, norm) and norm.weight.ndim == 1


def _forward(norm: Any, hidden_states: torch.Tensor) -> Any:
    return _RmsNorm.apply(hidden_states, norm.weight, norm.variance_epsilon)  # type: ignore[no-untyped-call]


RMS_NORM = Fusion(_applies, _forward, lambda: LlamaRMSNorm(SAMPLE_WIDTH, eps=0.1))


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        inverse: torch.Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        inverse.square_().div_(x.size(-1)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, inverse)
        return (x * inverse).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *outer: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None, None]:
        x, weight, inverse = ctx.saved_tensors
        scaled = outer[0] * inverse
        products = scaled * x
        d_weight = products.reshape(-1, len(weight)).sum(0) if ctx.needs_input_grad[1] else None
        along_x = (products @ weight)[..., None].mul_(inverse.square())
        return scaled.mul_(weight).addcmul_(x, along_x, value=-1 / x.size(-1)), d_weight, None
