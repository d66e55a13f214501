"""The attention function that transformers' models call, after their own projections, norms and RoPE."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from finetune_trainer.attention.gathering import gather_tokens, gathered_without_saving
from finetune_trainer.data.images.families import BidirectionalLayers
from finetune_trainer.kernels.attention.interface import AttentionKernel, AttentionOptions
from finetune_trainer.packing.packs import Pack
from finetune_trainer.packing.segments import Segments

# transformers gives special treatment to any name that contains "flash", "sdpa" or "flex".
PACKED_ATTENTION = "finetune_packed"
_HARMLESS_TENSORS = frozenset({"position_ids", "cache_position", "input_ids", "padding_mask", "seq_idx"})


@dataclass(frozen=True)
class MaskPattern:
    """A description that takes the place of an attention mask tensor.

    Some models state their sliding window only when they build the mask, so this carries it to the attention function.
    """

    causal: bool
    window_left: int | None = None
    chunk: int | None = None

    def __getitem__(self, index: tuple[slice, ...]) -> Self:
        """Allows a slice that keeps everything, which Gemma 4 takes before the layers that reuse keys and values."""
        if not (isinstance(index, tuple) and all(own in (slice(None), slice(0, None)) for own in index)):
            raise NotImplementedError("it takes a part of its attention mask")
        return self


@dataclass(frozen=True)
class AttentionContext:
    """What the attention function needs to know about the pack that is going through the model."""

    pack: Pack
    kernel: AttentionKernel
    checkpointed: bool = False
    """Whether the current block is under activation checkpointing, and so runs again in the backward pass."""
    bidirectional_images: BidirectionalLayers | None = None
    """The layers in which the tokens of one image attend to each other."""


# This is a global stack, because not every model hands keyword arguments down to its layers.
_contexts: list[AttentionContext | None] = []


@contextmanager
def use_attention_context(current: AttentionContext | None) -> Iterator[None]:
    _contexts.append(current)
    try:
        yield
    finally:
        _contexts.pop()


def current_attention_context() -> AttentionContext | None:
    return _contexts[-1] if _contexts else None


def packed_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: MaskPattern | None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Computes attention over the current pack. Inputs are [1, H, T, D], and the output is [1, T, H, D]."""
    current = _contexts[-1]
    assert current is not None
    if unknown := [name for name in others.keys() - _HARMLESS_TENSORS if isinstance(others[name], torch.Tensor)]:
        raise NotImplementedError(f"its attention takes the unsupported tensors {', '.join(sorted(unknown))}")
    if isinstance(attention_mask, torch.Tensor):
        raise NotImplementedError("it builds its own attention mask")
    pattern = attention_mask or MaskPattern(causal=getattr(module, "is_causal", True))
    batches = [own.within_chunks(pattern.chunk) if pattern.chunk else own for own in current.pack.segments.batches()]
    options = AttentionOptions(
        scaling or query.size(-1) ** -0.5, pattern.causal, pattern.window_left, softcap, s_aux, dropout
    )
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    if not q.dtype == k.dtype == v.dtype:
        # Some norms and RoPE variants leave queries and keys in fp32, which half-precision kernels refuse.
        q, k = q.to(v.dtype), k.to(v.dtype)
    output = _attend(current, q, k, v, batches, options)
    layers = current.bidirectional_images
    is_bidirectional = layers == "all" or (layers == "sliding" and pattern.window_left is not None)
    if is_bidirectional and (images := current.pack.images):
        if images.blocks is None:
            raise NotImplementedError("the tokens of an image see each other, and so cannot be split among ranks")
        # An image's tokens attend to every key that its last token does, so their outputs are computed again without
        # the causal mask.
        within = _attend(current, q[images.block_indices], k, v, [images.blocks], replace(options, causal=False))
        output = output.index_copy(0, images.block_indices, within)
    return output.unsqueeze(0), None


def _attend(
    current: AttentionContext,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    batches: list[Segments],
    options: AttentionOptions,
) -> torch.Tensor:
    """Holds the gathered keys of only one batch of segments at a time, in both passes."""
    if batches[0].key_indices is None:
        return current.kernel(q, k, v, batches[0], options)
    sizes = [k.size(-1), v.size(-1)]

    def attend(queries: torch.Tensor, own: torch.Tensor, segments: Segments) -> torch.Tensor:
        assert segments.key_indices is not None
        source = own, segments.key_indices, segments.group
        # A checkpointed block saves no activations anyway, and our saved-tensor hooks would override its own.
        with nullcontext(gather_tokens(*source)) if current.checkpointed else gathered_without_saving(*source) as kv:
            keys, values = kv.split(sizes, dim=-1)
            return current.kernel(queries, keys, values, segments, options)

    own = torch.cat([k, v], dim=-1)
    if len(batches) == 1:
        return attend(q, own, batches[0])
    first, *later = q.split([sum(batch.query_lengths) for batch in batches])
    # When a checkpointed block runs again, it would save every batch's keys, so there the later batches are recomputed
    # once more. The first batch, which computes the prefix, runs last, so that its keys are the first to be freed.
    attend_later = partial(checkpoint, attend, use_reentrant=False) if current.checkpointed else attend
    outputs = [attend_later(queries, own, batch) for queries, batch in zip(later, batches[1:], strict=True)]
    return torch.cat([attend(first, own, batches[0]), *outputs])


def _describe_mask(config: Any, local_size: int | None = None, use_vmap: bool = False, **others: Any) -> MaskPattern:
    if use_vmap:
        raise NotImplementedError("it adds a custom pattern to the attention mask")
    if "allow_is_bidirectional_skip" in others:
        return MaskPattern(causal=False, window_left=local_size)
    if local_size is None:
        return MaskPattern(causal=True)
    if local_size == getattr(config, "attention_chunk_size", None):
        return MaskPattern(causal=True, chunk=local_size)
    return MaskPattern(causal=True, window_left=local_size - 1)


# Segments differ in every pack and would cause recompiles, so this function is excluded from torch.compile.
AttentionInterface.register(PACKED_ATTENTION, torch.compiler.disable(packed_attention))
AttentionMaskInterface.register(PACKED_ATTENTION, _describe_mask)
