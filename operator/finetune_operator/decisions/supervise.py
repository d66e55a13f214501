"""Follows an attempt from its creation until the cause of its end is known."""

from finetune_api.named_models import other_models
from finetune_api.reasons import NOT_RETRYABLE, Reason
from finetune_api.status import Attempt, Cause, FineTuneJobStatus, Phase
from finetune_operator.decisions.causes import diagnose, uncertain_until
from finetune_operator.decisions.endings import as_failed, restart_or_fail, with_attempt_ended
from finetune_operator.decisions.holding import withdraw, withdraw_at
from finetune_operator.decisions.launch import PREPARING, STARTING
from finetune_operator.decisions.observed import Decision, Observed, after
from finetune_operator.decisions.obstacles import CONTAINER_START_FAILURES, find_obstacle, late_pods, release_or_wait
from finetune_operator.decisions.resize import resize
from finetune_operator.decisions.updates import changed, with_phase

# A pod is often unschedulable for a moment, while a new claim binds or a finished pod leaves its node.
_USUAL_SCHEDULING_SECONDS = 5
_CLOCK_SKEW_SECONDS = 5
_MAX_BASE_CLAIMS = 8
_SUSPENDING = Cause(reason=Reason.SUSPENDED, message="Stopping the pods, which save a checkpoint first.")
_SUSPENDING_EVALUATION = Cause(reason=Reason.SUSPENDED, message="Stopping the pods. The evaluation will start over.")


def expected_pods(status: FineTuneJobStatus) -> int:
    return status.plan.nodes if status.plan else 1


def supervise(observed: Observed, status: FineTuneJobStatus, attempt: Attempt) -> Decision:
    pods = observed.pods_of(attempt)
    outcome = pods[0].outcome if attempt.stage == "prepare" and pods else None
    if outcome and outcome.result == "prepared" and outcome.facts:
        status = with_attempt_ended(observed, status, None)
        # Writing this status enqueues the job again, and `between_attempts` then plans the training.
        return Decision(changed(status, facts=outcome.facts, setbacks=0))
    if outcome and outcome.failure and (size := outcome.failure.disk_bytes) and _may_get_disk(observed, status, size):
        status = with_attempt_ended(observed, status, None)
        return Decision(changed(status, prepare_disk_bytes=size))
    if outcome and outcome.failure and outcome.failure.claim and len(status.base_claims or ()) < _MAX_BASE_CLAIMS:
        status = with_attempt_ended(observed, status, None)
        return Decision(changed(status, base_claims=[*(status.base_claims or ()), outcome.failure.claim]))
    if _was_evicted_by_queue(observed, attempt):
        attempt = changed(
            attempt, running_since=None, stepping_since=None, stopping_since=None, cause=None, resumed_from_step=None
        )
        status = changed(status, attempt=attempt, disruptions=status.disruptions + 1)
    cause = diagnose(observed, attempt, expected_pods(status))
    if observed.spec.is_suspended and not (cause and cause.reason in NOT_RETRYABLE):
        suspending = _SUSPENDING_EVALUATION if observed.spec.training.only_evaluates else _SUSPENDING
        status = with_attempt_ended(observed, status, suspending)
        return Decision(with_phase(status, status.phase, suspending))
    if observed.spec.stop and not cause and _lacks_stop_annotation(observed, attempt):
        cause = Cause(reason=Reason.INTERRUPTED, message="The pods predate spec.stop, so they are replaced.")
        return Decision(restart_or_fail(observed, status, attempt, cause))
    sized = resize(observed, status, attempt, cause)
    status = sized.status
    if status.attempt and status.attempt.ended_at:
        return sized
    if cause:
        decision = _stopping(observed, status, attempt, cause)
    elif attempt.running_since or sum(pod.running for pod in observed.active_pods(attempt)) >= expected_pods(status):
        decision = Decision(_running(observed, status, attempt))
    else:
        decision = withdraw(observed, status, attempt) or _starting(observed, status, attempt)
    moments = [*decision.wake_at, *sized.wake_at, withdraw_at(observed, status, attempt)]
    return Decision(decision.status, wake_at=[*moments, *map(observed.lost_at, pods)])


def _lacks_stop_annotation(observed: Observed, attempt: Attempt) -> bool:
    """Returns whether a pod that has run through an upgrade lacks the annotation which tells it to stop."""
    return attempt.stage == "train" and any(pod.stop_annotation is None for pod in observed.active_pods(attempt))


def _may_get_disk(observed: Observed, status: FineTuneJobStatus, size: int) -> bool:
    """Each model is staged by itself, so only a second and larger model is a reason to ask again."""
    granted = status.prepare_disk_bytes
    return granted is None or (size > granted and bool(other_models(observed.spec)))


def _was_evicted_by_queue(observed: Observed, attempt: Attempt) -> bool:
    """Returns whether Kueue has suspended the attempt's Job after its pods ran.

    The attempt then continues with the same Job. If the operator was down meanwhile, Kueue may have resumed the Job
    already, which shows in its later start time.
    """
    child = observed.child_of(attempt)
    since = attempt.running_since or attempt.stopping_since
    if child is None or since is None or not child.is_live_in_kueue:
        return False
    return child.suspended or (child.started_at is not None and child.started_at > after(since, _CLOCK_SKEW_SECONDS))


def _stopping(observed: Observed, status: FineTuneJobStatus, attempt: Attempt, cause: Cause) -> Decision:
    """Decides what to do once a pod has stopped.

    The first pod to exit has often only lost a peer, so this waits for the other pods and the node controller.
    """
    if settled_at := uncertain_until(observed, attempt, cause):
        since = attempt.stopping_since or observed.now
        status = changed(status, attempt=changed(attempt, cause=cause, stopping_since=since))
        status = with_phase(status, status.phase, "A pod has stopped. Waiting for the others.")
        return Decision(status, wake_at=[settled_at])
    if cause.reason == Reason.PEER_LOST and attempt.running_since is None:
        cause = changed(cause, reason=Reason.RELEASED)  # The peer never started, which is no fault of the job's.
    return Decision(restart_or_fail(observed, status, attempt, cause))


def _running(observed: Observed, status: FineTuneJobStatus, attempt: Attempt) -> FineTuneJobStatus:
    attempt = changed(attempt, running_since=attempt.running_since or observed.now, blocked_since=None)
    status = changed(status, attempt=attempt)
    if attempt.stage == "prepare":
        return with_phase(status, Phase.PREPARING, PREPARING)
    if observed.spec.training.only_evaluates:
        return with_phase(status, Phase.RUNNING, "Loading and evaluating the model.")
    if observed.spec.stop:
        return with_phase(status, Phase.RUNNING, "Ending at the current step, to export it.")
    # status.progress may be left from an earlier attempt, so only a poll shows that this one has taken a step.
    report = observed.latest_report
    if report and report.progress and (scoring := report.progress.scoring):
        return with_phase(status, Phase.RUNNING, f"Scoring {scoring.description}: {scoring.percent}%.")
    if report and report.progress:
        attempt = changed(attempt, stepping_since=attempt.stepping_since or observed.now)
    message = "Training." if attempt.stepping_since else "Loading and checking the model."
    if attempt.stepping_since and status.elastic and status.elastic.message:
        message += f" {status.elastic.message}"
    return with_phase(changed(status, attempt=attempt), Phase.RUNNING, message)


def _starting(observed: Observed, status: FineTuneJobStatus, attempt: Attempt) -> Decision:
    phase, waiting = (Phase.PREPARING, PREPARING) if attempt.stage == "prepare" else (Phase.QUEUED, STARTING)
    obstacle = find_obstacle(observed, attempt, expected_pods(status))
    report_at = after(attempt.created_at, _USUAL_SCHEDULING_SECONDS)
    if obstacle is None or (obstacle.reason == Reason.UNSCHEDULABLE and observed.now < report_at):
        status = changed(status, attempt=changed(attempt, blocked_since=None))
        state = late_pods(observed.active_pods(attempt)) or waiting
        return Decision(with_phase(status, phase, state), wake_at=[report_at] if obstacle else [])
    since = observed.now
    if attempt.blocked_since and obstacle.reason == status.reason:
        since = attempt.blocked_since
    attempt = changed(attempt, blocked_since=since)
    status = with_phase(changed(status, attempt=attempt), phase, obstacle)
    if obstacle.reason in CONTAINER_START_FAILURES:
        give_up_at = after(since, observed.settings.timing.container_start)
        if observed.now >= give_up_at and obstacle.reason == Reason.DEVICE_NOT_PREPARED:
            return Decision(restart_or_fail(observed, status, attempt, obstacle))
        if observed.now >= give_up_at:
            return Decision(as_failed(observed, status, obstacle))
        return Decision(status, wake_at=[give_up_at])
    return release_or_wait(observed, status, attempt)
