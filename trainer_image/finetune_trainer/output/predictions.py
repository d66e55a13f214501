"""predictions.jsonl: one line for each held-out row, with the model's answers before and after training."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field

from finetune_api.base import ApiModel

PREDICTIONS_NAME = "predictions.jsonl"


class Prediction(ApiModel):
    file: str
    line: int
    """The line on which the row starts or, in a file without lines, the row's number."""
    prompt: str | list[dict[str, Any]]
    """The prompt as the graders got it: text for a row of text, and messages for a chat."""
    expected: str | None
    before: str
    """The answer of the model that the run started from."""
    answer: str
    """The answer at the exported step."""
    score: float | None
    """The weighted sum over the graders. It is None if a grader failed on the answer, or if none applied to it."""
    score_before: float | None
    scores: dict[str, float | None]
    """Each grader's own result for `answer`."""
    truncated: bool
    """Whether `answer` reached the length limit before the model ended it."""
    error: str | None = None
    """Why a grader failed on `answer`."""
    error_before: str | None = None


class Choice(ApiModel):
    """The line of a model that generates nothing. It chooses labels, or one answer of a pair."""

    file: str
    line: int
    prompt: str | list[dict[str, Any]]
    expected: str | list[str]
    """A label, a list of them if a row may have several, or `chosen` for a pair."""
    before: str | list[str]
    answer: str | list[str]
    score: float
    """1 if `answer` is exactly `expected`, and otherwise 0."""
    score_before: float
    probability: float | list[float] | None = Field(default=None, exclude_if=lambda value: value is None)
    """The probability of each label in `answer`."""
    rewards: list[float] | None = Field(default=None, exclude_if=lambda value: value is None)
    """The model's scores for a pair's chosen and rejected answer."""

    def as_text(self) -> Prediction:
        texts = {name: getattr(self, name) for name in ("expected", "before", "answer")}
        texts = {name: own if isinstance(own, str) else ", ".join(own) for name, own in texts.items()}
        same = self.model_dump(include={"file", "line", "prompt", "score", "score_before"}, by_alias=False)
        return Prediction(**same, **texts, scores={}, truncated=False)


def predictions_file(predictions: Sequence[Prediction | Choice]) -> bytes:
    return b"".join(prediction.model_dump_json().encode() + b"\n" for prediction in predictions)
