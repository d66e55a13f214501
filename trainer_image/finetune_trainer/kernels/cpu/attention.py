"""Causal attention as plain 2-D matmuls, for CPUs on which oneDNN is faster than SDPA's fused kernel with MKL.

The queries of all heads that share a key head are stacked into one matrix. Like the fused kernel, this saves no
attention scores for the backward pass.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch

from finetune_trainer.kernels.attention.interface import AttentionOptions
from finetune_trainer.kernels.cpu.onednn import onednn_is_faster
from finetune_trainer.packing.segments import Segments

_QUERY_BLOCK = 256
"""The number of queries that are multiplied with the same keys.

Fixed blocks keep the number of distinct shapes small, which matters because oneDNN generates code for each shape.
"""
_MAX_SCORES, _MIN_QUERIES = 2**18, 64
"""Limits for splitting a block with many keys into a few queries at a time.

Its scores would otherwise grow with the length of the whole document, even under context parallelism.
"""


def serves(q: torch.Tensor, options: AttentionOptions) -> bool:
    plain = options.causal and options.window_left is None and not options.dropout
    return plain and q.device.type == "cpu" and q.dtype == torch.float32 and onednn_is_faster()


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, options: AttentionOptions
) -> torch.Tensor:
    output: torch.Tensor = _CausalAttention.apply(q, k, v, segments, options.scale)  # type: ignore[no-untyped-call]
    return output


class _CausalAttention(torch.autograd.Function):
    """Causal attention that recomputes its scores in the backward pass.

    In the suffixes of names, h is a key head, g a query head of its group, q a query, k a key, and d the head size.
    """

    @staticmethod
    def forward(
        ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, scale: float
    ) -> torch.Tensor:
        # Save the inputs unchanged, because `gathered_without_saving` recognises gathered keys by their identity.
        ctx.save_for_backward(q, k, v)
        ctx.segments, ctx.scale = segments, scale
        q_hqgd, k_hkd, v_hkd = _by_key_head(q, k, v, scale)
        output = q.new_empty(*q.shape[:2], v.size(-1))
        output_qhgd = output.unflatten(1, (len(k_hkd), -1))
        for head, queries, keys, weights in _blocks(q_hqgd, k_hkd, segments):
            output_qhgd[queries, head] = (weights @ v_hkd[head, keys]).unflatten(0, (-1, q_hqgd.size(2)))
        return output

    @staticmethod
    def backward(ctx: Any, *d_outputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, None, None]:
        q, k, v = ctx.saved_tensors
        q_hqgd, k_hkd, v_hkd = _by_key_head(q, k, v, ctx.scale)
        d_output_qhgd = d_outputs[0].unflatten(1, (len(k_hkd), -1))
        d_q_qhgd = q.new_empty(q.shape).unflatten(1, (len(k_hkd), -1))
        d_k_hkd, d_v_hkd = torch.zeros_like(k_hkd), torch.zeros_like(v_hkd)
        for head, queries, keys, weights in _blocks(q_hqgd, k_hkd, ctx.segments):
            d_block = d_output_qhgd[queries, head].flatten(0, 1)
            d_scores = d_block @ v_hkd[head, keys].T
            torch.ops.aten._softmax_backward_data(d_scores, weights, -1, q.dtype, grad_input=d_scores)
            d_q_qhgd[queries, head] = (d_scores @ k_hkd[head, keys]).unflatten(0, (-1, q_hqgd.size(2)))
            d_k_hkd[head, keys].addmm_(d_scores.T, q_hqgd[head, queries].flatten(0, 1))
            d_v_hkd[head, keys].addmm_(weights.T, d_block)
            del d_scores  # Free it now, or it would still be held while the next block's scores are computed.
        return d_q_qhgd.flatten(1, 2).mul_(ctx.scale), d_k_hkd.transpose(0, 1), d_v_hkd.transpose(0, 1), None, None


def _by_key_head(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float) -> tuple[torch.Tensor, ...]:
    return tuple(tensor.transpose(0, 1).contiguous() for tensor in ((q * scale).unflatten(1, (k.size(1), -1)), k, v))


def _blocks(
    q_hqgd: torch.Tensor, k_hkd: torch.Tensor, segments: Segments
) -> Iterator[tuple[int, slice, slice, torch.Tensor]]:
    """Yields the key head, query slice, key slice and attention weights [q x g, k] of each block."""
    size, group = min(_QUERY_BLOCK, max(segments.query_lengths)), q_hqgd.size(2)
    ahead_qgk = q_hqgd.new_full((size, 1, size), -torch.inf)
    ahead_qgk[:, 0].triu_(1)
    first_query = first_key = 0
    for query_count, key_count in zip(segments.query_lengths, segments.key_lengths, strict=True):
        for start in range(0, query_count, size):
            length = min(size, query_count - start)
            seen = key_count - query_count + start + length
            keys = slice(first_key, first_key + seen)
            step = -(-max(_MAX_SCORES // seen, _MIN_QUERIES) // group)
            for head, offset in product(range(len(k_hkd)), range(0, length, step)):
                end = min(offset + step, length)
                queries = slice(first_query + start + offset, first_query + start + end)
                scores = q_hqgd[head, queries].flatten(0, 1) @ k_hkd[head, keys].T
                scores.view(-1, group, seen)[..., -length:].add_(ahead_qgk[offset:end, :, :length])
                yield head, queries, keys, torch.softmax(scores, -1, out=scores)
        first_query, first_key = first_query + query_count, first_key + key_count
