"""The gated RMSNorm of Mamba-2 and linear-attention layers as one kernel, which keeps only its two inputs.

transformers' own code saves four fp32 tensors of the layer's width, and moves more bytes than the rest of the layer.
"""

import copy
from collections.abc import Hashable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from finetune_trainer.base.comparison import Tensors, gradients_of, random_input, randomize
from finetune_trainer.kernels.layers.compiled import TokenwiseKernel
from finetune_trainer.kernels.layers.fusion import Fusion, same_code, sample_token_count

_FAMILIES = {"nemotron_h": "NemotronH", "falcon_h1": "FalconH1", "qwen3_5": "Qwen3_5", "lara_mini": "LaraMini"}
"""A model for each implementation in transformers, and the prefix of its classes."""


class _Form(NamedTuple):
    groups: int
    """The number of equal parts of the width, each of which is normalized by itself."""
    gate_first: bool


class FusedGatedRmsNorm(Fusion):
    name = "gated-rms-norm"

    def variant(self, layer: Any) -> Hashable | None:
        if _family_of(layer.__class__) is None or getattr(layer, "activation", "silu") not in ("silu", "swish"):
            return None
        return layer.__class__, len(layer.weight), _form_of(layer)

    def forward(self, layer: Any, x: torch.Tensor, gate: torch.Tensor) -> Any:
        if not x.dtype == gate.dtype == layer.weight.dtype:  # Without mamba-ssm, the scan's output is in fp32.
            return type(layer).forward(layer, x, gate)
        # Mamba's gate is a view, which would keep the whole output of the input projection.
        rows, gates = (own.reshape(-1, x.size(-1)).contiguous() for own in (x, gate))
        options = layer.variance_epsilon, *_form_of(layer)
        return _GatedRmsNorm.apply(rows, gates, layer.weight, options).view(*x.shape)  # type: ignore[no-untyped-call]

    def sample(self, layer: Any, device: torch.device, dtype: torch.dtype, *, fused: bool) -> Tensors:
        norm = copy.deepcopy(layer).to_empty(device=device).to(dtype)
        randomize(norm)
        both = random_input(2, 1, sample_token_count(device), len(norm.weight), device=device, dtype=dtype)
        # Scale the tokens down to magnitudes at which epsilon matters.
        x = both[0] * torch.logspace(0, -3, both.size(2), device=device, dtype=dtype)[:, None]
        inputs = {"its inputs": both, "its weight": norm.weight} if norm.weight.requires_grad else {"its inputs": both}
        return gradients_of(self.forward(norm, x, both[1]) if fused else norm(x, both[1]), inputs)


@cache
def _family_of(layer_class: Any) -> str | None:
    if not layer_class.__name__.endswith("NormGated"):
        return None  # This spares importing the models below for every class of module.
    for model, prefix in _FAMILIES.items():
        stock = getattr(import_module(f"transformers.models.{model}.modeling_{model}"), f"{prefix}RMSNormGated")
        if same_code(layer_class.forward, stock.forward):
            return model
    return None


def _form_of(layer: Any) -> _Form:
    family = _family_of(layer.__class__)
    if family == "nemotron_h":
        return _Form(len(layer.weight) // layer.group_size, gate_first=True)
    if family == "falcon_h1":
        return _Form(layer.n_groups, gate_first=not layer.norm_before_gate)
    return _Form(groups=1, gate_first=False)


class _GatedRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor, options: tuple[Any, ...]) -> Any:
        ctx.save_for_backward(x, gate, weight)
        ctx.options = options
        return _forward_kernel(x, gate, weight, *options)

    @staticmethod
    def backward(ctx: Any, *d_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *_backward_kernel(d_outputs[0], *ctx.saved_tensors, *ctx.options, ctx.needs_input_grad[2]), None


@TokenwiseKernel
def _forward_kernel(
    x: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor, epsilon: float, groups: int, gate_first: bool
) -> torch.Tensor:
    values, factor, scale = _grouped(x, groups), functional.silu(_grouped(gate, groups)), _grouped(weight, groups)
    inverse = _inverse_rms(values * factor if gate_first else values, epsilon)
    return (values * factor * inverse * scale).flatten(1).to(x.dtype)


@TokenwiseKernel
def _backward_kernel(
    d_output: torch.Tensor,
    x: torch.Tensor,
    gate: torch.Tensor,
    weight: torch.Tensor,
    epsilon: float,
    groups: int,
    gate_first: bool,
    trains_weight: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    d_scaled, values, gates, scale = (_grouped(own, groups) for own in (d_output, x, gate, weight))
    sigmoid = gates.sigmoid()
    factor = gates * sigmoid
    product = values * factor
    inverse = _inverse_rms(product if gate_first else values, epsilon)
    # The output is product * inverse * scale in both orders. They differ in what `inverse` is computed from.
    d_product = d_scaled * scale * inverse
    through_inverse = inverse.square() * (d_product * product).mean(-1, keepdim=True)
    if gate_first:
        d_product = d_product - product * through_inverse
    d_x = d_product * factor if gate_first else d_product * factor - values * through_inverse
    d_gate = d_product * values * (sigmoid + factor * (1 - sigmoid))
    d_weight = (d_scaled * product * inverse).sum(0).flatten().to(weight.dtype) if trains_weight else None
    return d_x.flatten(1).to(x.dtype), d_gate.flatten(1).to(x.dtype), d_weight


def _grouped(tensor: torch.Tensor, groups: int) -> torch.Tensor:
    return tensor.float().reshape(*tensor.shape[:-1], groups, tensor.size(-1) // groups)


def _inverse_rms(values: torch.Tensor, epsilon: float) -> torch.Tensor:
    return torch.rsqrt(values.square().mean(-1, keepdim=True) + epsilon)
