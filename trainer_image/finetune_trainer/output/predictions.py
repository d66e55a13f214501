"""predictions.jsonl: one line for each held-out row, with the model's answers before and after training."""

from collections.abc import Sequence
from typing import Any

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


def predictions_file(predictions: Sequence[Prediction]) -> bytes:
    return b"".join(prediction.model_dump_json().encode() + b"\n" for prediction in predictions)
