"""The description that every kernel takes: runs of queries, and the keys that each run may see."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray


@dataclass(frozen=True)
class Segments:
    """Runs of queries, each with keys from the start of its document. A causal mask is aligned bottom-right."""

    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]
    query_bounds: torch.Tensor
    """The cumulative query lengths, which flash attention calls cu_seqlens_q."""
    key_bounds: torch.Tensor
    """The cumulative key lengths, which flash attention calls cu_seqlens_k."""
    key_indices: torch.Tensor | None
    """The token index of each key, in segment order. None when each segment attends only to its own tokens."""
    group: dist.ProcessGroup | None
    """The context-parallel group whose all-gathered tokens `key_indices` indexes."""
    batch_starts: tuple[int, ...] = (0,)
    """The first segment of each batch whose keys are gathered together. Several limit a shared prefix's copies."""

    @classmethod
    def of(
        cls,
        query_lengths: Sequence[int],
        key_lengths: Sequence[int],
        key_indices: NDArray[np.int64] | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> Self:
        indices = None if key_indices is None else torch.from_numpy(key_indices)
        return cls(
            tuple(query_lengths), tuple(key_lengths), _bounds(query_lengths), _bounds(key_lengths), indices, group
        )

    def map_tensors(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        return replace(
            self,
            query_bounds=convert(self.query_bounds),
            key_bounds=convert(self.key_bounds),
            key_indices=None if self.key_indices is None else convert(self.key_indices),
        )

    def to(self, device: torch.device) -> Self:
        return self.map_tensors(lambda tensor: tensor.to(device, non_blocking=True))

    def batches(self) -> list[Self]:
        if len(self.batch_starts) == 1:
            return [self]
        assert self.key_indices is not None
        key_starts = [0, *accumulate(self.key_lengths)]
        return [
            type(self)(
                self.query_lengths[start:end],
                self.key_lengths[start:end],
                self.query_bounds[start : end + 1] - self.query_bounds[start],
                self.key_bounds[start : end + 1] - self.key_bounds[start],
                self.key_indices[key_starts[start] : key_starts[end]],
                self.group,
            )
            for start, end in pairwise([*self.batch_starts, len(self.query_lengths)])
        ]

    def attention_area(self) -> float:
        """Returns the number of query-key products under plain causal attention."""
        return sum(q * (k - (q - 1) / 2) for q, k in zip(self.query_lengths, self.key_lengths, strict=True))

    def within_chunks(self, size: int) -> Self:
        """Splits causal segments at every multiple of `size` in their document, for chunked attention."""
        query_lengths: list[int] = []
        kept: list[NDArray[np.int64]] = []
        first_key = 0
        for queries, keys in zip(self.query_lengths, self.key_lengths, strict=True):
            first_query = keys - queries
            next_chunk = (first_query // size + 1) * size
            for start, end in pairwise([first_query, *range(next_chunk, keys, size), keys]):
                query_lengths.append(end - start)
                kept.append(first_key + np.arange(start // size * size, end))
            first_key += keys
        chunked = self.of(query_lengths, [len(seen) for seen in kept], np.concatenate(kept), self.group)
        chunked = chunked.to(self.query_bounds.device)
        return replace(chunked, key_indices=None if self.key_indices is None else self.key_indices[chunked.key_indices])


def _bounds(lengths: Sequence[int]) -> torch.Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
