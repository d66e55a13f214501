"""The next status of a job, and what to create for it. Each call makes at most one transition."""

from pydantic import ValidationError

from finetune_api.progress import StepProgress
from finetune_api.reasons import Reason
from finetune_api.status import Cause, FineTuneJobStatus, Phase
from finetune_operator.decisions.endings import as_exported, as_failed, with_attempt_ended
from finetune_operator.decisions.launch import attempt_order, between_attempts, with_new_attempt
from finetune_operator.decisions.observed import Decision, Observed, after
from finetune_operator.decisions.publishing import publish, publishes_after_success
from finetune_operator.decisions.supervise import supervise
from finetune_operator.decisions.updates import changed
from finetune_operator.decisions.usage import with_gpu_hours


def decide(observed: Observed) -> Decision:
    return with_gpu_hours(observed, _transition(observed))


def _transition(observed: Observed) -> Decision:
    status = _with_reports(observed, observed.job.status)
    if status.phase.final:
        # If an administrator has set the phase, the attempt is still open, and ending it removes its pods.
        status = with_attempt_ended(observed, status, None)
        status = changed(status, completion_time=status.completion_time or observed.now)
        return publish(observed, status) if publishes_after_success(observed) else Decision(status)
    if isinstance(observed.job.spec, ValidationError):
        return Decision(as_failed(observed, status, _invalid(observed.job.spec)))
    if status.phase == Phase.PUBLISHING:
        return publish(observed, status)
    if status.attempt is None:
        status = changed(status, model_cache_uri=observed.spec.model.cache_uri)
    newest = max(observed.children, key=attempt_order, default=None)
    if newest and attempt_order(newest) > attempt_order(status.attempt):
        # The operator stopped after it had created this child and before it wrote the status.
        return Decision(with_new_attempt(status, newest))
    if decision := _after_export(observed, status):
        return decision

    spec = observed.spec
    start = status.start_time or observed.now
    status = changed(status, start_time=start)
    deadline = None
    if spec.active_deadline_seconds and not spec.is_suspended:
        deadline = after(start, spec.active_deadline_seconds)
    if deadline and observed.now >= deadline:
        message = f"Not done after {spec.active_deadline_seconds} s."
        if not spec.training.only_evaluates:
            message += " A new job on this output resumes from its checkpoint."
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
    """Returns the decision for a job whose export a pod has reported, or None if no pod has.

    Only that report means success, because a Job can also complete when its pods are evicted.
    """
    attempt = status.attempt
    if not attempt or not any(pod.outcome and pod.outcome.result == "exported" for pod in observed.pods_of(attempt)):
        return None
    # Rank 0's pod reports the final metrics, which should be in the status by the time that it says Succeeded.
    since = attempt.stopping_since or observed.now
    latest = after(since, observed.settings.timing.settle)
    if observed.now < latest and any(pod.index == 0 for pod in observed.live_pods(attempt)):
        return Decision(changed(status, attempt=changed(attempt, stopping_since=since)), wake_at=[latest])
    return Decision(as_exported(observed, status))


def _with_reports(observed: Observed, status: FineTuneJobStatus) -> FineTuneJobStatus:
    """Copies rank 0's latest report into the status: its outcome if it has ended, or else its last polled progress."""
    attempt = status.attempt
    if attempt is None:
        return status
    first = next((pod for pod in observed.pods_of(attempt) if pod.index == 0), None)
    outcome = first.outcome if first else None
    if outcome and outcome.result == "exported" and status.facts is None:
        status = changed(status, facts=outcome.facts)
    report = outcome.progress if outcome else None
    if report is None and first and first.alive:
        report = observed.latest_report
    if report is None:
        return status
    resumed_from_step = attempt.resumed_from_step
    if first in observed.active_pods(attempt):
        resumed_from_step = report.resumed_from_step or resumed_from_step
    return changed(
        status,
        runtime=report.runtime or status.runtime,
        progress=_with_earlier_warnings(report.progress, status.progress),
        checkpoint=report.checkpoint or status.checkpoint,
        attempt=changed(attempt, resumed_from_step=resumed_from_step),
    )


def _with_earlier_warnings(new: StepProgress | None, old: StepProgress | None) -> StepProgress | None:
    """A run that resumes from before a warning reports none for a while, and would then get its Event again."""
    if not (new and old and old.warnings):
        return new or old
    by_reason = {warning.reason: warning for warning in (*old.warnings, *(new.warnings or ()))}
    return new.model_copy(update={"warnings": list(by_reason.values())})
