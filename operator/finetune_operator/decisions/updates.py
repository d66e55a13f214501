"""Builds changed copies of the status, which is immutable, and the messages that go into it."""

from datetime import datetime
from typing import Any, TypedDict, TypeVar, Unpack, overload

from pydantic import BaseModel

from finetune_api.elastic import ElasticStatus, Resize, Size
from finetune_api.errors import JobError
from finetune_api.facts import Facts
from finetune_api.plan import Plan
from finetune_api.progress import CheckpointReport, RuntimeReport, StepProgress
from finetune_api.publishing import Published
from finetune_api.status import (
    Attempt,
    Cause,
    Condition,
    FineTuneJobStatus,
    GpuUse,
    Phase,
    PublishAttempt,
    StoredReason,
    Summary,
    Unpublished,
)
from finetune_operator.inputs.pod_reports import one_line

AnyAttempt = TypeVar("AnyAttempt", bound=Attempt)


# pydantic's model_copy accepts any name and value. These types let mypy check each call of `changed`.
class StatusChanges(TypedDict, total=False):
    phase: Phase
    reason: StoredReason | None
    message: str
    field: str | None
    conditions: list[Condition]
    observed_generation: int
    submitter: str
    start_time: datetime | None
    completion_time: datetime
    restarts: int
    restarts_forgiven: int
    disruptions: int
    setbacks: int
    leaner_plans: int
    fp16_overflowed: bool
    avoided_nodes: list[str]
    prepare_disk_bytes: int
    model_cache_uri: str | None
    base_claims: list[str]
    gpu_hours: float
    gpu_use: GpuUse | None
    facts: Facts | None
    plan: Plan | None
    elastic: ElasticStatus | None
    attempt: Attempt
    runtime: RuntimeReport | None
    progress: StepProgress | None
    checkpoint: CheckpointReport | None
    failure: Cause
    model_uri: str | None
    published: list[Published] | None
    unpublished: list[Unpublished] | None
    publishing: PublishAttempt
    summary: Summary


class AttemptChanges(TypedDict, total=False):
    resumed_from_step: int | None
    blocked_since: datetime | None
    running_since: datetime | None
    stepping_since: datetime | None
    stopping_since: datetime | None
    cause: Cause | None
    ended_at: datetime
    retry_at: datetime | None


class ElasticChanges(TypedDict, total=False):
    sizes: list[Size]
    listed_in_attempt: int
    reachable_gpus: int
    message: str | None
    room_since: datetime | None
    resize: Resize | None
    resizes: int
    setbacks: int
    lost_steps: bool
    out_of_memory_gpus: int


class CauseChanges(TypedDict, total=False):
    reason: StoredReason
    message: str
    field: str | None


@overload
def changed(model: FineTuneJobStatus, /, **fields: Unpack[StatusChanges]) -> FineTuneJobStatus: ...
@overload
def changed(model: AnyAttempt, /, **fields: Unpack[AttemptChanges]) -> AnyAttempt: ...
@overload
def changed(model: Cause, /, **fields: Unpack[CauseChanges]) -> Cause: ...
@overload
def changed(model: ElasticStatus, /, **fields: Unpack[ElasticChanges]) -> ElasticStatus: ...
@overload
def changed(model: Resize, /, *, hold_until: datetime | None, step: int = 0) -> Resize: ...
def changed(model: BaseModel, /, **fields: Any) -> BaseModel:
    return model.model_copy(update=fields)


def with_phase(status: FineTuneJobStatus, phase: Phase, why: Cause | str) -> FineTuneJobStatus:
    """Returns the status in that phase. A Cause also sets the reason and the field, and a plain message clears them."""
    if isinstance(why, str):
        return changed(status, phase=phase, reason=None, message=why, field=None)
    return changed(status, phase=phase, reason=why.reason, message=one_line(with_origin(why)), field=why.field)


def with_origin(cause: Cause) -> str:
    origin = []
    if cause.rank is not None:
        origin.append(f"rank {cause.rank}")
    if cause.pod is not None:
        origin.append(f"pod {cause.pod}")
    return f"{', '.join(origin)}: {cause.message}" if origin else cause.message


def cause_of(error: JobError) -> Cause:
    return Cause(reason=error.reason, message=error.message, field=error.field)


def followed_by(message: str, sentence: str) -> str:
    """Appends a sentence to a message, which may or may not end in a full stop."""
    if not message.endswith((".", "?", "!")):
        message += "."
    return f"{message} {sentence}"
