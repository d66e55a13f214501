"""How a named metric is shown, and which metric decides that one step is better than another."""

import re
from typing import Annotated

from pydantic import Field
from pydantic.alias_generators import to_snake

from finetune_api.base import ApiModel


class BestMetric(ApiModel):
    """The held-out metric that decides `select: best`, early stopping and the verdict. If absent, it is evalLoss."""

    name: str = Field(max_length=64)
    """Its name in metrics.jsonl, which starts with eval."""
    higher_is_better: bool
    """False for a loss, and true for an accuracy or a score."""

    def cost(self, value: float) -> float:
        """Returns a number that is lower for a better value."""
        return -value if self.higher_is_better else value


LOWEST_LOSS = BestMetric(name="evalLoss", higher_is_better=False)
HIGHEST_SCORE = BestMetric(name="evalScore", higher_is_better=True)
HIGHEST_ACCURACY = BestMetric(name="evalAccuracy", higher_is_better=True)
BestMetricField = Annotated[BestMetric, Field(exclude_if=lambda metric: metric == LOWEST_LOSS)]
"""A field for the deciding metric. It is left out of the status and run.json when the metric is the loss."""

# These describe the answers that a step has sampled.
REWARD = "reward"
ANSWER_LENGTH = "answerLength"
TRUNCATED_SAMPLES = "truncatedAnswers"
TIED_GROUPS = "tiedGroups"
ENTROPY = "entropy"
SAMPLER_GAP = "samplerGap"

TEACHER_AGREEMENT = "teacherAgreement"
"""The fraction of the trained tokens at which the model's first choice is also its teacher's."""

MACRO_F1 = "evalMacroF1"
PAIR_MARGIN = "evalMargin"
"""The mean difference between the scores that a sequence head gives to the two answers of a pair."""
GRADER_FAILURES = "evalGraderFailures"
TRUNCATED_ANSWERS = "evalTruncatedAnswers"
_FAILURE_COUNTS = (GRADER_FAILURES, "graderFailures")
ANSWER_PROBLEMS = (*_FAILURE_COUNTS, TRUNCATED_ANSWERS)
"""The metrics that are worth a reader's attention only when they are not 0."""
_LABELS = {"kl": "KL", MACRO_F1: "held-out macro F1"}


def held_out_name(name: str) -> str:
    """Returns the name of a metric on the held-out rows, such as `evalAccuracy` for `accuracy`."""
    return f"eval{name[0].upper()}{name[1:]}"


def metric_label(name: str) -> str:
    """Puts a metric's name in words: `evalTokenAccuracy` is "held-out token accuracy"."""
    if name in _LABELS:
        return _LABELS[name]
    return re.sub("^eval ", "held-out ", to_snake(name).replace("_", " "))


def metric_title(name: str) -> str:
    label = metric_label(name)
    return label[0].upper() + label[1:]


def metric_format(name: str) -> str:
    """Returns the format spec for a metric's value. Fractions such as an accuracy are shown as percentages."""
    if name in _FAILURE_COUNTS:
        return ",.0f"
    if name in (ANSWER_LENGTH, SAMPLER_GAP):
        return ",.1f" if name == ANSWER_LENGTH else ".2g"
    is_fraction = name in (TRUNCATED_ANSWERS, TRUNCATED_SAMPLES, TIED_GROUPS) or held_out_name(name).endswith(
        ("Accuracy", "ExactMatch", "Agreement")
    )
    return ".1%" if is_fraction and not is_grader_mean(name) else ".4f"


def is_grader_mean(name: str) -> bool:
    """Returns whether the metric is the mean result of one of several graders."""
    return name.startswith(("evalGrader", "grader")) and name not in _FAILURE_COUNTS
