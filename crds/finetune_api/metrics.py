"""How a named metric is shown, and which metric decides that one step is better than another."""

import re
from collections.abc import Mapping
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
BestMetricField = Annotated[BestMetric, Field(exclude_if=lambda metric: metric == LOWEST_LOSS)]
"""A field for the deciding metric. It is left out of the status and run.json when the metric is the loss."""

GRADER_FAILURES = "evalGraderFailures"
TRUNCATED_ANSWERS = "evalTruncatedAnswers"
ANSWER_PROBLEMS = (GRADER_FAILURES, TRUNCATED_ANSWERS)
"""The metrics that are worth a reader's attention only when they are not 0."""
_MARGINS = {"rewardAccuracy": "rewardMargin", "evalRewardAccuracy": "evalRewardMargin"}
_TIED_MARGIN = 1e-5
"""A mean reward margin below this is rounding."""


def held_out_name(name: str) -> str:
    """Returns the name of a metric on the held-out rows, such as `evalAccuracy` for `accuracy`."""
    return f"eval{name[0].upper()}{name[1:]}"


def metric_label(name: str) -> str:
    """Puts a metric's name in words: `evalTokenAccuracy` is "held-out token accuracy"."""
    return re.sub("^eval ", "held-out ", to_snake(name).replace("_", " "))


def metric_format(name: str) -> str:
    """Returns the format spec for a metric's value. Fractions such as an accuracy are shown as percentages."""
    if name == GRADER_FAILURES:
        return ",.0f"
    is_fraction = name == TRUNCATED_ANSWERS or name.endswith(("Accuracy", "ExactMatch"))
    return ".1%" if is_fraction and not is_grader_mean(name) else ".4f"


def is_grader_mean(name: str) -> bool:
    """Returns whether the metric is the mean result of one of several graders."""
    return name.startswith("evalGrader") and name != GRADER_FAILURES


def without_ties(metrics: Mapping[str, float]) -> dict[str, float]:
    """Leaves out a reward accuracy that was measured while all pairs tied.

    Until its first update, DPO's model equals its reference, so every reward is 0 and no chosen answer has the higher
    one. That is stored as an accuracy of 0, which would read as a model that gets every pair wrong.
    """
    tied = {name for name, margin in _MARGINS.items() if abs(metrics.get(margin, 1)) < _TIED_MARGIN}
    return {name: value for name, value in metrics.items() if name not in tied}


def for_display(metrics: Mapping[str, float]) -> dict[str, float]:
    """Returns the metrics without ties, and with the score first."""
    return dict(sorted(without_ties(metrics).items(), key=lambda metric: metric[0] != HIGHEST_SCORE.name))
