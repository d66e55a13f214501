"""Keeps an evaluation's graded answers in the output's .work folder, so that a later attempt need not repeat it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from pydantic import ValidationError
from upath import UPath

from finetune_api.base import ApiModel
from finetune_trainer.base.storage.locations import WORK_FOLDER
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.files import list_names, make_folder, read_if_present


class GradedAnswer(ApiModel):
    text: str
    truncated: bool
    score: float | None
    scores: dict[str, float | None]
    error: str | None


class _File(ApiModel):
    format_version: Literal[1] = 1
    key: str
    answers: list[GradedAnswer]


@dataclass(frozen=True)
class StoredAnswers:
    attempt: OutputAttempt
    key: str
    """A hash of all that the answers depend on besides the step. Those of another run in this output are not read."""

    def read(self, step: int) -> list[GradedAnswer] | None:
        """Returns None if the file is missing or damaged, since the answers can be generated again."""
        try:
            stored = _File.model_validate_json(read_if_present(self._folder / _name(step)) or b"")
        except ValidationError:
            return None
        return stored.answers if stored.key == self.key else None

    def write(self, step: int, answers: list[GradedAnswer]) -> None:
        make_folder(self._folder)
        self.attempt.publish(
            self._folder / _name(step), _File(key=self.key, answers=answers).model_dump_json().encode()
        )

    def keep_only(self, steps: Collection[int]) -> None:
        self.attempt.ensure_current()
        for name in set(list_names(self._folder)) - set(map(_name, steps)):
            (self._folder / name).unlink(missing_ok=True)

    @property
    def _folder(self) -> UPath:
        return self.attempt.output / WORK_FOLDER / "answers"


def _name(step: int) -> str:
    return f"step-{step}.json"
