"""Results for each label, of a classifier or of a model whose expected answers are a few labels."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import chain
from statistics import fmean
from typing import Literal

from pydantic import Field

from finetune_api.base import ApiModel
from finetune_api.printable import shortened
from finetune_trainer.output.predictions import Prediction

MAX_LABELS = 100
_MAX_LABEL_LENGTH = 100
_MAX_DISTINCT_SHARE = 0.75
"""Labels recur. If a larger share of the expected answers is distinct, they are free text."""
_LISTED_INVENTIONS = 10

RowLabels = Sequence[Collection[int]]
"""The ids of each row's labels."""


class LabelResult(ApiModel):
    label: str
    support: int
    """The number of rows that expect this label."""
    right: int
    right_before: int
    answered: int
    """The number of rows that were answered with this label, rightly or not."""
    answered_before: int
    confusions: dict[int, int]
    """How many rows that expect this label got each other label, by that label's index. The rest got no label."""
    left_out: int | None = Field(default=None, exclude_if=lambda value: value is None)
    """The number of those other rows, if a row may get several labels and so count in `confusions` more than once."""

    @property
    def invented(self) -> int:
        return self.support - self.right - sum(self.confusions.values()) if self.left_out is None else self.left_out


class InventedLabel(ApiModel):
    text: str
    count: int
    count_before: int


class LabelResults(ApiModel):
    labels: list[LabelResult]
    """The labels that were expected or answered, in alphabetical order or that of a classifier's outputs."""
    includes_trained_labels: bool
    """Whether the labels of the training rows were known. If not, an answer that counts as invented may be a real
    label that no held-out row has.
    """
    invented: int
    """The number of answers that are no label."""
    invented_before: int
    most_invented: list[InventedLabel]
    head: Literal["single-label", "multi-label"] | None = Field(default=None, exclude_if=lambda value: value is None)
    """The kind of classifier that chose the labels, and so could invent none. It is None for generated answers."""


def label_results(predictions: Sequence[Prediction], trained_answers: Iterable[str]) -> LabelResults | None:
    """Returns None unless the expected answers are a few labels. White space at the ends of a text is ignored."""
    expected = [(prediction.expected or "").strip() for prediction in predictions]
    if not _could_be_labels(set(expected)):
        return None
    support = Counter(expected)
    trained = _trained_labels(trained_answers, set(support))
    known = support + trained
    if not 2 <= len(known) <= _MAX_DISTINCT_SHARE * known.total():
        return None
    after = [prediction.answer.strip() for prediction in predictions]
    before = [prediction.before.strip() for prediction in predictions]
    ids, answered_before = {name: number for number, name in enumerate(sorted(known))}, Counter(before)
    as_ids = ([[ids[text]] if text in ids else [] for text in texts] for texts in (expected, before, after))
    invented = Counter(answer for answer in after if answer not in known)
    return LabelResults(
        labels=_results(list(ids), *as_ids, multi_label=False),
        includes_trained_labels=bool(trained),
        invented=invented.total(),
        invented_before=sum(answer not in known for answer in before),
        most_invented=[
            InventedLabel(text=shortened(text, _MAX_LABEL_LENGTH), count=count, count_before=answered_before[text])
            for text, count in invented.most_common(_LISTED_INVENTIONS)
        ],
    )


def chosen_label_results(
    names: Sequence[str], expected: RowLabels, before: RowLabels, after: RowLabels, *, multi_label: bool
) -> LabelResults:
    return LabelResults(
        labels=_results(names, expected, before, after, multi_label=multi_label),
        includes_trained_labels=True,
        invented=0,
        invented_before=0,
        most_invented=[],
        head="multi-label" if multi_label else "single-label",
    )


def macro_f1(expected: RowLabels, chosen: RowLabels, other_labels: Iterable[int]) -> float:
    """Returns the mean F1 of the labels that are expected or chosen and of `other_labels`, as scikit-learn does."""
    support, answered, right = _counts(expected), _counts(chosen), _right(expected, chosen)
    labels = sorted({*support, *answered, *other_labels})
    return fmean(f1(right[label], support[label], answered[label]) for label in labels)


def f1(right: int, support: int, answered: int) -> float:
    return 2 * right / (support + answered) if right else 0.0


def _results(
    names: Sequence[str], expected: RowLabels, before: RowLabels, after: RowLabels, *, multi_label: bool
) -> list[LabelResult]:
    support, answered, answered_before = _counts(expected), _counts(after), _counts(before)
    right, right_before = _right(expected, after), _right(expected, before)
    places = {label: place for place, label in enumerate(sorted({*support, *answered, *answered_before}))}
    confusions: dict[int, Counter[int]] = {label: Counter() for label in places}
    left_out: Counter[int] = Counter()
    for wanted, given in zip(expected, after, strict=True):
        instead = [places[label] for label in given if label not in wanted]
        for missed in set(wanted) - set(given):
            confusions[missed].update(instead)
            left_out[missed] += not instead
    return [
        LabelResult(
            label=names[label],
            support=support[label],
            right=right[label],
            right_before=right_before[label],
            answered=answered[label],
            answered_before=answered_before[label],
            confusions=dict(sorted(confusions[label].items())),
            left_out=left_out[label] if multi_label else None,
        )
        for label in places
    ]


def _counts(rows: RowLabels) -> Counter[int]:
    return Counter(chain.from_iterable(rows))


def _right(expected: RowLabels, chosen: RowLabels) -> Counter[int]:
    return _counts([set(wanted) & set(given) for wanted, given in zip(expected, chosen, strict=True)])


def _could_be_labels(texts: set[str]) -> bool:
    return len(texts) <= MAX_LABELS and all(0 < len(text) <= _MAX_LABEL_LENGTH and "\n" not in text for text in texts)


def _trained_labels(trained_answers: Iterable[str], expected: set[str]) -> Counter[str]:
    """Counts the training rows' answers. The result is empty unless they are labels of the same set as `expected`."""
    counts: Counter[str] = Counter()
    for answer in map(str.strip, trained_answers):
        if answer not in counts and not _could_be_labels({*expected, *counts, answer}):
            return Counter()
        counts[answer] += 1
    return counts if counts.keys() & expected else Counter()
