"""A sequence as the model sees it: inputs, and the token that each position should predict."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from finetune_trainer.data.examples import IGNORED

Indices = NDArray[np.int64]
TowerInputs = dict[str, Any]
"""The tensors that describe one image to the model's tower."""


@dataclass(frozen=True)
class DocumentImage:
    key: int
    """A positive number that is the same for equal images."""
    grid: tuple[int, int]
    load: Callable[[], TowerInputs]
    positions: Indices
    """The positions in the document whose embeddings the image's features replace."""


@dataclass(frozen=True)
class Document:
    tokens: Indices
    targets: Indices
    """The labels, already shifted, so that a document can be split anywhere."""
    images: tuple[DocumentImage, ...] = ()
    token_values: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """Named arrays with one number for each trained token. The loss reads them with `Forward.token_values`."""
    sequence_values: Mapping[str, float | NDArray[Any]] = field(default_factory=dict)
    """Named numbers or arrays for the whole sequence, for `Forward.sequence_values` and `sequence_vectors`."""
    example: int | None = None
    """The index of the stored example within its split, by which the report finds its row."""

    def __post_init__(self) -> None:
        for name, values in self.token_values.items():
            if np.shape(values) != (self.trained_tokens,):
                raise ValueError(f"{name} has the shape {np.shape(values)}, for {self.trained_tokens} trained tokens")

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def identity(self) -> Indices:
        """The tokens with each image's placeholders replaced by its key, so that equal values mean equal inputs."""
        if not self.images:
            return self.tokens
        identity = self.tokens.copy()
        for image in self.images:
            identity[image.positions] = -image.key
        return identity

    def truncated(self, length: int) -> "Document":
        """Truncates to `length` tokens, or to fewer if that would split an image."""
        whole = tuple(image for image in self.images if image.positions[-1] < length)
        end = min([length, *(int(image.positions[0]) for image in self.images[len(whole) :])])
        trained = np.count_nonzero(self.targets[:end] != IGNORED)
        values = {name: own[:trained] for name, own in self.token_values.items()}
        return replace(self, tokens=self.tokens[:end], targets=self.targets[:end], images=whole, token_values=values)

    def with_sequence_values(self, values: Mapping[str, float | NDArray[Any]]) -> "Document":
        return replace(self, sequence_values={**self.sequence_values, **values})

    @property
    def trained_tokens(self) -> int:
        return int(np.count_nonzero(self.targets != IGNORED))


FILLER = Document(np.zeros(2, np.int64), np.full(2, IGNORED))
"""The document that an idle rank runs, because it must still join every collective."""


def next_token_document(input_ids: ArrayLike, labels: ArrayLike) -> Document:
    targets = np.append(np.asarray(labels, np.int64)[1:], IGNORED)
    return Document(np.asarray(input_ids, np.int64), targets)


def scored_document(input_ids: ArrayLike) -> Document:
    """Returns a document that a sequence head scores as a whole. It counts as one trained token."""
    tokens = np.asarray(input_ids, np.int64)
    return Document(tokens, np.append(np.full(len(tokens) - 1, IGNORED), 0))


def place_images(
    tokens: Indices, feature_id: int, images: Iterable[tuple[int, tuple[int, int], Callable[[], TowerInputs]]]
) -> tuple[DocumentImage, ...]:
    """Assigns the placeholder tokens to the images in order. Each image is given as its key, grid and loader."""
    positions, placed = np.flatnonzero(tokens == feature_id), []
    for key, (rows, columns), load in images:
        own, positions = np.split(positions, [rows * columns])
        placed.append(DocumentImage(key, (rows, columns), load, own))
    return tuple(placed)
