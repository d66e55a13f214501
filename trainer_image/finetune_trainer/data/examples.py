"""Tokenized examples, and the files in which they are kept and memory-mapped."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

IGNORED = -100
STORED = np.dtype("<i4")
IDS_FILE = "input_ids.bin"
LABELS_FILE = "labels.bin"

Tokens = NDArray[np.signedinteger[Any]]


class Example(NamedTuple):
    input_ids: Tokens
    labels: Tokens
    """Unshifted, and IGNORED where there is no loss. For masked-lm, IGNORED where a token may not be masked."""


class Examples:
    """Spans of two long arrays. The training and held-out examples share them."""

    def __init__(self, input_ids: Tokens, labels: Tokens, starts: Tokens, lengths: Tokens) -> None:
        self._input_ids = input_ids
        self._labels = labels
        self._starts = starts
        self.lengths = lengths

    @classmethod
    def open(cls, folder: Path, split: str) -> Self:
        starts, lengths = np.load(folder / f"{split}.npy")
        ids, labels = (np.memmap(folder / name, STORED, mode="r") for name in (IDS_FILE, LABELS_FILE))
        return cls(ids, labels, starts, lengths)

    @classmethod
    def from_lists(cls, input_ids: Sequence[Sequence[int]], labels: Sequence[Sequence[int]] | None = None) -> Self:
        """In memory. Without `labels`, every token is trained."""
        lengths = np.array([len(row) for row in input_ids], np.int64)
        ids, targets = (np.array([t for row in rows for t in row], STORED) for rows in (input_ids, labels or input_ids))
        return cls(ids, targets, np.cumsum(lengths) - lengths, lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example:
        """Writable int64 copies, as torch wants them."""
        span = slice(self._starts[index], self._starts[index] + self.lengths[index])
        return Example(np.array(self._input_ids[span], np.int64), np.array(self._labels[span], np.int64))

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))


def save_split(folder: Path, split: str, starts: Tokens, lengths: Tokens) -> None:
    np.save(folder / f"{split}.npy", np.stack([starts, lengths]).astype("<i8"))
