"""SDPA and eager attention, one segment at a time. Neither ever builds a mask over a pack."""

from collections.abc import Callable, Iterator

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from finetune_trainer.kernels.attention.interface import AttentionOptions
from finetune_trainer.kernels.cpu import attention as matmuls
from finetune_trainer.packing.segments import Segments

# Masks and eager scores exist for this many queries at a time, so memory stays linear in the length.
_QUERY_BLOCK = 512
# A segment's mask up to this size is kept for the backward pass. Larger ones are made again, with their attention.
_LARGEST_KEPT_MASK = 512 * 512

_Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None, AttentionOptions], torch.Tensor]


def sdpa(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, scoring: AttentionOptions
) -> torch.Tensor:
    if matmuls.serves(q, scoring):
        return matmuls.attend(q, k, v, segments, scoring)
    outputs = []
    for q_hqd, k_hkd, v_hkd in _split(q, k, v, segments):
        # SDPA's own causal mask is aligned top-left, which is ours only for a square.
        square = q_hqd.size(1) == k_hkd.size(1)
        unlimited = scoring.reach is None or scoring.reach >= k_hkd.size(1) - 1
        if unlimited and (square or not scoring.causal):
            outputs.append(_sdpa_block(q_hqd, k_hkd, v_hkd, None, scoring))
        else:
            recompute = q_hqd.size(1) * k_hkd.size(1) > _LARGEST_KEPT_MASK
            outputs += _in_blocks(_sdpa_block, q_hqd, k_hkd, v_hkd, scoring, recompute=recompute)
    return torch.cat(outputs)


def eager(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, scoring: AttentionOptions
) -> torch.Tensor:
    pieces = _split(q, k, v, segments)
    return torch.cat([block for qkv in pieces for block in _in_blocks(_eager_block, *qkv, scoring, recompute=True)])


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
    scoring: AttentionOptions,
    *,
    recompute: bool,
) -> Iterator[torch.Tensor]:
    keys = k_hkd.size(1)
    reach = keys + q_hqd.size(1) if scoring.reach is None else scoring.reach
    ahead = 0 if scoring.causal else reach

    def masked(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, diagonal: int) -> torch.Tensor:
        visible = torch.ones(q.size(1), k.size(1), dtype=torch.bool, device=q.device)
        return attend(q, k, v, visible.tril_(diagonal + ahead).triu_(diagonal - reach), scoring)

    position = keys - q_hqd.size(1)
    for block in q_hqd.split(_QUERY_BLOCK, dim=1):
        seen = slice(max(position - reach, 0), position + block.size(1) + ahead)
        arguments = block, k_hkd[:, seen], v_hkd[:, seen], position - seen.start
        if recompute:
            yield checkpoint(masked, *arguments, use_reentrant=False, preserve_rng_state=scoring.dropout > 0)
        else:
            yield masked(*arguments)
        position += block.size(1)


def _sdpa_block(
    q_hqd: torch.Tensor,
    k_hkd: torch.Tensor,
    v_hkd: torch.Tensor,
    visible: torch.Tensor | None,
    scoring: AttentionOptions,
) -> torch.Tensor:
    if q_hqd.device.type != "cpu":
        # The memory-efficient GPU back end has no grouped queries, and its stand-in is quadratic in memory.
        k_hkd, v_hkd = _for_each_head(k_hkd, q_hqd), _for_each_head(v_hkd, q_hqd)
    output = functional.scaled_dot_product_attention(
        q_hqd[None],
        k_hkd[None],
        v_hkd[None],
        attn_mask=visible,
        dropout_p=scoring.dropout,
        is_causal=scoring.causal and visible is None,
        scale=scoring.scale,
        enable_gqa=k_hkd.size(0) != q_hqd.size(0),
    )
    return output.squeeze(0).transpose(0, 1)


def _eager_block(
    q_hqd: torch.Tensor,
    k_hkd: torch.Tensor,
    v_hkd: torch.Tensor,
    visible: torch.Tensor | None,
    scoring: AttentionOptions,
) -> torch.Tensor:
    scores = (q_hqd * scoring.scale @ _for_each_head(k_hkd, q_hqd).mT).float()
    if scoring.softcap:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks.float().view(-1, 1, 1).expand(-1, scores.size(1), 1)], dim=-1)
    weights = functional.dropout(scores.softmax(-1)[..., : k_hkd.size(1)], scoring.dropout)
    return (weights.to(v_hkd.dtype) @ _for_each_head(v_hkd, q_hqd)).transpose(0, 1)


def _for_each_head(grouped: torch.Tensor, q_hqd: torch.Tensor) -> torch.Tensor:
    repeats = q_hqd.size(0) // grouped.size(0)
    return grouped if repeats == 1 else grouped.repeat_interleave(repeats, dim=0)
