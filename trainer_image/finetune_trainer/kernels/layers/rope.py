"""Llama's rotary position embedding (RoPE) of queries and keys as one kernel."""

import inspect
from collections.abc import Hashable
from functools import cache, partial
from typing import Any

import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from finetune_trainer.base.comparison import Tensors, gradients_of, random_input
from finetune_trainer.kernels.layers.compiled import TokenwiseKernel
from finetune_trainer.kernels.layers.fusion import Fusion, sample_token_count

_FUNCTION = "apply_rotary_pos_emb"


class FusedRope(Fusion):
    """The fused RoPE.

    transformers calls RoPE as a global function of each model's Python module, so that function is swapped only while
    an attention layer runs.
    """

    name = "rope"

    def variant(self, layer: Any) -> Hashable | None:
        if not _calls_llamas_rope(layer.__class__) or not hasattr(layer, "head_dim"):
            return None
        rope = getattr(getattr(layer, "config", None), "rope_parameters", None) or {}
        if rope.get("partial_rotary_factor", 1) != 1:
            return None
        return layer.__class__, layer.head_dim, _head_counts(layer)

    def forward(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        names = _globals_of(layer.__class__)
        stock = names[_FUNCTION]
        names[_FUNCTION] = partial(_rotate, stock)
        try:
            return type(layer).forward(layer, *args, **kwargs)
        finally:
            names[_FUNCTION] = stock

    def sample(self, layer: Any, device: torch.device, dtype: torch.dtype, *, fused: bool) -> Tensors:
        tokens, size = sample_token_count(device), layer.head_dim
        q_thd, k_thd = (
            random_input(1, tokens, heads, size, device=device, dtype=dtype, seed=3 + index)
            for index, heads in enumerate(_head_counts(layer))
        )
        cos, sin = (random_input(1, tokens, size, device=device, dtype=dtype, seed=seed).detach() for seed in (1, 2))
        stock = _globals_of(layer.__class__)[_FUNCTION]
        rotate = partial(_rotate, stock) if fused else stock
        rotated = rotate(q_thd.transpose(1, 2), k_thd.transpose(1, 2), cos, sin)
        return gradients_of(torch.cat(rotated, dim=1), {"queries": q_thd, "keys": k_thd})


def _head_counts(layer: Any) -> tuple[int, int]:
    """Returns the numbers of query heads and key heads.

    The kernel is compiled for these numbers, so the check has to use the layer's own.
    """
    config = getattr(layer, "config", None)
    queries = getattr(layer, "num_heads", None) or getattr(config, "num_attention_heads", 1)
    return queries, max(queries // getattr(layer, "num_key_value_groups", 1), 1)


@cache
def _globals_of(layer_class: Any) -> dict[str, Any]:
    return getattr(inspect.unwrap(layer_class.forward), "__globals__", {})


@cache
def _calls_llamas_rope(layer_class: Any) -> bool:
    """Returns whether the class calls a RoPE function that is equivalent to Llama's.

    Results are compared instead of bytecode, because the `kernels` package hides the code in a wrapper.
    """
    code = getattr(inspect.unwrap(layer_class.forward), "__code__", None)
    if code is None or _FUNCTION not in code.co_names or not layer_class.__module__.startswith("transformers.models."):
        return False
    q, k, cos, sin = torch.randn(4, 1, 2, 3, 8, generator=torch.Generator().manual_seed(0))
    arguments = q, k, cos[:, 0], sin[:, 0]
    try:
        own = _globals_of(layer_class)[_FUNCTION](*arguments)
    except (RuntimeError, TypeError):
        return False  # It takes other arguments, or other shapes.
    return isinstance(own, tuple) and all(map(torch.allclose, own, apply_rotary_pos_emb(*arguments)))


def _rotate(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Applies the fused RoPE to q and k of [1, H, T, D], with cos and sin of [1, T, D].

    Any other call, such as a sparse-attention indexer's, goes to the model's own function.
    """
    if len(args) != 4 or kwargs not in ({}, {"unsqueeze_dim": 1}):
        return stock(*args, **kwargs)
    q, k, cos, sin = args
    usual_shapes = q.ndim == 4 and q.size(0) == 1 and cos.shape == (1, *q.shape[2:])
    if not (usual_shapes and q.dtype == k.dtype) or cos.requires_grad:
        return stock(q, k, cos, sin)
    by_token = (cos.size(1), 1, 1, cos.size(2))
    q, k = _Rope.apply(  # type: ignore[no-untyped-call]
        q.permute(2, 0, 1, 3), k.permute(2, 0, 1, 3), cos.view(*by_token), sin.view(*by_token)
    )
    return q.permute(1, 2, 0, 3), k.permute(1, 2, 0, 3)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Any:
        ctx.save_for_backward(cos, sin)
        return _forward_kernel(q, k, cos, sin)

    @staticmethod
    def backward(ctx: Any, *d_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        d_q, d_k = _backward_kernel(*d_outputs, *ctx.saved_tensors)
        return d_q, d_k, None, None


@TokenwiseKernel
def _forward_kernel(q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple((x.float() * cos + _rotate_half(x.float()) * sin).to(x.dtype) for x in (q, k))


@TokenwiseKernel
def _backward_kernel(
    d_q: torch.Tensor, d_k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    return tuple((d.float() * cos - _rotate_half(d.float() * sin)).to(d.dtype) for d in (d_q, d_k))


def _rotate_half(x: torch.Tensor) -> torch.Tensor:
    """Computes `rotate_half` without its concatenation, whose result the compiler would write to memory."""
    half = x.size(-1) // 2
    sign = torch.where(torch.arange(2 * half, device=x.device) < half, -1.0, 1.0)
    swapped: torch.Tensor = x.unflatten(-1, (2, half)).flip(-2).flatten(-2)
    return swapped * sign
