"""Finds the first real cause among all that an attempt's pods say as they stop."""

import math
from collections.abc import Iterator, Sequence

from finetune_api.reasons import WOULD_REPEAT, Reason
from finetune_api.status import Attempt, Cause
from finetune_operator.decisions.observed import Observed, followed_by
from finetune_operator.inputs.pod_reports import one_line
from finetune_operator.inputs.records import ContainerExit, Notice, PodRecord

DISRUPTIONS = (Reason.NODE_LOST, Reason.DISRUPTED)
# One lost pod makes the others stall, get SIGTERM or lose their peer. These count only when nothing else is known.
_SYMPTOMS = (Reason.STALLED, Reason.INTERRUPTED, Reason.PEER_LOST)
_LOG_TAIL = 500


def is_conclusive(cause: Cause) -> bool:
    """Whether nothing that the other pods may still say would change what happens next."""
    return cause.reason in WOULD_REPEAT or cause.reason in DISRUPTIONS


def _precedence(cause: Cause) -> tuple[int, int, float]:
    when = cause.unix_time or math.inf
    if cause.reason in WOULD_REPEAT:
        return 0, 0, when
    if cause.reason in DISRUPTIONS:
        return 1, DISRUPTIONS.index(cause.reason), when
    if cause.reason in _SYMPTOMS:
        return 3, _SYMPTOMS.index(cause.reason), when
    return 2, 0, when


def diagnose(observed: Observed, attempt: Attempt, expected_pods: int) -> Cause | None:
    """None while all is well. The cause already in the status takes part, as its pod may be gone."""
    pods = observed.pods_of(attempt)
    causes = [attempt.cause, *_of_group(observed, attempt, pods, expected_pods)]
    causes += [_of_pod(observed, pod, pods) for pod in pods]
    return min(filter(None, causes), key=_precedence, default=None)


def _of_group(observed: Observed, attempt: Attempt, pods: Sequence[PodRecord], expected: int) -> Iterator[Cause]:
    child = observed.child_of(attempt)
    if child is None or child.deleting:
        if attempt.stage == "train" or not pods:
            yield Cause(reason=Reason.DISRUPTED, message=f"{attempt.name} was deleted.")
    elif child.suspended and (pods or attempt.running_since):
        yield Cause(reason=Reason.DISRUPTED, message="The queue took the job's quota back.")
    elif len(pods) < expected and (child.finishing or attempt.running_since):
        yield Cause(reason=Reason.INTERRUPTED, message="A pod vanished without a word.")


def _of_pod(observed: Observed, pod: PodRecord, pods: Sequence[PodRecord]) -> Cause | None:
    outcome = pod.outcome
    if outcome and outcome.failure and outcome.failure.reason in WOULD_REPEAT:
        return _reported(pod)
    if pod.alive and observed.is_lost(pod):
        return Cause(reason=Reason.NODE_LOST, message=f"Node {pod.node} stopped answering.", pod=pod.name)
    if pod.disruption:
        return _evicted(pod, pod.disruption)
    if _was_deleted(pod):
        if not _deleted_after_a_failure(pod, pods):
            return Cause(reason=Reason.DISRUPTED, message="The pod was deleted.", pod=pod.name)
        return _reported(pod)  # The Job's own clean-up: only an error that the pod names counts.
    if pod.exit:
        return _exited(pod, pod.exit)
    if pod.ended:
        return Cause(reason=Reason.INTERRUPTED, message="The pod ended before its container ran.", pod=pod.name)
    return None


def _was_deleted(pod: PodRecord) -> bool:
    """Before it ended by itself."""
    if pod.deleted_at and pod.exit and pod.exit.finished_at:
        return pod.deleted_at <= pod.exit.finished_at
    return pod.deleted_at is not None or (pod.gone and pod.exit is None)


def _deleted_after_a_failure(pod: PodRecord, pods: Sequence[PodRecord]) -> bool:
    failures = [other.exit.finished_at for other in pods if other.exit and other.exit.code and not _was_deleted(other)]
    return any(moment and (pod.deleted_at is None or moment < pod.deleted_at) for moment in failures)


def _evicted(pod: PodRecord, notice: Notice) -> Cause:
    message = one_line(f"{notice.reason}: {notice.message}")
    if notice.reason == "Evicted" and "exceed" in notice.message and "low on resource" not in notice.message:
        advice = "Raise the limit on ephemeral-storage, or mount a larger volume at /tmp."
        message = followed_by(message, advice)
        return Cause(reason=Reason.DISK_FULL, message=message, field="spec.pod.resources", pod=pod.name)
    return Cause(reason=Reason.DISRUPTED, message=message, pod=pod.name)


def _reported(pod: PodRecord) -> Cause | None:
    if not (pod.outcome and (failure := pod.outcome.failure)):
        return None
    return Cause(
        reason=failure.reason,
        message=one_line(failure.message),
        field=failure.field and one_line(failure.field),
        rank=failure.rank,
        pod=pod.name,
        unix_time=failure.unix_time,
    )


def _exited(pod: PodRecord, exit: ContainerExit) -> Cause | None:
    when = exit.finished_at.timestamp() if exit.finished_at else None
    if exit.notice.reason == "OOMKilled":
        message, field = "The kernel killed the trainer for lack of host memory.", "spec.pod.resources"
        return Cause(reason=Reason.HOST_OUT_OF_MEMORY, message=message, field=field, pod=pod.name, unix_time=when)
    if reported := _reported(pod):
        return reported
    if exit.outcome and exit.outcome.result == "interrupted":
        return Cause(reason=Reason.INTERRUPTED, message="The trainer was told to stop.", pod=pod.name)
    if exit.notice.reason in ("Unknown", "ContainerStatusUnknown"):
        return Cause(reason=Reason.NODE_LOST, message=f"Node {pod.node} restarted.", pod=pod.name)
    last_words = one_line(exit.notice.message[-_LOG_TAIL:])
    message = f"The container exited with code {exit.code} and no usable report. {last_words}".strip()
    return Cause(reason=Reason.CRASHED, message=message, pod=pod.name, unix_time=when)
