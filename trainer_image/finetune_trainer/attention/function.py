"""The attention function that transformers' models call, after their own projections, norms and RoPE."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface

from finetune_trainer.attention.rows import collect_rows, collected_briefly
from finetune_trainer.kernels.attention.interface import AttentionOptions, Kernel
from finetune_trainer.packing.packs import Pack

# transformers gives special treatment to any name that contains "flash", "sdpa" or "flex".
PACKED_ATTENTION = "finetune_packed"
_HARMLESS_TENSORS = frozenset({"position_ids", "cache_position", "input_ids", "padding_mask", "seq_idx"})


@dataclass(frozen=True)
class Pattern:
    """Stands in for a mask. Some models state their window only there, so it has to reach the attention function."""

    causal: bool
    reach: int | None = None
    chunk: int | None = None


@dataclass(frozen=True)
class Pass:
    """One pack's trip through the model."""

    pack: Pack
    kernel: Kernel
    checkpointed: bool = False


# Not every model hands keyword arguments down to its layers, and autograd's threads see no context variable.
_passes: list[Pass] = []


@contextmanager
def passing(current: Pass) -> Iterator[None]:
    """Has to span the backward pass too, in which checkpointed layers run again."""
    _passes.append(current)
    try:
        yield
    finally:
        _passes.pop()


def current_pass() -> Pass | None:
    return _passes[-1] if _passes else None


def packed_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Pattern | None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [1, H, T, D] and gives [1, T, H, D]."""
    current = _passes[-1]
    if unknown := [name for name in options.keys() - _HARMLESS_TENSORS if isinstance(options[name], torch.Tensor)]:
        raise NotImplementedError(f"its attention takes {', '.join(sorted(unknown))}")
    if isinstance(attention_mask, torch.Tensor):
        raise NotImplementedError("it builds its own attention mask")
    pattern = attention_mask or Pattern(causal=getattr(module, "is_causal", True))
    segments = current.pack.segments.within_chunks(pattern.chunk) if pattern.chunk else current.pack.segments
    scoring = AttentionOptions(
        scaling or query.size(-1) ** -0.5, pattern.causal, pattern.reach, softcap, s_aux, dropout
    )
    # Some norms and RoPE variants leave queries and keys in fp32, which half-precision kernels refuse.
    q, k, v = (tensor.squeeze(0).transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    if segments.key_rows is None:
        return current.kernel(q, k, v, segments, scoring)[None], None

    def attend(kv: torch.Tensor) -> tuple[torch.Tensor, None]:
        keys, values = kv.split([k.size(-1), v.size(-1)], dim=-1)
        return current.kernel(q, keys, values, segments, scoring)[None], None

    own = torch.cat([k, v], dim=-1)
    if current.checkpointed:  # The block keeps nothing anyway, and hooks of ours would displace its own.
        return attend(collect_rows(own, segments.key_rows, segments.group))
    with collected_briefly(own, segments.key_rows, segments.group) as collected:
        return attend(collected)


def _describe_mask(config: Any, local_size: int | None = None, use_vmap: bool = False, **options: Any) -> Pattern:
    if use_vmap:
        raise NotImplementedError("it lays a pattern of its own over the attention mask")
    if "allow_is_bidirectional_skip" in options:
        return Pattern(causal=False, reach=local_size)
    if local_size is None:
        return Pattern(causal=True)
    if local_size == getattr(config, "attention_chunk_size", None):
        return Pattern(causal=True, chunk=local_size)
    return Pattern(causal=True, reach=local_size - 1)


# Segments differ in every pack, so compiled blocks call this function as it is.
AttentionInterface.register(PACKED_ATTENTION, torch.compiler.disable(packed_attention))
AttentionMaskInterface.register(PACKED_ATTENTION, _describe_mask)
