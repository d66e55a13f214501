"""A sequence as the model sees it: inputs, and the token that each position should predict."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from finetune_trainer.data.examples import IGNORED

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Document:
    tokens: Indices
    targets: Indices
    """Already shifted, so that a document can be cut anywhere."""

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def trained_tokens(self) -> int:
        return int(np.count_nonzero(self.targets != IGNORED))


FILLER = Document(np.zeros(2, np.int64), np.full(2, IGNORED))
"""A rank with nothing to do runs this document, because it must still join every collective."""


def next_token_document(input_ids: ArrayLike, labels: ArrayLike) -> Document:
    targets = np.append(np.asarray(labels, np.int64)[1:], IGNORED)
    return Document(np.asarray(input_ids, np.int64), targets)
