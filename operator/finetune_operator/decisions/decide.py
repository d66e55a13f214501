"""The next status of a job, and what to create for it. Each call makes at most one transition."""

from pydantic import ValidationError

from finetune_api.reasons import Reason
from finetune_api.status import Cause, FineTuneJobStatus
from finetune_operator.decisions.endings import as_failed, as_succeeded
from finetune_operator.decisions.launch import between_attempts, order, with_new_attempt
from finetune_operator.decisions.observed import Decision, Observed, after
from finetune_operator.decisions.supervise import supervise
from finetune_operator.decisions.updates import changed


def decide(observed: Observed) -> Decision:
    status = _with_reports(observed, observed.job.status)
    if status.phase.final:
        return Decision(status)
    if isinstance(observed.job.spec, ValidationError):
        return Decision(as_failed(observed, status, _invalid(observed.job.spec)))
    newest = max(observed.children, key=order, default=None)
    if newest and order(newest) > order(status.attempt):  # It was created, but the status was not written.
        return Decision(with_new_attempt(status, newest))
    if decision := _after_export(observed, status):
        return decision

    spec, start = observed.spec, status.start_time or observed.now
    status = changed(status, start_time=start)
    deadline = after(start, spec.active_deadline_seconds) if spec.active_deadline_seconds and not spec.suspend else None
    if deadline and observed.now >= deadline:
        message = (
            f"Not done after {spec.active_deadline_seconds} s. A new job on this output resumes from its checkpoint."
        )
        late = Cause(reason=Reason.DEADLINE_EXCEEDED, message=message, field="spec.activeDeadlineSeconds")
        return Decision(as_failed(observed, status, late))
    if status.attempt and status.attempt.ended_at is None:
        decision = supervise(observed, status, status.attempt)
    else:
        decision = between_attempts(observed, status)
    return Decision(decision.status, decision.create, [*decision.wake_at, deadline])


def _invalid(error: ValidationError) -> Cause:
    first = error.errors()[0]
    field = ".".join(map(str, ("spec", *first["loc"])))
    return Cause(reason=Reason.INVALID_SPEC, message=first["msg"].removeprefix("Value error, "), field=field)


def _after_export(observed: Observed, status: FineTuneJobStatus) -> Decision | None:
    """Only an outcome that says so is success. Pods that were all evicted can still make a complete Job."""
    attempt = status.attempt
    if not attempt or not any(pod.outcome and pod.outcome.result == "exported" for pod in observed.pods_of(attempt)):
        return None
    # The first pod brings the final figures, which whoever waits for Succeeded expects to find.
    since = attempt.stopping_since or observed.now
    latest = after(since, observed.settings.timing.settle)
    if observed.now < latest and any(pod.index == 0 for pod in observed.still_working(attempt)):
        return Decision(changed(status, attempt=changed(attempt, stopping_since=since)), wake_at=[latest])
    return Decision(as_succeeded(observed, status))


def _with_reports(observed: Observed, status: FineTuneJobStatus) -> FineTuneJobStatus:
    """Copies rank 0's latest word into the status: its outcome if it has ended, else its answer to the last poll."""
    if status.attempt is None:
        return status
    first = next((pod for pod in observed.pods_of(status.attempt) if pod.index == 0), None)
    outcome = first.outcome if first else None
    if outcome and outcome.result == "exported" and status.facts is None:
        status = changed(status, facts=outcome.facts)
    report = (outcome and outcome.progress) or (observed.progress if first and first.alive else None)
    if report is None or status.attempt is None:
        return status
    return changed(
        status,
        runtime=report.runtime or status.runtime,
        progress=report.progress or status.progress,
        checkpoint=report.checkpoint or status.checkpoint,
        attempt=changed(status.attempt, resumed_from_step=report.resumed_from_step or status.attempt.resumed_from_step),
    )
