"""What graders take and what they give."""

from dataclasses import dataclass

from finetune_api.base import ApiModel
from finetune_trainer.data.held_out_rows import HeldOutRow


@dataclass(frozen=True)
class Completion:
    row: HeldOutRow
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
