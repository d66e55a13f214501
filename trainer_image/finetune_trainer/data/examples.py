"""Tokenized examples, and the files in which they are kept and memory-mapped."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.data.images.store import IMAGES_FILE, StoredImage, StoredImages
from finetune_trainer.data.labels.store import LABEL_VECTOR, ExampleLabels

IGNORED = -100
"""The label of a token that carries no loss."""
STORED = np.dtype("<i4")
IDS_FILE = "input_ids.bin"
LABELS_FILE = "labels.bin"

Tokens = NDArray[np.signedinteger[Any]]


class TokenSequence(NamedTuple):
    input_ids: Tokens
    labels: Tokens
    """The labels, unshifted. Positions without a loss hold IGNORED."""


Example = tuple[TokenSequence, ...]
"""The unit of shuffling, holding out, batch size and assignment to a rank. A preference pair is two sequences."""


class Examples:
    """The examples of one split, as spans of two long arrays that both splits use.

    `starts` and `lengths` have the shape (examples, sequences per example).
    """

    def __init__(self, input_ids: Tokens, labels: Tokens, starts: Tokens, lengths: Tokens) -> None:
        self._input_ids = input_ids
        self._labels = labels
        self._starts = starts
        self.sequence_lengths = np.asarray(lengths, np.int64)
        self.lengths = self.sequence_lengths.sum(axis=1)
        self._mapped_files: dict[Path, os.stat_result] = {}
        self.images: StoredImages | None = None
        self.classes: ExampleLabels | None = None
        """The label of each example, if the model is trained to predict one."""
        self._places: dict[str, NDArray[Any]] = {}

    @classmethod
    def open(cls, folder: Path, split: str, count: int) -> Self:
        """Opens the `count` examples that `save_split` listed."""
        starts, lengths = np.load(folder / f"{split}.npy").reshape(2, count, -1 if count else 1)
        ids, labels = (np.memmap(folder / name, STORED, mode="r") for name in (IDS_FILE, LABELS_FILE))
        examples = cls(ids, labels, starts, lengths)
        examples.images = StoredImages.open(folder)
        examples.classes = ExampleLabels.open(folder, split)
        if (places := _places_file(folder, split)).exists():
            with np.load(places) as stored:
                examples._places = dict(stored)
        mapped = [IDS_FILE, LABELS_FILE, *([IMAGES_FILE] if examples.images else [])]
        examples._mapped_files = {folder / name: (folder / name).stat() for name in mapped}
        return examples

    def ensure_unchanged(self) -> None:
        """Raises if a memory-mapped file has been written to in place, since the map would show the new bytes.

        Deleting or replacing the file does no harm, because the map keeps the old content.
        """
        for file, mapped in self._mapped_files.items():
            try:
                now = file.stat()
            except FileNotFoundError:
                continue
            if now.st_ino == mapped.st_ino and (now.st_size, now.st_mtime_ns) != (mapped.st_size, mapped.st_mtime_ns):
                message = f"{file.name} in .work was written to during the run; the next start verifies or rebuilds it"
                raise JobError(Reason.FILES_CHANGED, message, "spec.output.uri")

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example:
        return tuple(map(self._sequence, self._starts[index], self.sequence_lengths[index]))

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def images_of(self, index: int) -> list[StoredImage]:
        return self.images.of(int(self._starts[index, 0])) if self.images else []

    def values_of(self, index: int) -> dict[str, NDArray[np.float32]]:
        """Returns the sequence values that are stored with an example."""
        return {LABEL_VECTOR: self.classes.vector(index)} if self.classes else {}

    def place_of(self, index: int) -> tuple[str, int] | None:
        """Returns the file and line of an example's row, if `save_places` has stored them."""
        if not self._places:
            return None
        return str(self._places["names"][self._places["files"][index]]), int(self._places["lines"][index])

    def _sequence(self, start: int, length: int) -> TokenSequence:
        """Returns a sequence as writable int64 copies, which is what torch needs."""
        span = slice(start, start + length)
        return TokenSequence(np.array(self._input_ids[span], np.int64), np.array(self._labels[span], np.int64))


def common_length(first: Tokens, second: Tokens) -> int:
    """Returns the length of the common prefix of two token arrays."""
    overlap = min(len(first), len(second))
    differences = np.flatnonzero(first[:overlap] != second[:overlap])
    return int(differences[0]) if len(differences) else overlap


def shared_when_split(shared: Tokens, lengths: Tokens) -> Tokens:
    """Returns the prefixes that are computed once under context parallelism, and 0 for the others.

    The rest of a sequence is spread evenly over the ranks, which balances their attention only after a long prefix.
    """
    return np.where(2 * shared >= lengths, shared, 0)


def save_split(folder: Path, split: str, starts: Tokens, lengths: Tokens) -> None:
    """Writes the index of a split, which lists the start and length of every sequence, example after example."""
    np.save(folder / f"{split}.npy", np.stack([starts.ravel(), lengths.ravel()]).astype("<i8"))


def save_places(folder: Path, split: str, names: Sequence[str], files: Tokens, lines: Tokens) -> None:
    """Writes where each example of a split came from: its file, as an index into `names`, and its line."""
    valid_names = [name.encode(errors="replace").decode() for name in names]
    np.savez(_places_file(folder, split), names=valid_names, files=files.astype("<u4"), lines=lines.astype("<u4"))


def _places_file(folder: Path, split: str) -> Path:
    return folder / f"{split}_places.npz"
