"""GPU kernels that take a whole pack in one call: flash-attn 2, 3 and 4, and torch's own.

Each package is imported on use, since an image holds only some. All are called by keyword, because their
positional arguments differ.
"""

from importlib import import_module
from typing import Any

import torch
from torch.nn import functional

from finetune_trainer.kernels.attention.interface import AttentionOptions
from finetune_trainer.packing.segments import Segments


def flash_2(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, scoring: AttentionOptions
) -> torch.Tensor:
    # flash-attn 4 shares the `flash_attn` namespace, so only this submodule proves that 2 is there.
    kernel = import_module("flash_attn.flash_attn_interface").flash_attn_varlen_func
    arguments = _flash_arguments(q, k, _as_wide_as(v, q), segments, scoring)
    output: torch.Tensor = kernel(**arguments, window_size=scoring.window(), dropout_p=scoring.dropout)
    return output[..., : v.size(-1)]


def flash_3(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, scoring: AttentionOptions
) -> torch.Tensor:
    kernel = import_module("flash_attn_interface").flash_attn_varlen_func
    arguments = _flash_arguments(q, k, _as_wide_as(v, q), segments, scoring)
    output: torch.Tensor = kernel(**arguments, window_size=scoring.window())
    return output[..., : v.size(-1)]


def flash_4(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, scoring: AttentionOptions
) -> torch.Tensor:
    kernel = import_module("flash_attn.cute").flash_attn_varlen_func
    window = (None, None) if scoring.reach is None else scoring.window()
    arguments = _flash_arguments(q, k, v, segments, scoring)
    output: torch.Tensor = kernel(**arguments, window_size=window, learnable_sink=scoring.sinks)[0]
    return output


def torch_varlen(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, scoring: AttentionOptions
) -> torch.Tensor:
    left, right = scoring.window()
    output: torch.Tensor = import_module("torch.nn.attention.varlen").varlen_attn(
        query=q,
        key=k,
        value=_as_wide_as(v, q),
        cu_seq_q=segments.query_bounds,
        cu_seq_k=segments.key_bounds,
        max_q=max(segments.query_lengths),
        max_k=max(segments.key_lengths),
        scale=scoring.scale,
        window_size=(left, 0 if scoring.causal else right),
        enable_gqa=k.size(1) != q.size(1),
    )
    return output[..., : v.size(-1)]


def _flash_arguments(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, scoring: AttentionOptions
) -> dict[str, Any]:
    return {
        "q": q,
        "k": k,
        "v": v,
        "cu_seqlens_q": segments.query_bounds,
        "cu_seqlens_k": segments.key_bounds,
        "max_seqlen_q": max(segments.query_lengths),
        "max_seqlen_k": max(segments.key_lengths),
        "softmax_scale": scoring.scale,
        "causal": scoring.causal,
        "softcap": scoring.softcap or 0.0,
    }


def _as_wide_as(v: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    """Latent attention has narrower values than queries, and these kernels want one head size."""
    return functional.pad(v, (0, q.size(-1) - v.size(-1))) if v.size(-1) < q.size(-1) else v
