"""GPU kernels that take a whole pack in one call: flash-attn 2, 3 and 4, and torch's own.

Each flash-attn package is imported on use, since an image holds only some. All are called by keyword, because their
positional arguments differ.
"""

import inspect
from importlib import import_module
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import varlen

from finetune_trainer.kernels.attention.interface import AttentionOptions
from finetune_trainer.packing.segments import Segments

_TORCH_HAS_ENABLE_GQA = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters
MODULES = {
    # flash-attn 4 shares the `flash_attn` namespace, so only this submodule proves that 2 is there.
    "flash_attention_2": "flash_attn.flash_attn_interface",
    "flash_attention_3": "flash_attn_interface",
    "flash_attention_4": "flash_attn.cute",
}


def flash_2(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, options: AttentionOptions
) -> torch.Tensor:
    kernel = import_module(MODULES["flash_attention_2"]).flash_attn_varlen_func
    arguments = _flash_arguments(q, k, _as_wide_as(v, q), segments, options)
    output: torch.Tensor = kernel(**arguments, window_size=options.window(), dropout_p=options.dropout)
    return output[..., : v.size(-1)]


def flash_3(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, options: AttentionOptions
) -> torch.Tensor:
    kernel = import_module(MODULES["flash_attention_3"]).flash_attn_varlen_func
    arguments = _flash_arguments(q, k, _as_wide_as(v, q), segments, options)
    output: torch.Tensor = kernel(**arguments, window_size=options.window())
    return output[..., : v.size(-1)]


def flash_4(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, options: AttentionOptions
) -> torch.Tensor:
    kernel = import_module(MODULES["flash_attention_4"]).flash_attn_varlen_func
    window = (None, None) if options.window_left is None else options.window()
    arguments = _flash_arguments(q, k, v, segments, options)
    output: torch.Tensor = kernel(**arguments, window_size=window, learnable_sink=options.sinks)[0]
    return output


def torch_varlen(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, options: AttentionOptions
) -> torch.Tensor:
    left, right = options.window()
    # torch 2.11 has no `enable_gqa` argument, and always passes grouped heads on to the kernel.
    grouped: dict[str, Any] = {"enable_gqa": k.size(1) != q.size(1)} if _TORCH_HAS_ENABLE_GQA else {}
    output: Any = varlen.varlen_attn(
        query=q,
        key=k,
        value=_as_wide_as(v, q),
        cu_seq_q=segments.query_bounds,
        cu_seq_k=segments.key_bounds,
        max_q=max(segments.query_lengths),
        max_k=max(segments.key_lengths),
        scale=options.scale,
        window_size=(left, 0 if options.causal else right),
        **grouped,
    )
    narrowed: torch.Tensor = output[..., : v.size(-1)]
    return narrowed


def _flash_arguments(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, options: AttentionOptions
) -> dict[str, Any]:
    return {
        "q": q,
        "k": k,
        "v": v,
        "cu_seqlens_q": segments.query_bounds,
        "cu_seqlens_k": segments.key_bounds,
        "max_seqlen_q": max(segments.query_lengths),
        "max_seqlen_k": max(segments.key_lengths),
        "softmax_scale": options.scale,
        "causal": options.causal,
        "softcap": options.softcap or 0.0,
    }


def _as_wide_as(v: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    """Pads the values to the queries' head size.

    Latent attention (MLA) has narrower values than queries, and these kernels need a single head size.
    """
    return functional.pad(v, (0, q.size(-1) - v.size(-1))) if v.size(-1) < q.size(-1) else v
