"""SDPA and eager attention, one segment at a time. Neither ever builds a mask over a pack."""

from collections.abc import Callable, Iterator

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from finetune_trainer.kernels.attention.interface import AttentionOptions
from finetune_trainer.kernels.cpu import attention as cpu_attention
from finetune_trainer.packing.segments import Segments

# Masks and eager scores exist for this many queries at a time, so memory stays linear in the length.
_QUERY_BLOCK = 512
# A segment's mask up to this size is saved for the backward pass. Larger ones are recomputed with their attention.
_LARGEST_KEPT_MASK = 512 * 512

_Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None, AttentionOptions], torch.Tensor]


def avoid_cudnn() -> None:
    """Disables SDPA's cuDNN back end, which builds a plan for each new length, and so for nearly every segment."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def sdpa(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, options: AttentionOptions
) -> torch.Tensor:
    if cpu_attention.serves(q, options):
        return cpu_attention.attend(q, k, v, segments, options)
    outputs = []
    for q_hqd, k_hkd, v_hkd in _split(q, k, v, segments):
        # SDPA's causal mask is aligned top-left and ours bottom-right. They agree only when the lengths are equal.
        square = q_hqd.size(1) == k_hkd.size(1)
        unlimited = options.window_left is None or options.window_left >= k_hkd.size(1) - 1
        if unlimited and (square or not options.causal):
            outputs.append(_sdpa_block(q_hqd, k_hkd, v_hkd, None, options))
        else:
            recompute = q_hqd.size(1) * k_hkd.size(1) > _LARGEST_KEPT_MASK
            outputs += _in_blocks(_sdpa_block, q_hqd, k_hkd, v_hkd, options, recompute=recompute)
    return torch.cat(outputs)


def eager(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, options: AttentionOptions
) -> torch.Tensor:
    pieces = _split(q, k, v, segments)
    return torch.cat([block for qkv in pieces for block in _in_blocks(_eager_block, *qkv, options, recompute=True)])


def _split(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    pieces = q.split(segments.query_lengths), k.split(segments.key_lengths), v.split(segments.key_lengths)
    for q_thd, k_thd, v_thd in zip(*pieces, strict=True):
        yield q_thd.transpose(0, 1), k_thd.transpose(0, 1), v_thd.transpose(0, 1)


def _in_blocks(
    attend: _Attend,
    q_hqd: torch.Tensor,
    k_hkd: torch.Tensor,
    v_hkd: torch.Tensor,
    options: AttentionOptions,
    *,
    recompute: bool,
) -> Iterator[torch.Tensor]:
    keys = k_hkd.size(1)
    reach = keys + q_hqd.size(1) if options.window_left is None else options.window_left
    ahead = 0 if options.causal else reach

    def masked(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, diagonal: int) -> torch.Tensor:
        visible = torch.ones(q.size(1), k.size(1), dtype=torch.bool, device=q.device)
        return attend(q, k, v, visible.tril_(diagonal + ahead).triu_(diagonal - reach), options)

    position = keys - q_hqd.size(1)
    for block in q_hqd.split(_QUERY_BLOCK, dim=1):
        seen = slice(max(position - reach, 0), position + block.size(1) + ahead)
        arguments = block, k_hkd[:, seen], v_hkd[:, seen], position - seen.start
        if recompute:
            yield checkpoint(masked, *arguments, use_reentrant=False, preserve_rng_state=options.dropout > 0)
        else:
            yield masked(*arguments)
        position += block.size(1)


def _sdpa_block(
    q_hqd: torch.Tensor,
    k_hkd: torch.Tensor,
    v_hkd: torch.Tensor,
    visible: torch.Tensor | None,
    options: AttentionOptions,
) -> torch.Tensor:
    if q_hqd.device.type == "cpu":
        q, k, v = q_hqd[None], k_hkd[None], v_hkd[None]
    else:
        q, k, v = with_key_heads_as_batch(q_hqd, k_hkd, v_hkd)
    output = functional.scaled_dot_product_attention(
        q,
        k,
        v,
        attn_mask=visible,
        dropout_p=options.dropout,
        is_causal=options.causal and visible is None,
        scale=options.scale,
        enable_gqa=k.size(1) != q.size(1),
    )
    return output.flatten(0, 1).transpose(0, 1)


def with_key_heads_as_batch(q_hqd: torch.Tensor, k_hkd: torch.Tensor, v_hkd: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Returns views in which each key head is a batch entry, broadcast over its query heads without a copy.

    SDPA's memory-efficient GPU back end does not support GQA, and its fallback needs quadratic memory.
    """
    q = q_hqd.unflatten(0, (len(k_hkd), -1))
    k, v = (tensor[:, None].expand(-1, q.size(1), -1, -1) for tensor in (k_hkd, v_hkd))
    if not q.requires_grad and not k.requires_grad and not v.requires_grad:
        # Without gradients, that back end has a shortcut for broadcast heads that reads the wrong row of a mask.
        return q, k.contiguous(), v.contiguous()
    return q, k, v


def _eager_block(
    q_hqd: torch.Tensor,
    k_hkd: torch.Tensor,
    v_hkd: torch.Tensor,
    visible: torch.Tensor | None,
    options: AttentionOptions,
) -> torch.Tensor:
    scores = (q_hqd * options.scale @ _for_each_head(k_hkd, q_hqd).mT).float()
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks.float().view(-1, 1, 1).expand(-1, scores.size(1), 1)], dim=-1)
    weights = functional.dropout(scores.softmax(-1)[..., : k_hkd.size(1)], options.dropout)
    return (weights.to(v_hkd.dtype) @ _for_each_head(v_hkd, q_hqd)).transpose(0, 1)


def _for_each_head(grouped: torch.Tensor, q_hqd: torch.Tensor) -> torch.Tensor:
    repeats = q_hqd.size(0) // grouped.size(0)
    return grouped if repeats == 1 else grouped.repeat_interleave(repeats, dim=0)
