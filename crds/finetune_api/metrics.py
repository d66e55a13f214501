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
BestMetricField = Annotated[BestMetric, Field(exclude_if=lambda metric: metric == LOWEST_LOSS)]
"""A field for the deciding metric. It is left out of the status and run.json when the metric is the loss."""


def held_out_name(name: str) -> str:
    """Returns the name of a metric on the held-out rows, such as `evalAccuracy` for `accuracy`."""
    return f"eval{name[0].upper()}{name[1:]}"


def metric_label(name: str) -> str:
    """Puts a metric's name in words: `evalTokenAccuracy` is "held-out token accuracy"."""
    return re.sub("^eval ", "held-out ", to_snake(name).replace("_", " "))


def metric_format(name: str) -> str:
    """Returns the format spec for a metric's value. Accuracy and exact match are shown as percentages."""
    return ".1%" if name.endswith(("Accuracy", "ExactMatch")) else ".4f"
