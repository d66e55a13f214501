"""Finds the jobs of each GPU pool that matter to a resize, and wakes them when one begins or ends."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from datetime import datetime

from finetune_api.elastic import Resize
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.status import FineTuneJobStatus, Phase
from finetune_operator.inputs.records import JobRecord

_STARTING = (Phase.PENDING, Phase.QUEUED, Phase.RESTARTING)


@dataclass
class PoolJobs:
    """The active jobs whose plans name one pool, by UID. A job may be in several groups."""

    elastic: dict[str, JobRecord] = field(default_factory=dict)
    grown: dict[str, JobRecord] = field(default_factory=dict)
    resizing: dict[str, JobRecord] = field(default_factory=dict)
    starting: dict[str, JobRecord] = field(default_factory=dict)
    """The jobs that neither run nor are being resized."""
    last_shrinking: dict[str | None, tuple[datetime, Collection[str]]] = field(default_factory=dict)
    """A cache of which jobs have to shrink, and when that was computed. Every grown job needs the same answer."""


def resize_in_progress(status: FineTuneJobStatus) -> Resize | None:
    """Returns the resize for which other jobs wait, if there is one."""
    resize = status.elastic.resize if status.elastic else None
    return resize if resize and resize.hold_until and status.phase != Phase.PENDING else None


class Neighbours:
    def __init__(self, wake: Callable[[str], None] = lambda uid: None) -> None:
        self._wake = wake
        self._pools: defaultdict[str | None, PoolJobs] = defaultdict(PoolJobs)
        self._pool_of: dict[str, str | None] = {}

    def in_pool(self, pool_id: str | None) -> PoolJobs:
        return self._pools[pool_id]

    @property
    def pools_with_grown_jobs(self) -> set[str | None]:
        return {pool_id for pool_id, jobs in self._pools.items() if jobs.grown}

    def put(self, job: JobRecord) -> None:
        status, spec, plan = job.status, job.spec, job.status.plan
        is_active = status.phase in (*_STARTING, Phase.RUNNING) and not job.deleting
        if not (is_active and plan and plan.gpus and isinstance(spec, FineTuneJobSpec)):
            self.drop(job.uid)
            return
        if self._pool_of.get(job.uid) != plan.pool:
            self.drop(job.uid)
        self._pool_of[job.uid] = plan.pool
        jobs, resize = self._pools[plan.pool], resize_in_progress(status)
        if (resize is not None) != (job.uid in jobs.resizing):
            # A waiting job may need the GPUs of several jobs, which should all shrink at the same time.
            self._wake_all(jobs.starting, jobs.grown if resize and not resize.grows else ())
        for group, belongs in (
            (jobs.elastic, spec.resources.max_gpus is not None),
            (jobs.grown, plan.extra_gpus is not None),
            (jobs.resizing, resize is not None),
            (jobs.starting, resize is None and status.phase in _STARTING),
        ):
            if belongs:
                group[job.uid] = job
            else:
                group.pop(job.uid, None)

    def drop(self, uid: str) -> None:
        if uid not in self._pool_of:
            return
        jobs = self._pools[self._pool_of.pop(uid)]
        if uid in jobs.resizing:
            self._wake_all(jobs.starting)
        for group in (jobs.elastic, jobs.grown, jobs.resizing, jobs.starting):
            group.pop(uid, None)

    def _wake_all(self, *groups: Collection[str]) -> None:
        for group in groups:
            for uid in group:
                self._wake(uid)
