"""Decides what to delete. It uses only the stored status, so a pod's report is always saved before the pod goes."""

from dataclasses import dataclass, field
from datetime import datetime

from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.status import Attempt, Phase
from finetune_operator.decisions.observed import Observed, after
from finetune_operator.inputs.records import Child, PodRecord

SHORT_GRACE_SECONDS = 15
_WIND_DOWN_SECONDS = 60


@dataclass
class Cleanup:
    children: list[Child] = field(default_factory=list)
    pods_to_kill_early: list[PodRecord] = field(default_factory=list)
    """Pods whose grace period is cut short."""
    job_expired: bool = False
    wake_at: list[datetime] = field(default_factory=list)


def plan_cleanup(observed: Observed) -> Cleanup:
    status, spec = observed.job.status, observed.job.spec
    cleanup = Cleanup()
    if status.completion_time and isinstance(spec, FineTuneJobSpec) and spec.ttl_seconds_after_finished is not None:
        expiry = after(status.completion_time, spec.ttl_seconds_after_finished)
        is_needed = observed.has_dependents or observed.job.addresses_to_publish
        cleanup.job_expired = observed.now >= expiry and not is_needed
        cleanup.wake_at.append(expiry)
    attempt = status.attempt
    if attempt is None:
        return cleanup
    cleanup.children = [
        child for child in observed.children if child.stage == attempt.stage and child.number < attempt.number
    ]
    if attempt.ended_at:
        wound_down_at = after(attempt.ended_at, _WIND_DOWN_SECONDS)
        cleanup.wake_at.append(wound_down_at)
        cleanup.pods_to_kill_early = _unable_to_save(observed, attempt)
        child = observed.child_of(attempt)
        if child and not _kept_for_logs(observed, attempt, child, wound_down_at):
            cleanup.children.append(child)
    cleanup.children += _spent_publish_pods(observed)
    cleanup.children = [child for child in cleanup.children if not child.deleting]
    return cleanup


def _spent_publish_pods(observed: Observed) -> list[Child]:
    """Returns the publish pods whose attempts are over, except the ended ones whose logs explain a failure."""
    status = observed.job.status
    if (latest := status.publishing) is None:
        return []
    failed = {entry.pod for entry in status.unpublished or ()}
    kept = {pod.uid for pod in observed.pods if pod.ended and (pod.name in failed or pod.uid == latest.uid)}
    last_over = latest.number if latest.ended_at or status.phase == Phase.FAILED else latest.number - 1
    return [c for c in observed.children if c.stage == "publish" and c.number <= last_over and c.uid not in kept]


def _kept_for_logs(observed: Observed, attempt: Attempt, child: Child, wound_down_at: datetime) -> bool:
    """Returns whether to keep an ended attempt's pod or Job, so that its logs can be read.

    An attempt that ended by itself is kept until the next one starts, unless some of its pods keep running.
    """
    pods = [pod for pod in observed.pods_of(attempt) if not pod.gone and pod.deleted_at is None]
    lingers = any(pod.alive for pod in pods) and observed.now >= wound_down_at
    return not child.suspended and any(pod.ended for pod in pods) and not lingers


def _unable_to_save(observed: Observed, attempt: Attempt) -> list[PodRecord]:
    """Returns the live pods that can no longer save a checkpoint.

    A checkpoint needs every rank. Once one is gone, the others would only wait out their grace period.
    """
    pods = observed.pods_of(attempt)

    def is_dead(pod: PodRecord) -> bool:
        if pod.alive:
            return observed.is_lost(pod)
        return pod.outcome is None or pod.outcome.result == "failed"

    never_all_started = attempt.running_since is None and any(pod.alive and not pod.running for pod in pods)
    if attempt.cause is None or not (never_all_started or any(map(is_dead, pods))):
        return []
    return [pod for pod in pods if pod.alive and (pod.grace_seconds is None or pod.grace_seconds > SHORT_GRACE_SECONDS)]
