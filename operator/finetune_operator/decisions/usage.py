"""Counts a job's GPU-hours. The count is updated when the status is written anyway, so it seldom costs a write."""

from finetune_api.status import FineTuneJobStatus, GpuUse
from finetune_operator.decisions.observed import Decision, Observed, after
from finetune_operator.decisions.updates import changed

_MAX_UNCOUNTED_SECONDS = 900


def with_gpu_hours(observed: Observed, decision: Decision) -> Decision:
    stored, status = observed.job.status, decision.status
    gpus, use = _gpus_held(observed, stored), stored.gpu_use
    if use is None and not gpus:
        return decision
    if use is None:
        # A job that was already running under an older operator is counted from the start of its attempt.
        started = stored.attempt.running_since if stored.attempt and stored.gpu_hours is None else None
        use = GpuUse(gpus=gpus, counted_until=started or observed.now)
    due_at = after(use.counted_until, _MAX_UNCOUNTED_SECONDS)
    if status != stored or stored.gpu_use is None or gpus != use.gpus or observed.now >= due_at:
        status = _counted(observed, status, use, gpus)
        due_at = after(observed.now, _MAX_UNCOUNTED_SECONDS)
    return Decision(status, decision.create, [*decision.wake_at, due_at if gpus else None])


def _gpus_held(observed: Observed, status: FineTuneJobStatus) -> int:
    if not (status.attempt and status.plan and status.plan.gpus):
        return 0
    return status.plan.processes_per_node * sum(pod.running for pod in observed.live_pods(status.attempt))


def _counted(observed: Observed, status: FineTuneJobStatus, use: GpuUse, gpus: int) -> FineTuneJobStatus:
    until, attempt = observed.now, observed.job.status.attempt
    if not gpus and attempt:
        # The pods may have ended long ago, while the operator was down.
        ends = [pod.exit.finished_at for pod in observed.pods_of(attempt) if pod.exit and pod.exit.finished_at]
        until = min(until, max(ends, default=until))
    seconds = max(0.0, (until - use.counted_until).total_seconds())
    hours = round((status.gpu_hours or 0) + use.gpus * seconds / 3600, 6)
    return changed(status, gpu_hours=hours, gpu_use=GpuUse(gpus=gpus, counted_until=observed.now) if gpus else None)
