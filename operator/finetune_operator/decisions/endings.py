"""What the end of an attempt means for the job: success, failure, or a restart and its price."""

from finetune_api.errors import JobError
from finetune_api.reasons import WOULD_REPEAT, Reason
from finetune_api.status import Attempt, Cause, FineTuneJobStatus, Phase
from finetune_operator.decisions.causes import DISRUPTIONS
from finetune_operator.decisions.observed import Observed, after, changed, followed_by, with_phase
from finetune_operator.decisions.planning import make_plan

NOT_CHARGED = (*DISRUPTIONS, Reason.INTERRUPTED, Reason.RELEASED)
_LONGEST_PAUSE_AFTER_CRASH = 300
_LONGEST_PAUSE_AFTER_DISRUPTION = 40


def with_attempt_ended(observed: Observed, status: FineTuneJobStatus, cause: Cause | None) -> FineTuneJobStatus:
    if status.attempt is None or status.attempt.ended_at:
        return status
    return changed(status, attempt=changed(status.attempt, cause=cause, ended_at=observed.now))


def as_succeeded(observed: Observed, status: FineTuneJobStatus) -> FineTuneJobStatus:
    model = f"{observed.spec.output.uri.rstrip('/')}/model"
    status = changed(with_attempt_ended(observed, status, None), completion_time=observed.now, model_uri=model)
    return with_phase(status, Phase.SUCCEEDED, f"The tuned model is in {model}.")


def as_failed(observed: Observed, status: FineTuneJobStatus, cause: Cause) -> FineTuneJobStatus:
    status = changed(with_attempt_ended(observed, status, cause), completion_time=observed.now, failure=cause)
    return with_phase(status, Phase.FAILED, cause)


def restart_or_fail(observed: Observed, status: FineTuneJobStatus, attempt: Attempt, cause: Cause) -> FineTuneJobStatus:
    memory_limit = observed.spec.pod.resources.limits.get("memory")
    if cause.reason == Reason.HOST_OUT_OF_MEMORY and memory_limit:
        return as_failed(observed, status, _adding(cause, f"Raise its memory limit of {memory_limit}."))
    if cause.reason in WOULD_REPEAT:
        return as_failed(observed, status, cause)
    if cause.reason == Reason.GPU_OUT_OF_MEMORY and attempt.stage == "train":
        return _leaner(observed, status, cause)
    saved = status.checkpoint is not None and status.checkpoint.step > attempt.checkpoint_step
    status = changed(status, setbacks=0 if saved else status.setbacks + 1)
    backoff = observed.settings.timing.backoff
    if cause.reason in NOT_CHARGED:
        pause = min(_doubled(backoff, status.setbacks - 2), _LONGEST_PAUSE_AFTER_DISRUPTION) * (status.setbacks > 1)
        jitter = 3 * backoff * observed.jitter(attempt) * (cause.reason == Reason.RELEASED)
        return _restarting(observed, changed(status, disruptions=status.disruptions + 1), cause, pause + jitter)
    if status.restarts >= (allowed := observed.spec.max_restarts):
        return as_failed(observed, status, _adding(cause, f"No restart is left: spec.maxRestarts is {allowed}."))
    pause = min(_doubled(backoff, status.restarts), _LONGEST_PAUSE_AFTER_CRASH)
    return _restarting(observed, changed(status, restarts=status.restarts + 1, failure=cause), cause, pause)


def _doubled(seconds: int, times: int) -> int:
    return seconds << min(max(times, 0), 16)


def _adding(cause: Cause, sentence: str) -> Cause:
    return changed(cause, message=followed_by(cause.message, sentence))


def _leaner(observed: Observed, status: FineTuneJobStatus, cause: Cause) -> FineTuneJobStatus:
    retry = changed(status, leaner_plans=status.leaner_plans + 1, failure=cause)
    try:
        make_plan(observed, retry)
    except JobError as error:
        hopeless = _adding(cause, f"No leaner plan is left: {error.message}")
        return as_failed(observed, status, changed(hopeless, field=cause.field or error.field))
    return _restarting(observed, retry, _adding(cause, "The next attempt gets a leaner plan."), 0)


def _restarting(observed: Observed, status: FineTuneJobStatus, cause: Cause, pause: float) -> FineTuneJobStatus:
    status = with_attempt_ended(observed, status, cause)
    assert status.attempt
    status = changed(status, attempt=changed(status.attempt, retry_at=after(observed.now, pause)))
    return with_phase(status, Phase.RESTARTING, cause)
