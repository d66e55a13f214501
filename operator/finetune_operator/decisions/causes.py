"""Finds the root cause of an attempt's end among everything that its pods report as they stop."""

import math
from collections.abc import Sequence
from datetime import datetime

from finetune_api.reasons import NOT_RETRYABLE, Reason
from finetune_api.status import Attempt, Cause
from finetune_operator.decisions.observed import Observed, after
from finetune_operator.decisions.updates import followed_by
from finetune_operator.inputs.kubelet_messages import FullDisk, full_disk
from finetune_operator.inputs.pod_reports import one_line
from finetune_operator.inputs.records import ContainerExit, Notice, PodRecord

DISRUPTIONS = (Reason.NODE_LOST, Reason.DISRUPTED)
# DiskPressure comes first. The peers of a pod that is evicted for a full disk are deleted too, and their deletion must
# not hide the cause.
_EXTERNAL_CAUSES = (Reason.DISK_PRESSURE, *DISRUPTIONS)
# When one pod is lost, the others stall, get SIGTERM or lose their peer. These count only if nothing else is known.
_SYMPTOMS = (Reason.STALLED, Reason.INTERRUPTED, Reason.PEER_LOST)
# The same plan would fail in the same way again, so these count whatever else happened to the pods.
_DETERMINISTIC = NOT_RETRYABLE | {Reason.GPU_OUT_OF_MEMORY}
_LOG_TAIL_CHARACTERS = 500


def uncertain_until(observed: Observed, attempt: Attempt, cause: Cause) -> datetime | None:
    """Returns how long the pods that still run may yet show a better cause, or None if this one stands."""
    settled_at = after(attempt.stopping_since or observed.now, observed.settings.timing.settle)
    is_open = not is_conclusive(cause) and observed.live_pods(attempt) and observed.now < settled_at
    return settled_at if is_open else None


def is_conclusive(cause: Cause) -> bool:
    """Returns whether this cause decides what happens next, regardless of what the remaining pods report."""
    return cause.reason in _DETERMINISTIC or cause.reason in _EXTERNAL_CAUSES


def diagnose(observed: Observed, attempt: Attempt, expected_pods: int) -> Cause | None:
    """Returns the root cause of the attempt's end, or None while the attempt is healthy.

    A cause that is already in the status counts too, because its pod may be gone.
    """
    pods = observed.active_pods(attempt)
    causes = [attempt.cause, _cause_in_child(observed, attempt, pods, expected_pods)]
    causes += [_cause_in_pod(observed, pod, pods) for pod in pods]
    return min(filter(None, causes), key=_precedence, default=None)


def _precedence(cause: Cause) -> tuple[int, int, float]:
    """Returns a sort key that puts the likeliest root cause first, and among equals the earliest."""
    when = cause.unix_time or math.inf
    if cause.reason in NOT_RETRYABLE:
        return 0, 0, when
    if cause.reason == Reason.GPU_OUT_OF_MEMORY:
        return 0, 1, when
    if cause.reason in _EXTERNAL_CAUSES:
        return 1, _EXTERNAL_CAUSES.index(cause.reason), when
    if cause.reason in _SYMPTOMS:
        return 3, _SYMPTOMS.index(cause.reason), when
    return 2, 0, when


def _cause_in_child(observed: Observed, attempt: Attempt, pods: Sequence[PodRecord], expected: int) -> Cause | None:
    child = observed.child_of(attempt)
    if child is None or child.deleting:
        if attempt.stage != "train" and pods:
            return None  # The child is the pod itself, whose own record says more.
        return Cause(reason=Reason.DISRUPTED, message=f"{attempt.name} was deleted.")
    if child.is_live_in_kueue:
        return None
    if child.suspended and (pods or attempt.running_since):
        return Cause(reason=Reason.DISRUPTED, message=f"{attempt.name} was suspended.")
    if len(pods) < expected and (child.finishing or attempt.running_since):
        return Cause(reason=Reason.INTERRUPTED, message="A pod disappeared before it reported how it ended.")
    return None


def _cause_in_pod(observed: Observed, pod: PodRecord, pods: Sequence[PodRecord]) -> Cause | None:
    reported = _reported_failure(pod)
    if reported and reported.reason in _DETERMINISTIC:
        return reported
    if pod.alive and observed.is_lost(pod):
        return Cause(reason=Reason.NODE_LOST, message=f"Node {pod.node} stopped answering.", pod=pod.name)
    if pod.disruption:
        return _eviction(pod, pod.disruption)
    if _deleted_while_running(pod):
        if _deleted_after_a_failure(pod, pods):
            return reported  # The Job controller deletes the peers of a failed pod, which is no disruption.
        return Cause(reason=Reason.DISRUPTED, message="The pod was deleted.", pod=pod.name)
    if pod.exit:
        return _cause_of_exit(pod, pod.exit)
    if pod.ended:
        return Cause(reason=Reason.INTERRUPTED, message="The pod ended before its container ran.", pod=pod.name)
    return None


def _deleted_while_running(pod: PodRecord) -> bool:
    if pod.deleted_at and pod.exit and pod.exit.finished_at:
        return pod.deleted_at <= pod.exit.finished_at
    return pod.deleted_at is not None or (pod.gone and pod.exit is None)


def _deleted_after_a_failure(pod: PodRecord, pods: Sequence[PodRecord]) -> bool:
    exits = [other.exit for other in pods if other.exit and not _deleted_while_running(other)]
    failure_times = [exit.finished_at for exit in exits if exit.code and exit.finished_at]
    return any(pod.deleted_at is None or failed_at < pod.deleted_at for failed_at in failure_times)


def _eviction(pod: PodRecord, notice: Notice) -> Cause:
    message = one_line(f"{notice.reason}: {notice.message}")
    disk = full_disk(notice)
    if disk == FullDisk.OWN_LIMIT:
        message = followed_by(message, "Raise the limit on ephemeral-storage, or mount a larger volume at /tmp.")
        return Cause(reason=Reason.DISK_FULL, message=message, field="spec.pod.resources", pod=pod.name)
    if disk == FullDisk.NODE:
        remedy = "Request more ephemeral-storage, use nodes with larger disks, or mount a volume at /tmp."
        message = followed_by(message, remedy)
        return Cause(reason=Reason.DISK_PRESSURE, message=message, field="spec.pod.resources", pod=pod.name)
    return Cause(reason=Reason.DISRUPTED, message=message, pod=pod.name)


def _reported_failure(pod: PodRecord) -> Cause | None:
    failure = pod.outcome.failure if pod.outcome else None
    if failure is None:
        return None
    return Cause(
        reason=failure.reason,
        message=failure.message,
        field=failure.field,
        rank=failure.rank,
        pod=pod.name,
        unix_time=failure.unix_time,
        retry_after_seconds=failure.retry_after_seconds,
    )


def _cause_of_exit(pod: PodRecord, exit: ContainerExit) -> Cause:
    when = exit.finished_at.timestamp() if exit.finished_at else None
    if exit.notice.reason == "OOMKilled":
        message, field = "The trainer ran out of host memory and was OOM-killed.", "spec.pod.resources"
        return Cause(reason=Reason.HOST_OUT_OF_MEMORY, message=message, field=field, pod=pod.name, unix_time=when)
    if reported := _reported_failure(pod):
        return reported
    if exit.outcome and exit.outcome.result == "interrupted":
        return Cause(reason=Reason.INTERRUPTED, message="The trainer received SIGTERM.", pod=pod.name)
    if exit.notice.reason in ("Unknown", "ContainerStatusUnknown"):
        return Cause(reason=Reason.NODE_LOST, message=f"Node {pod.node} restarted.", pod=pod.name)
    log_tail = one_line(exit.notice.message[-_LOG_TAIL_CHARACTERS:])
    message = f"The container exited with code {exit.code} and no usable report. {log_tail}".strip()
    return Cause(reason=Reason.CRASHED, message=message, pod=pod.name, unix_time=when)
