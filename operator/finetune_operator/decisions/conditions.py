"""The parts of the status that follow from the rest: conditions and the columns of kubectl get."""

from datetime import datetime

from finetune_api.plan import Plan
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.status import Condition, FineTuneJobStatus, Phase, Summary
from finetune_api.verdict import short_score
from finetune_operator.decisions.updates import changed
from finetune_operator.inputs.records import JobRecord


def with_conditions(status: FineTuneJobStatus, job: JobRecord, now: datetime) -> FineTuneJobStatus:
    conditions = _conditions(status, job, now)
    return changed(status, observed_generation=job.generation, conditions=conditions, summary=_summary(status))


def hardware(plan: Plan) -> str:
    return "cpu" if plan.vendor == "cpu" else f"{plan.ranks}x{plan.gpu or plan.vendor}"


def _conditions(status: FineTuneJobStatus, job: JobRecord, now: datetime) -> list[Condition]:
    previous = {(old.type, old.status == "True"): old.last_transition_time for old in status.conditions}
    current = str(status.reason or status.phase), status.message

    def condition(kind: str, *, holds: bool, because: tuple[str, str]) -> Condition:
        return Condition(
            type=kind,
            status="True" if holds else "False",
            reason=because[0],
            message=because[1],
            last_transition_time=previous.get((kind, holds), now),
            observed_generation=job.generation,
        )

    conditions = []
    for kind, reached in (("Prepared", status.facts is not None), ("Planned", status.plan is not None)):
        conditions.append(condition(kind, holds=reached, because=(kind, "") if reached else current))
    for phase in (Phase.RUNNING, Phase.SUSPENDED, Phase.SUCCEEDED, Phase.FAILED):
        holds = status.phase == phase
        conditions.append(condition(phase, holds=holds, because=current if holds else (status.phase, "")))
    if isinstance(job.spec, FineTuneJobSpec) and (addresses := job.spec.output.publish):
        if status.phase != Phase.SUCCEEDED:
            conditions.append(condition("Published", holds=False, because=(status.phase, "")))
        elif status.addresses_to_publish(addresses, job.publish_request):
            conditions.append(condition("Published", holds=False, because=(Phase.PUBLISHING, "")))
        elif failed := status.unpublished:
            conditions.append(condition("Published", holds=False, because=(str(failed[0].reason), failed[0].message)))
        else:
            conditions.append(condition("Published", holds=True, because=("Published", "")))
    return conditions


def _summary(status: FineTuneJobStatus) -> Summary:
    gpus = hardware(status.plan) if status.plan and status.phase != Phase.SUSPENDED else None
    if (progress := status.progress) is None:
        return Summary(gpus=gpus)
    seconds_left = progress.seconds_left if status.phase == Phase.RUNNING else None
    return Summary(
        gpus=gpus,
        step=f"{progress.step}/{progress.total_steps}",
        reward=None if progress.reward is None else f"{progress.reward:.4g}",
        loss=None if progress.loss is None else f"{progress.loss:.4g}",
        score=short_score(progress),
        time_left=None if seconds_left is None else _duration(seconds_left),
        tokens_per_second=None if progress.tokens_per_second is None else f"{progress.tokens_per_second:.0f}",
    )


def _duration(seconds: int) -> str:
    minutes = seconds // 60
    hours = minutes // 60
    if hours >= 48:
        return f"{hours // 24}d{hours % 24:02}h"
    if hours:
        return f"{hours}h{minutes % 60:02}m"
    return f"{minutes}m{seconds % 60:02}s" if minutes else f"{seconds}s"
