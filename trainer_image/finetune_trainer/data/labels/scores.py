"""What a classifier's scores mean, as transformers' pipeline reads them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def predicted_labels(scores: NDArray[Any], *, multi_label: bool) -> dict[int, float]:
    """Returns the ids of the labels that one sequence's scores choose, in ascending order, with their probabilities.

    That is the likeliest label or, if a row may have several, each label with a probability above one half.
    """
    scores = scores.astype(np.float64)
    if multi_label:
        return {label: float(1 / (1 + np.exp(-scores[label]))) for label in np.flatnonzero(scores > 0).tolist()}
    return {int(scores.argmax()): float(1 / np.exp(scores - scores.max()).sum())}
