"""An example as the model sees it: inputs, and the token that each position should predict."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Indices = NDArray[np.int64]

NO_LOSS = -100
# BERT's recipe, which ESM's token dropout also assumes.
_CHOSEN, _HIDDEN, _REPLACED = 0.15, 0.8, 0.1


@dataclass(frozen=True)
class Document:
    tokens: Indices
    targets: Indices
    """Already shifted, so that a document can be cut anywhere."""

    def __len__(self) -> int:
        return len(self.tokens)


FILLER = Document(np.zeros(2, np.int64), np.full(2, NO_LOSS))
"""For a rank with nothing to do, which must still join every collective."""


def next_token_document(input_ids: ArrayLike, labels: ArrayLike) -> Document:
    return Document(np.asarray(input_ids, np.int64), np.append(np.asarray(labels, np.int64)[1:], NO_LOSS))


def masked_document(
    input_ids: ArrayLike, labels: ArrayLike, random: np.random.RandomState, mask_token: int, vocabulary_size: int
) -> Document:
    """Hide some of the tokens that have a label, and always at least one."""
    tokens, targets = np.array(input_ids, np.int64), np.asarray(labels, np.int64)
    draw = np.where(targets == NO_LOSS, np.inf, random.random_sample(len(tokens)))
    chosen = (targets != NO_LOSS) & ((draw < _CHOSEN) | (draw == draw.min()))
    treatment = random.random_sample(len(tokens))
    replacements = random.randint(vocabulary_size, size=len(tokens))
    tokens = np.where(chosen & (treatment < _HIDDEN + _REPLACED), replacements, tokens)
    tokens = np.where(chosen & (treatment < _HIDDEN), mask_token, tokens)
    return Document(tokens, np.where(chosen, targets, NO_LOSS))
