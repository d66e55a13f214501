"""Results for each label, for held-out rows whose expected answers are a few labels."""

from collections import Counter
from collections.abc import Iterable, Sequence

from finetune_api.base import ApiModel
from finetune_api.printable import shortened
from finetune_trainer.output.predictions import Prediction

MAX_LABELS = 100
_MAX_LABEL_LENGTH = 100
_MAX_DISTINCT_SHARE = 0.75
"""Labels recur. If a larger share of the expected answers is distinct, they are free text."""
_LISTED_INVENTIONS = 10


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

    @property
    def invented(self) -> int:
        return self.support - self.right - sum(self.confusions.values())


class InventedLabel(ApiModel):
    text: str
    count: int
    count_before: int


class LabelResults(ApiModel):
    labels: list[LabelResult]
    """The labels that were expected or answered, in alphabetical order."""
    includes_trained_labels: bool
    """Whether the labels of the training rows were known. If not, an answer that counts as invented may be a real
    label that no held-out row has.
    """
    invented: int
    """The number of answers that are no label."""
    invented_before: int
    most_invented: list[InventedLabel]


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
    answered, answered_before = Counter(after), Counter(before)
    pairs, pairs_before = Counter(zip(expected, after, strict=True)), Counter(zip(expected, before, strict=True))
    names = sorted(name for name in known if support[name] or answered[name] or answered_before[name])
    invented = Counter(answer for answer in after if answer not in known)
    labels = [
        LabelResult(
            label=name,
            support=support[name],
            right=pairs[name, name],
            right_before=pairs_before[name, name],
            answered=answered[name],
            answered_before=answered_before[name],
            confusions={i: pairs[name, other] for i, other in enumerate(names) if other != name and pairs[name, other]},
        )
        for name in names
    ]
    return LabelResults(
        labels=labels,
        includes_trained_labels=bool(trained),
        invented=invented.total(),
        invented_before=sum(answer not in known for answer in before),
        most_invented=[
            InventedLabel(text=shortened(text, _MAX_LABEL_LENGTH), count=count, count_before=answered_before[text])
            for text, count in invented.most_common(_LISTED_INVENTIONS)
        ],
    )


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
