"""RMSNorm as one kernel, which keeps only its input for the backward pass."""

import copy
from collections.abc import Hashable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch

from finetune_trainer.base.comparison import Tensors, gradients_of, random_input, randomize
from finetune_trainer.kernels.layers.compiled import TokenwiseKernel
from finetune_trainer.kernels.layers.fusion import Fusion, same_code, sample_token_count


class NormFamily(NamedTuple):
    """One of the few RMSNorm implementations in transformers, identified by a model that uses it."""

    model: str
    class_name: str
    epsilon_attribute: str
    weight_offset: float = 0.0


LLAMA_NORM = NormFamily("llama", "LlamaRMSNorm", "variance_epsilon")


class FusedRmsNorm(Fusion):
    name = "rms-norm"
    families: tuple[NormFamily, ...] = (
        LLAMA_NORM,
        NormFamily("olmo2", "Olmo2RMSNorm", "variance_epsilon"),
        NormFamily("helium", "HeliumRMSNorm", "variance_epsilon"),
        NormFamily("gemma4", "Gemma4RMSNorm", "variance_epsilon"),
        NormFamily("gemma", "GemmaRMSNorm", "eps", weight_offset=1.0),
    )

    def variant(self, layer: Any) -> Hashable | None:
        family = _family_of(layer.__class__, self.families)
        weight = getattr(layer, "weight", None)
        if family is None or weight is None or weight.ndim != 1:
            return None
        return layer.__class__, len(weight)

    def forward(self, layer: Any, x: torch.Tensor) -> Any:
        weight = layer.weight
        if x.dtype != weight.dtype:  # The families differ in the dtype that they return for mixed inputs.
            return type(layer).forward(layer, x)
        family = _family_of(layer.__class__, self.families)
        assert family is not None
        return self.normalize(x, weight, getattr(layer, family.epsilon_attribute), family.weight_offset)

    def normalize(self, x: torch.Tensor, weight: torch.Tensor, epsilon: float, offset: float) -> Any:
        # Some models transpose to [batch, heads, tokens, size] before the norm. Undoing that avoids a copy.
        if x.ndim == 4 and not x.is_contiguous() and x.transpose(1, 2).is_contiguous():
            return self.normalize(x.transpose(1, 2), weight, epsilon, offset).transpose(1, 2)
        flat = _RmsNorm.apply(x.reshape(-1, x.size(-1)), weight, epsilon, offset)  # type: ignore[no-untyped-call]
        return flat.view(*x.shape)

    def sample(self, layer: Any, device: torch.device, dtype: torch.dtype, *, fused: bool) -> Tensors:
        norm = copy.deepcopy(layer).to_empty(device=device).to(dtype)
        randomize(norm)
        x = random_input(1, sample_token_count(device), len(norm.weight), device=device, dtype=dtype)
        # Scale the tokens down to magnitudes at which epsilon matters.
        scaled = x * torch.logspace(0, -3, x.size(1), device=device, dtype=dtype)[:, None]
        inputs = {"its input": x, "its weight": norm.weight} if norm.weight.requires_grad else {"its input": x}
        return gradients_of(self.forward(norm, scaled) if fused else norm(scaled), inputs)


@cache
def _family_of(layer_class: Any, families: tuple[NormFamily, ...]) -> NormFamily | None:
    if "Norm" not in layer_class.__name__:
        return None  # This spares importing the models below for every class of module.
    for family in families:
        stock = getattr(import_module(f"transformers.models.{family.model}.modeling_{family.model}"), family.class_name)
        methods = [name for name in ("forward", "_norm") if hasattr(stock, name)]
        if all(same_code(getattr(layer_class, name, None), getattr(stock, name)) for name in methods):
            return family
    return None


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, epsilon: float, offset: float) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.epsilon, ctx.offset = epsilon, offset
        return _forward_kernel(x, weight, epsilon, offset)

    @staticmethod
    def backward(ctx: Any, *d_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        d_x, d_weight = _backward_kernel(d_outputs[0], x, weight, ctx.epsilon, ctx.offset, ctx.needs_input_grad[1])
        return d_x, d_weight, None, None


@TokenwiseKernel
def _forward_kernel(x: torch.Tensor, weight: torch.Tensor, epsilon: float, offset: float) -> torch.Tensor:
    normed = x.float() * _inverse_rms(x, epsilon)
    return (normed * (weight.float() + offset)).to(x.dtype)


@TokenwiseKernel
def _backward_kernel(
    d_output: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, epsilon: float, offset: float, trains_weight: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    inverse = _inverse_rms(x, epsilon)
    normed = x.float() * inverse
    d_normed = d_output.float() * (weight.float() + offset)
    d_x = inverse * (d_normed - normed * (d_normed * normed).mean(-1, keepdim=True))
    d_weight = (d_output.float() * normed).sum(0).to(weight.dtype) if trains_weight else None
    return d_x.to(x.dtype), d_weight


def _inverse_rms(x: torch.Tensor, epsilon: float) -> torch.Tensor:
    return torch.rsqrt(x.float().square().mean(-1, keepdim=True) + epsilon)
