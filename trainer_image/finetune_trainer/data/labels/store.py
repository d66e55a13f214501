"""The labels of a split's examples, and the file in which they are kept."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

LABEL_VECTOR = "labels"
"""The name of the sequence value that has a 1 for each of an example's labels, and a 0 for every other output."""

LabelSet = tuple[int, ...]
"""The ids of a row's labels, in ascending order."""


@dataclass(frozen=True)
class ExampleLabels:
    names: list[str]
    """The labels by id. The model's come first, and are followed by those that only held-out rows have."""
    outputs: int
    """The number of labels that the model has."""
    sets: Sequence[LabelSet]
    of_examples: NDArray[np.int32]
    """For each example, the index of its labels in `sets`."""

    def __getitem__(self, index: int) -> LabelSet:
        return self.sets[int(self.of_examples[index])]

    def vector(self, index: int) -> NDArray[np.float32]:
        vector = np.zeros(len(self.names), np.float32)
        vector[list(self[index])] = 1
        return vector[: self.outputs]

    def most_common(self) -> LabelSet:
        return self.sets[int(np.bincount(self.of_examples).argmax())]

    def counts(self) -> list[int]:
        """Returns the number of examples that have each label."""
        counts = [0] * len(self.names)
        for labels, examples in zip(self.sets, np.bincount(self.of_examples).tolist(), strict=False):
            for label in labels:
                counts[label] += examples
        return counts

    def save(self, folder: Path, split: str) -> None:
        ids = np.fromiter(chain.from_iterable(self.sets), "<i4")
        ends = np.cumsum([len(labels) for labels in self.sets])
        np.savez(
            _file(folder, split), names=self.names, outputs=self.outputs, ids=ids, ends=ends, examples=self.of_examples
        )

    @classmethod
    def open(cls, folder: Path, split: str) -> Self | None:
        if not _file(folder, split).exists():
            return None
        with np.load(_file(folder, split)) as stored:
            sets = [tuple(ids.tolist()) for ids in np.split(stored["ids"], stored["ends"][:-1])]
            return cls(stored["names"].tolist(), int(stored["outputs"]), sets, stored["examples"])


def _file(folder: Path, split: str) -> Path:
    return folder / f"{split}_labels.npz"
