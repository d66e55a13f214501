"""What the end of an attempt means for the job: success, failure, or a restart after some backoff."""

from finetune_api.errors import JobError
from finetune_api.reasons import NOT_RETRYABLE, Reason
from finetune_api.status import Attempt, Cause, FineTuneJobStatus, Phase
from finetune_api.verdict import ending_summary, is_worse, verdict
from finetune_operator.decisions.causes import DISRUPTIONS
from finetune_operator.decisions.observed import Observed, after
from finetune_operator.decisions.planning import can_avoid_nodes, make_plan
from finetune_operator.decisions.precision import FP32_DOES_NOT_FIT, should_retry_in_fp32
from finetune_operator.decisions.updates import changed, followed_by, with_phase
from finetune_operator.placement.no_plan import NodesUnavailable

UNCOUNTED_RESTARTS = (*DISRUPTIONS, Reason.INTERRUPTED, Reason.RELEASED)
"""The causes whose restarts do not count against spec.maxRestarts."""
_MAX_BACKOFF_AFTER_CRASH = 300
_MAX_BACKOFF_AFTER_DISRUPTION = 40
_NODE_FAULTS = (Reason.GPU_NOT_FOUND, Reason.DEVICE_NOT_PREPARED)
_MAX_FAULTY_NODES = 2
"""The most nodes to avoid. If GPUs fail on more, the cluster's set-up is at fault and not a node."""
_REPAIR_SECONDS = 600
_MAX_RATE_LIMIT_SECONDS = 3600
_STABLE_SECONDS = 3600
_START_AGAIN = "Then use `kubectl finetune submit --replace`, or delete the job and apply it again."
"""The advice for a failed job, which does not start again when it is edited."""


def with_attempt_ended(observed: Observed, status: FineTuneJobStatus, cause: Cause | None) -> FineTuneJobStatus:
    if status.attempt is None or status.attempt.ended_at:
        return status
    return changed(status, attempt=changed(status.attempt, cause=cause, ended_at=observed.now))


def as_exported(observed: Observed, status: FineTuneJobStatus) -> FineTuneJobStatus:
    spec = observed.spec
    model = None if spec.training.only_evaluates else f"{spec.output.uri.rstrip('/')}/model"
    status = changed(with_attempt_ended(observed, status, None), model_uri=model)
    if spec.output.publish:
        return with_phase(status, Phase.PUBLISHING, "Publishing the tuned model.")
    return as_succeeded(observed, status)


def as_succeeded(observed: Observed, status: FineTuneJobStatus, publishing: Cause | str = "") -> FineTuneJobStatus:
    """`publishing` says how far publishing has got, or why it has failed."""
    status = changed(status, completion_time=status.completion_time or observed.now)
    output, model, progress = observed.spec.output.uri.rstrip("/"), status.model_uri, status.progress
    has_predictions = (status.facts and status.facts.data.graded_rows) or (progress and progress.score)
    sentences = [
        # A failure comes first, because a long message is cut at its end.
        publishing.message if isinstance(publishing, Cause) else None,
        verdict(progress, status.facts) if progress else None,
        ending_summary(progress) if progress else None,
        f"The tuned model is in {model}." if model else f"The report is in {output}/report.html.",
        f"The answers are in {output}/predictions.jsonl." if has_predictions else None,
        status.runtime.serving_note if status.runtime and model else None,
        publishing if isinstance(publishing, str) else None,
    ]
    message = " ".join(filter(None, sentences))
    if progress and is_worse(progress):
        return with_phase(status, Phase.SUCCEEDED, Cause(reason=Reason.WORSE_THAN_BASE, message=message))
    if isinstance(publishing, Cause):
        return with_phase(status, Phase.SUCCEEDED, changed(publishing, message=message))
    return with_phase(status, Phase.SUCCEEDED, message)


def as_failed(observed: Observed, status: FineTuneJobStatus, cause: Cause) -> FineTuneJobStatus:
    status = with_attempt_ended(observed, status, cause)
    status = changed(status, completion_time=observed.now, failure=cause)
    return with_phase(status, Phase.FAILED, _with_sentence(cause, _START_AGAIN) if cause.field else cause)


def restart_or_fail(observed: Observed, status: FineTuneJobStatus, attempt: Attempt, cause: Cause) -> FineTuneJobStatus:
    memory_limit = observed.spec.pod.resources.limits.get("memory")
    if cause.reason == Reason.HOST_OUT_OF_MEMORY and memory_limit:
        return as_failed(observed, status, _with_sentence(cause, f"Raise its memory limit of {memory_limit}."))
    if should_retry_in_fp32(observed.spec, status.plan, cause):
        return _retry_in_fp32(observed, status, cause)
    if cause.reason in NOT_RETRYABLE and cause.reason not in _NODE_FAULTS:
        return as_failed(observed, status, cause)
    if cause.reason == Reason.GPU_OUT_OF_MEMORY and attempt.stage == "train":
        return _retry_with_less_memory(observed, status, cause)
    status = _with_setbacks_updated(observed, status, attempt)
    if cause.retry_after_seconds is None and cause.reason not in (*UNCOUNTED_RESTARTS, *_NODE_FAULTS):
        return _restart_after_crash(observed, status, cause)
    if status.setbacks >= observed.settings.max_setbacks:
        sentence = f"{status.setbacks} attempts in a row have ended without a new checkpoint (chart value maxSetbacks)."
        return as_failed(observed, status, _with_sentence(cause, sentence))
    if cause.reason in _NODE_FAULTS:
        return _retry_on_other_nodes(observed, status, attempt, cause)
    status = changed(status, disruptions=status.disruptions + 1)
    if cause.retry_after_seconds is not None:
        delay = min(cause.retry_after_seconds, _MAX_RATE_LIMIT_SECONDS)
        return as_restarting(observed, changed(status, failure=cause), cause, delay)
    return _restart_after_disruption(observed, status, attempt, cause)


def _with_setbacks_updated(observed: Observed, status: FineTuneJobStatus, attempt: Attempt) -> FineTuneJobStatus:
    return after_new_checkpoint(observed, status, attempt) or changed(status, setbacks=status.setbacks + 1)


def after_new_checkpoint(observed: Observed, status: FineTuneJobStatus, attempt: Attempt) -> FineTuneJobStatus | None:
    """Clears the setbacks, and after a long attempt the restarts too. Returns None if the attempt has saved nothing."""
    if status.checkpoint is None or status.checkpoint.step <= attempt.checkpoint_step:
        return None
    was_stable = attempt.running_since is not None and observed.now >= after(attempt.running_since, _STABLE_SECONDS)
    return changed(status, setbacks=0, restarts_forgiven=status.restarts if was_stable else status.restarts_forgiven)


def _retry_on_other_nodes(
    observed: Observed, status: FineTuneJobStatus, attempt: Attempt, cause: Cause
) -> FineTuneJobStatus:
    node = next((pod.node for pod in observed.pods_of(attempt) if pod.name == cause.pod), None)
    avoided = sorted({*(status.avoided_nodes or ()), *filter(None, [node])})
    if len(avoided) > _MAX_FAULTY_NODES:
        return as_failed(observed, status, _with_sentence(cause, f"The GPUs have failed on {', '.join(avoided)}."))
    retry = changed(status, avoided_nodes=avoided, disruptions=status.disruptions + 1, failure=cause)
    if node and can_avoid_nodes(observed, retry):
        return as_restarting(observed, retry, _with_sentence(cause, f"The next attempt avoids {node}."), delay=0)
    sentence = f"The job needs {node}, and tries again in {_REPAIR_SECONDS // 60} minutes."
    return as_restarting(observed, retry, _with_sentence(cause, sentence), _REPAIR_SECONDS)


def _restart_after_disruption(
    observed: Observed, status: FineTuneJobStatus, attempt: Attempt, cause: Cause
) -> FineTuneJobStatus:
    backoff = observed.settings.timing.backoff
    delay = 0.0
    if status.setbacks > 1:
        delay = min(_exponential_backoff(backoff, status.setbacks - 2), _MAX_BACKOFF_AFTER_DISRUPTION)
    if cause.reason == Reason.RELEASED:
        # Two jobs that each held half of a pool must not come back at the same moment.
        delay += 3 * backoff * observed.jitter(attempt)
    return as_restarting(observed, status, cause, delay)


def _restart_after_crash(observed: Observed, status: FineTuneJobStatus, cause: Cause) -> FineTuneJobStatus:
    allowed = observed.spec.max_restarts
    counted = status.restarts - status.restarts_forgiven
    if counted >= allowed:
        return as_failed(observed, status, _with_sentence(cause, f"No restart is left: spec.maxRestarts is {allowed}."))
    delay = min(_exponential_backoff(observed.settings.timing.backoff, counted), _MAX_BACKOFF_AFTER_CRASH)
    return as_restarting(observed, changed(status, restarts=status.restarts + 1, failure=cause), cause, delay)


def _retry_with_less_memory(observed: Observed, status: FineTuneJobStatus, cause: Cause) -> FineTuneJobStatus:
    retry = changed(status, leaner_plans=status.leaner_plans + 1, failure=cause)
    if error := _why_retry_cannot_fit(observed, status, retry):
        final = _with_sentence(cause, f"The job cannot be planned again: {error.message}")
        return as_failed(observed, status, changed(final, field=cause.field or error.field))
    return as_restarting(
        observed, retry, _with_sentence(cause, "The next attempt gets a plan that needs less memory."), delay=0
    )


def _retry_in_fp32(observed: Observed, status: FineTuneJobStatus, cause: Cause) -> FineTuneJobStatus:
    retry = changed(status, fp16_overflowed=True, failure=cause)
    if _why_retry_cannot_fit(observed, status, retry):
        return as_failed(observed, retry, _with_sentence(cause, FP32_DOES_NOT_FIT))
    return as_restarting(observed, retry, _with_sentence(cause, "The next attempt is planned in fp32."), delay=0)


def _why_retry_cannot_fit(observed: Observed, status: FineTuneJobStatus, retry: FineTuneJobStatus) -> JobError | None:
    """Returns the error that rules out the retry, or None.

    Nodes that are only cordoned or down do not rule it out, because the retry waits for them. If even the plan that
    just ran has no nodes now, its nodes have been removed, and the retry waits for new ones.
    """
    error = _planning_error(observed, retry)
    if error is None or isinstance(error, NodesUnavailable) or _planning_error(observed, status):
        return None
    return error


def _planning_error(observed: Observed, status: FineTuneJobStatus) -> JobError | None:
    try:
        make_plan(observed, status)
    except JobError as error:
        return error
    return None


def as_restarting(observed: Observed, status: FineTuneJobStatus, cause: Cause, delay: float) -> FineTuneJobStatus:
    status = with_attempt_ended(observed, status, cause)
    assert status.attempt
    status = changed(status, attempt=changed(status.attempt, retry_at=after(observed.now, delay)))
    return with_phase(status, Phase.RESTARTING, cause)


def _exponential_backoff(seconds: int, times: int) -> int:
    return seconds << min(times, 16)


def _with_sentence(cause: Cause, sentence: str) -> Cause:
    return changed(cause, message=followed_by(cause.message, sentence))
