"""The values of the GPU's attention kernels, from the definition in fp32. It shares no code with the trainer."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None]
"""Of the queries, keys, values and sinks."""


@dataclass(frozen=True)
class Attention:
    """Dense tensors are [..., heads, tokens, size], and packed ones are [tokens, heads, size]."""

    scale: float | None
    causal: bool
    window: tuple[int | None, int | None] = (None, None)
    """How far a query sees to the left and to the right. None or a negative number sets no limit."""
    bias: Tensor | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    dropout: float = 0.0

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = _with_equal_heads(q, k, v)
        weights, _ = self._weights(self._scores(q, k))
        return weights * self._dropout_factors(weights) @ v

    def backward(self, d_output: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Gradients:
        """Written out, because autograd is switched off below a dispatch mode."""
        key_heads, d_output = k.size(-3), d_output.float()
        q, k, v = _with_equal_heads(q, k, v)
        scores = self._scores(q, k)
        weights, sink_weights = self._weights(scores)
        kept = self._dropout_factors(weights)
        d_weights = d_output @ v.mT * kept
        mean = (weights * d_weights).sum(-1, keepdim=True)
        d_products = weights * (d_weights - mean) * self._scale(q)
        if self.softcap:
            d_products *= 1 - (scores / self.softcap) ** 2
        d_k = (d_products.mT @ q).unflatten(-3, (key_heads, -1)).sum(-3)
        d_v = ((weights * kept).mT @ d_output).unflatten(-3, (key_heads, -1)).sum(-3)
        d_sinks = None if sink_weights is None else -(sink_weights * mean).sum((-2, -1))
        return d_products @ k, d_k, d_v, d_sinks

    def packed_forward(self, q: Tensor, k: Tensor, v: Tensor, q_bounds: Tensor, k_bounds: Tensor) -> Tensor:
        segments = zip(_split(q, q_bounds), _split(k, k_bounds), _split(v, k_bounds), strict=True)
        return _join([self.forward(*segment) for segment in segments])

    def packed_backward(
        self, d_output: Tensor, q: Tensor, k: Tensor, v: Tensor, q_bounds: Tensor, k_bounds: Tensor
    ) -> Gradients:
        parts = _split(d_output, q_bounds), _split(q, q_bounds), _split(k, k_bounds), _split(v, k_bounds)
        d_q, d_k, d_v, d_sinks = zip(*(self.backward(*segment) for segment in zip(*parts, strict=True)), strict=True)
        summed = None if self.sinks is None else torch.stack(d_sinks).sum(0)
        return _join(list(d_q)), _join(list(d_k)), _join(list(d_v)), summed

    def _scale(self, q: Tensor) -> float:
        return self.scale or float(q.size(-1) ** -0.5)

    def _scores(self, q: Tensor, k: Tensor) -> Tensor:
        scores = q @ k.mT * self._scale(q)
        return torch.tanh(scores / self.softcap) * self.softcap if self.softcap else scores

    def _weights(self, scores: Tensor) -> tuple[Tensor, Tensor | None]:
        """The share of each key, and that of the sink. As in flash-attn, the last query lines up with the last key."""
        queries, keys = scores.shape[-2:]
        behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
        left, right = self.window
        for limit, distance in ((left, behind), (0 if self.causal else right, -behind)):
            if limit is not None and limit >= 0:
                scores = scores.masked_fill(distance > limit, -torch.inf)
        if self.bias is not None:
            scores = scores + self.bias
        log_total = scores.logsumexp(-1, keepdim=True)
        if self.sinks is None:
            return (scores - log_total).exp(), None
        sinks = self.sinks.float()[:, None, None]
        log_total = torch.logaddexp(log_total, sinks)
        return (scores - log_total).exp(), (sinks - log_total).exp()

    def _dropout_factors(self, weights: Tensor) -> Tensor | float:
        """The seed is fixed so that the backward pass drops the same weights as the forward pass."""
        if not self.dropout:
            return 1.0
        draws = torch.rand(weights.shape, generator=torch.Generator().manual_seed(0))
        return (draws >= self.dropout) / (1 - self.dropout)


def _with_equal_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    group = q.size(-3) // k.size(-3)
    return q.float(), k.float().repeat_interleave(group, dim=-3), v.float().repeat_interleave(group, dim=-3)


def _split(packed: Tensor, bounds: Tensor) -> list[Tensor]:
    return [packed[start:end].transpose(0, 1) for start, end in pairwise(bounds.tolist())]


def _join(segments: list[Tensor]) -> Tensor:
    return torch.cat(segments, dim=1).transpose(0, 1)
