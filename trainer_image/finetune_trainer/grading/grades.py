"""What graders take and what they give."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from finetune_api.base import ApiModel
from finetune_trainer.data.prompt_rows import PromptRow

_LONGEST_METRIC_NAME = 48


@dataclass(frozen=True)
class Completion:
    row: PromptRow
    text: str
    """The decoded answer, without its end token."""
    ids: list[int]
    """The generated tokens, including the end token if the model wrote one."""
    ends_in_reasoning: bool = False
    """Whether the length limit cut the text off before the model's reasoning ended, so that it holds no answer."""


class Grade(ApiModel):
    score: float | None
    """The weighted sum over the graders that applied. It is None if one of them failed, or if none applied."""
    scores: dict[str, float | None]
    """Each grader's own result, by a name that is unique in the job."""
    error: str | None = None
    """Which grader failed on this answer, and why."""


def grader_means(scores: Sequence[dict[str, float | None]]) -> dict[str, float]:
    """Returns each grader's mean as a named metric, unless there is only one grader."""
    names, metrics = list(scores[0]), dict[str, float]()
    for number, name in enumerate(names if len(names) > 1 else (), start=1):
        metric = "grader" + "".join(word[0].upper() + word[1:] for word in re.findall("[A-Za-z0-9]+", name))
        metric = metric[:_LONGEST_METRIC_NAME]
        if values := [value for of_answer in scores if (value := of_answer[name]) is not None]:
            metrics[f"{metric}{number}" if metric in (*metrics, "graderFailures") else metric] = fmean(values)
    return metrics
