"""How a pod ended, as written to its termination message."""

import math
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import Field, model_validator

from finetune_api.base import ApiModel
from finetune_api.errors import HoldsAnotherRun, JobError
from finetune_api.facts import Facts
from finetune_api.metrics import is_grader_mean
from finetune_api.progress import Progress, StepProgress
from finetune_api.publishing import Published
from finetune_api.reasons import Reason
from finetune_api.uris import OBJECT_NAME

MAX_OUTCOME_BYTES = 3000
"""The size limit of an outcome. The kubelet keeps only the last 4,096 bytes of a termination message."""


class Failure(ApiModel):
    reason: Reason
    message: str
    field: str | None = None
    rank: int | None = None
    unix_time: float | None = None
    """Orders the failures of several pods, so that the root cause is reported."""
    disk_bytes: int | None = None
    """The disk that the prepare pod needs, if it stopped because it had requested less."""
    claim: str | None = Field(default=None, pattern=f"^{OBJECT_NAME}$")
    """The claim that the prepare pod needs, if it stopped because that was not mounted."""
    retry_after_seconds: int | None = Field(default=None, ge=0)
    """How long to wait before the next attempt, if a rate limit ended this one."""
    holds_another_run: bool | None = None
    """True if the error was a `HoldsAnotherRun`."""

    @model_validator(mode="before")
    @classmethod
    def _accept_unknown_reason(cls, fields: Any) -> Any:
        """Turns an unknown reason into Crashed, and keeps its message.

        A pod that keeps running through an upgrade or a rollback may report a reason that this version lacks.
        """
        reason = fields.get("reason") if isinstance(fields, dict) else None
        if isinstance(reason, str) and reason not in list(Reason):
            return fields | {"reason": Reason.CRASHED, "message": f"{reason}: {fields.get('message', '')}"}
        return fields

    def to_error(self) -> JobError:
        where = "" if self.rank is None else f"rank {self.rank}: "
        kind = HoldsAnotherRun if self.holds_another_run else JobError
        return kind(self.reason, where + self.message, self.field)


class Outcome(ApiModel):
    """`exported` is the only sign of success: it says that the export is committed."""

    result: Literal["prepared", "exported", "published", "interrupted", "failed"]
    facts: Facts | None = None
    progress: Progress | None = None
    failure: Failure | None = None
    published: Published | None = None

    def to_message(self) -> bytes:
        """Returns JSON that fits a termination message.

        If needed, it drops the means of single graders, then notes, warnings and the facts of a finished run's teacher,
        and then cuts the failure's message.
        """
        outcome = self
        while True:
            message = outcome.model_dump_json(exclude_none=True).encode()
            if len(message) <= MAX_OUTCOME_BYTES:
                return message
            outcome = outcome._shortened()

    def _shortened(self) -> "Outcome":
        progress, failure = self.progress, self.failure
        if progress and progress.progress and (steps := _without_a_grader_mean(progress.progress)):
            return self.model_copy(update={"progress": progress.model_copy(update={"progress": steps})})
        if progress and progress.runtime and progress.runtime.notes:
            runtime = progress.runtime.model_copy(update={"notes": progress.runtime.notes[:-1]})
            return self.model_copy(update={"progress": progress.model_copy(update={"runtime": runtime})})
        if self.facts and self.facts.data.warnings:
            data = self.facts.data.model_copy(update={"warnings": self.facts.data.warnings[:-1]})
            return self.model_copy(update={"facts": self.facts.model_copy(update={"data": data})})
        if self.facts and self.facts.teacher and self.result == "exported":  # Nothing is planned from these any more.
            return self.model_copy(update={"facts": self.facts.model_copy(update={"teacher": None})})
        if failure and len(failure.message) > 100:
            message = failure.message[: len(failure.message) * 3 // 4] + "..."
            return self.model_copy(update={"failure": failure.model_copy(update={"message": message})})
        if failure:
            failure = Failure(reason=failure.reason, message=failure.message)
        return Outcome(result=self.result, failure=failure)


def _without_a_grader_mean(progress: StepProgress) -> StepProgress | None:
    """Drops the last grader's mean, which the output has too. Returns None if none is left."""
    for field in ("eval_metrics_before", "eval_metrics", "metrics"):
        metrics = getattr(progress, field) or {}
        if last := next(filter(is_grader_mean, reversed(metrics)), None):
            return progress.model_copy(update={field: {name: v for name, v in metrics.items() if name != last}})
    return None


def first_cause(failures: Iterable[Failure]) -> Failure | None:
    """Returns the earliest failure that is not merely the loss of a peer, or else the earliest of all."""
    return min(
        failures,
        key=lambda failure: (failure.reason == Reason.PEER_LOST, failure.unix_time or math.inf),
        default=None,
    )
