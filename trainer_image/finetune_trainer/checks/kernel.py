"""Comparing an attention kernel's output and gradients with plain fp32 attention, on the device that will train."""

from dataclasses import dataclass

import torch

from finetune_trainer.base.comparison import gradients_of, mismatch, tolerance_for
from finetune_trainer.kernels.attention.interface import AttentionOptions, Kernel
from finetune_trainer.packing.segments import Segments

# Squares, and the oblongs of context parallelism and shared prefixes, at sizes that straddle the kernels' tiles.
_QUERY_LENGTHS, _KEY_LENGTHS = (37, 1, 64, 130), (37, 1, 200, 130)


@dataclass(frozen=True)
class Use:
    """One way in which a model's layers call attention."""

    head_size: int
    value_size: int
    grouped: bool = False
    causal: bool = True
    windowed: bool = False
    softcap: bool = False
    sinks: bool = False

    @classmethod
    def of(cls, q: torch.Tensor, v: torch.Tensor, scoring: AttentionOptions) -> "Use":
        features = scoring.reach is not None, bool(scoring.softcap), scoring.sinks is not None
        return cls(q.size(-1), v.size(-1), q.size(1) != v.size(1), scoring.causal, *features)


def kernel_fault(kernel: Kernel, use: Use, device: torch.device, dtype: torch.dtype) -> str | None:
    generator = torch.Generator().manual_seed(0)
    heads, key_heads = 4, 2 if use.grouped else 4
    shapes = {
        "queries": (sum(_QUERY_LENGTHS), heads, use.head_size),
        "keys": (sum(_KEY_LENGTHS), key_heads, use.head_size),
        "values": (sum(_KEY_LENGTHS), key_heads, use.value_size),
    } | ({"sinks": (heads,)} if use.sinks else {})
    inputs = {name: torch.randn(shape, generator=generator).to(device, dtype) for name, shape in shapes.items()}
    segments = Segments.of(_QUERY_LENGTHS, _KEY_LENGTHS).to(device)

    def run(attend: Kernel, precision: torch.dtype) -> dict[str, torch.Tensor]:
        leaves = {name: tensor.to(precision, copy=True).requires_grad_() for name, tensor in inputs.items()}
        # Not the default scale, and a window and cap small enough to matter: ignoring any of them has to show.
        reach, softcap = 7 if use.windowed else None, 2.0 if use.softcap else None
        scoring = AttentionOptions(1.5 * use.head_size**-0.5, use.causal, reach, softcap, leaves.get("sinks"))
        return dict(
            gradients_of(attend(leaves["queries"], leaves["keys"], leaves["values"], segments, scoring), leaves)
        )

    return mismatch(run(kernel, dtype), run(plain_attention, torch.float32), tolerance_for(dtype))


def plain_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, segments: Segments, scoring: AttentionOptions
) -> torch.Tensor:
    """The definition, with one dense mask. It shares no code with the kernels that it judges."""
    query_lengths, key_lengths = segments.query_bounds.diff().long(), segments.key_bounds.diff().long()
    query_segment, key_segment = torch.repeat_interleave(query_lengths), torch.repeat_interleave(key_lengths)
    query_from_end = segments.query_bounds[1:][query_segment] - torch.arange(len(q), device=q.device)
    key_from_end = segments.key_bounds[1:][key_segment] - torch.arange(len(k), device=q.device)
    distance = key_from_end[None, :] - query_from_end[:, None]
    visible = query_segment[:, None] == key_segment[None, :]
    if scoring.causal:
        visible &= distance >= 0
    if scoring.reach is not None:
        visible &= distance.abs() <= scoring.reach

    key_head = torch.arange(q.size(1), device=q.device) // (q.size(1) // k.size(1))
    scores = torch.einsum("qhd,khd->hqk", q, k[:, key_head]) * scoring.scale
    if scoring.softcap:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    scores = scores.masked_fill(~visible, -torch.inf)
    log_total = scores.logsumexp(-1, keepdim=True)
    if scoring.sinks is not None:
        log_total = torch.logaddexp(log_total, scoring.sinks[:, None, None])
    return torch.einsum("hqk,khd->qhd", (scores - log_total).exp(), v[:, key_head])
