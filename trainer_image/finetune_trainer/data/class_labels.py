"""Finds contradictions in data whose answers are the names of classes."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finetune_trainer.data.row_warnings import listed

_MOST_CLASSES = 10_000
_MIN_FRACTION = 0.9
_NO_LABEL = -1
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_])[ _-]+(?=[^\W\d_])")


class ClassLabels:
    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._of_examples = [np.empty(0, np.int16)]

    def add(self, labels: Sequence[str | None]) -> None:
        self._of_examples.append(np.array(list(map(self._number, labels)), np.int16))

    def warnings(self, prompt_of: NDArray[np.uint64], describe: Callable[[int], str]) -> Iterator[str]:
        """`prompt_of` has the hash of each example's prompt, and `describe` names an example's row."""
        numbers = np.concatenate(self._of_examples)
        labelled = np.flatnonzero(numbers != _NO_LABEL)
        if len(labelled) < _MIN_FRACTION * len(numbers):
            return
        names = list(self._numbers)
        yield from contradiction(numbers, labelled, names, prompt_of, describe)
        if variants := [" / ".join(group) for group in spelling_variants(names)]:
            yield f"some labels differ only in case or spacing, and are learned as different ones: {listed(variants)}"

    def _number(self, label: str | None) -> int:
        if label is None or (len(self._numbers) == _MOST_CLASSES and label not in self._numbers):
            return _NO_LABEL
        return self._numbers.setdefault(label, len(self._numbers))


def contradiction(
    numbers: NDArray[np.signedinteger[Any]],
    labelled: NDArray[np.int64],
    names: Sequence[str],
    prompt_of: NDArray[np.uint64],
    describe: Callable[[int], str],
) -> Iterator[str]:
    """Yields a warning if two of the `labelled` examples have one prompt, and different `numbers` in `names`."""
    ordered = labelled[np.argsort(prompt_of[labelled], kind="stable")]
    first, second = ordered[:-1], ordered[1:]
    differing = np.flatnonzero((prompt_of[first] == prompt_of[second]) & (numbers[first] != numbers[second]))
    if len(differing):
        count = len(np.unique(prompt_of[first[differing]]))
        earliest = differing[np.argmin(first[differing])]
        one, other = int(first[earliest]), int(second[earliest])
        texts = "1 text has" if count == 1 else f"{count:,} texts have"
        labels = f"{names[numbers[one]]!r} and {names[numbers[other]]!r}"
        yield f"{texts} two labels or more, such as {labels}; keep one for each. The first is {describe(one)}"


def plain_spelling(label: str) -> str:
    return _BETWEEN_WORDS.sub(" ", " ".join(unicodedata.normalize("NFKC", label).casefold().split()))


def spelling_variants(labels: Iterable[str]) -> list[list[str]]:
    """Returns the groups of labels that differ only in case, spacing or their Unicode form."""
    spellings: dict[str, list[str]] = {}
    for label in labels:
        spellings.setdefault(plain_spelling(label), []).append(label)
    return [group for group in spellings.values() if len(group) > 1]
