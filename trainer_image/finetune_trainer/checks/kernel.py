"""Compares an attention kernel's output and gradients with plain fp32 attention, on the training device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from finetune_trainer.base.comparison import CheckFailed, Tensors, gradients_of, random_input, require_close, under_test
from finetune_trainer.kernels.attention.interface import AttentionKernel, AttentionOptions
from finetune_trainer.packing.segments import Segments

# The sizes straddle the kernels' tile boundaries. One segment has more keys than queries, as happens with context
# parallelism and shared prefixes.
_SHORT_SEGMENTS = Segments.of(query_lengths=(37, 1, 64, 130), key_lengths=(37, 1, 200, 130))
# In a long segment only this many queries are compared, so that plain attention needs memory linear in the length.
_COMPARED_QUERIES = 64
_DROPOUT = 0.5


@dataclass(frozen=True)
class AttentionVariant:
    """One way in which a model's layers call attention."""

    head_size: int
    value_size: int
    group_size: int = 1
    """The number of query heads that share each key head."""
    causal: bool = True
    windowed: bool = False
    softcap: bool = False
    sinks: bool = False

    @classmethod
    def of(cls, q: torch.Tensor, v: torch.Tensor, options: AttentionOptions) -> Self:
        return cls(
            head_size=q.size(-1),
            value_size=v.size(-1),
            group_size=q.size(1) // v.size(1),
            causal=options.causal,
            windowed=options.window_left is not None,
            softcap=bool(options.softcap),
            sinks=options.sinks is not None,
        )


@dataclass(frozen=True)
class KernelCheck:
    """The attention variants, device and dtype on which a kernel is checked."""

    variants: Sequence[AttentionVariant]
    device: torch.device
    dtype: torch.dtype
    dropout: bool = False
    longest: int = 0
    """The length of the longest example, in tokens."""
    context_parallel: int = 1

    def run(self, kernel: AttentionKernel) -> None:
        """Raises CheckFailed if the kernel fails or differs from plain attention in any variant."""
        for variant in self.variants:
            for strided in (False, True):
                self._compare(kernel, variant, _SHORT_SEGMENTS, strided=strided)
            if self.longest > max(_SHORT_SEGMENTS.key_lengths):
                # Under context parallelism, the last zigzag chunk has few queries and sees every key.
                chunks = 1 if self.context_parallel == 1 else 2 * self.context_parallel
                longest = Segments.of([max(self.longest // chunks, 1)], [self.longest])
                self._compare(kernel, variant, longest, strided=True)
            if self.dropout:
                self._check_dropout(kernel, variant)

    def _compare(
        self, kernel: AttentionKernel, variant: AttentionVariant, segments: Segments, *, strided: bool
    ) -> None:
        segments = segments.to(self.device)
        inputs = self._inputs(variant, segments, strided=strided)
        options = _options(variant, segments, inputs.get("sinks"))
        queries = len(inputs["queries"])
        compared = queries if len(segments.query_lengths) > 1 else min(queries, _COMPARED_QUERIES)
        query_indices = torch.linspace(0, queries - 1, compared, dtype=torch.float64).round().long().to(self.device)

        exact = {name: tensor.detach().float().requires_grad_() for name, tensor in inputs.items()}
        exact_options = replace(options, sinks=exact.get("sinks"))
        expected = plain_attention(
            exact["queries"], exact["keys"], exact["values"], segments, exact_options, query_indices
        )
        expected_results = gradients_of(expected, exact)
        with under_test():
            output = kernel(inputs["queries"], inputs["keys"], inputs["values"], segments, options)
            found = gradients_of(output[query_indices], inputs)
            if self.device.type != "cpu":
                torch.cuda.synchronize(self.device)  # A GPU reports a kernel's error only when it is synchronized.
        require_close(found, expected_results, self.dtype)

    def _inputs(self, variant: AttentionVariant, segments: Segments, *, strided: bool) -> Tensors:
        """Returns random inputs for a kernel.

        With `strided` they are laid out as in training: queries are head-major, and keys and values are views of one
        tensor.
        """

        def draw(*shape: int, seed: int) -> torch.Tensor:
            return random_input(*shape, device=self.device, dtype=self.dtype, seed=seed)

        queries, keys = sum(segments.query_lengths), sum(segments.key_lengths)
        key_heads = 2
        heads = key_heads * variant.group_size
        q = draw(heads, queries, variant.head_size, seed=0).transpose(0, 1)
        side_by_side = draw(keys, key_heads, variant.head_size + variant.value_size, seed=1)
        k, v = side_by_side.split([variant.head_size, variant.value_size], dim=-1)
        inputs = {"queries": q, "keys": k, "values": v}
        if variant.sinks:
            inputs["sinks"] = draw(heads, seed=2)
        return inputs if strided else {name: tensor.contiguous() for name, tensor in inputs.items()}

    def _check_dropout(self, kernel: AttentionKernel, variant: AttentionVariant) -> None:
        """Checks that the kernel applies and rescales dropout.

        When all values are 1, each output is the sum of the kept attention weights, which is 1 on average but seldom
        exactly.
        """
        segments = _SHORT_SEGMENTS.to(self.device)
        q, k, v = self._inputs(replace(variant, sinks=False), segments, strided=False).values()
        options = replace(_options(variant, segments, sinks=None), dropout=_DROPOUT)
        with under_test():
            output = kernel(q, k, torch.ones_like(v), segments, options).float()
            (gradient,) = torch.autograd.grad(output.sum(), q)
        mean, spread = float(output.detach().mean()), float(output.detach().std())
        if not (abs(mean - 1) < 0.2 and spread > 0.05 and gradient.isfinite().all()):
            raise CheckFailed(f"with dropout, its attention weights sum to {mean:.2f} on average (std {spread:.2f})")


def _options(variant: AttentionVariant, segments: Segments, sinks: torch.Tensor | None) -> AttentionOptions:
    """Returns options with an unusual scale and a small window and soft cap, so that ignoring any of them shows."""
    window_left = 7 if len(segments.key_lengths) > 1 else max(segments.key_lengths) // 4
    return AttentionOptions(
        scale=1.5 * variant.head_size**-0.5,
        causal=variant.causal,
        window_left=window_left if variant.windowed else None,
        softcap=2.0 if variant.softcap else None,
        sinks=sinks,
    )


def plain_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    segments: Segments,
    options: AttentionOptions,
    query_indices: torch.Tensor | slice = slice(None),
) -> torch.Tensor:
    """Computes attention by its definition, with one dense mask, for the queries at the indices `query_indices`.

    It shares no code with the kernels that are checked against it.
    """
    query_segment = torch.repeat_interleave(segments.query_bounds.diff().long())
    key_segment = torch.repeat_interleave(segments.key_bounds.diff().long())
    query_from_end = segments.query_bounds[1:][query_segment] - torch.arange(len(q), device=q.device)
    key_from_end = segments.key_bounds[1:][key_segment] - torch.arange(len(k), device=q.device)
    distance = key_from_end[None, :] - query_from_end[query_indices, None]
    visible = query_segment[query_indices, None] == key_segment[None, :]
    if options.causal:
        visible &= distance >= 0
    if options.window_left is not None:
        visible &= distance.abs() <= options.window_left

    # In subscripts, h is a key head and g a query head of its group.
    q_qhgd = q[query_indices].unflatten(1, (k.size(1), -1))
    scores = torch.einsum("qhgd,khd->hgqk", q_qhgd, k) * options.scale
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    scores = scores.masked_fill(~visible, -torch.inf)
    log_total = scores.logsumexp(-1, keepdim=True)
    if options.sinks is not None:
        log_total = torch.logaddexp(log_total, options.sinks.view(k.size(1), -1, 1, 1))
    return torch.einsum("hgqk,khd->qhgd", (scores - log_total).exp(), v).flatten(1, 2)
