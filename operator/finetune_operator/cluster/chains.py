"""Finds jobs by name, and wakes those that wait for one another through job://name."""

from collections import defaultdict
from collections.abc import Callable

from finetune_operator.inputs.records import JobRecord


class Chains:
    def __init__(self, wake: Callable[[str], None]) -> None:
        self._wake = wake
        self._by_namespace: dict[str, dict[str, JobRecord]] = defaultdict(dict)
        self._waiting: dict[tuple[str, str], set[str]] = {}
        """The UIDs of the jobs that wait, by the namespace and name of the job that they wait for."""

    def jobs_in(self, namespace: str) -> dict[str, JobRecord]:
        return self._by_namespace[namespace]

    def has_dependents(self, job: JobRecord) -> bool:
        return (job.namespace, job.name) in self._waiting

    def put(self, job: JobRecord) -> None:
        if before := self.jobs_in(job.namespace).get(job.name):
            self.drop(before)
        self.jobs_in(job.namespace)[job.name] = job
        if not job.status.phase.final:
            for name in job.awaited_jobs.values():
                self._waiting.setdefault((job.namespace, name), set()).add(job.uid)
        self._wake_waiting_for(job)

    def drop(self, job: JobRecord) -> None:
        jobs = self.jobs_in(job.namespace)
        if job.name in jobs and jobs[job.name].uid == job.uid:
            del jobs[job.name]
            self._wake_waiting_for(job)
        for name in job.awaited_jobs.values():
            self._stop_waiting(job, name)

    def _stop_waiting(self, job: JobRecord, name: str) -> None:
        key = job.namespace, name
        if job.uid not in self._waiting.get(key, ()):
            return
        self._waiting[key].remove(job.uid)
        if not self._waiting[key]:
            del self._waiting[key]
            if parent := self.jobs_in(job.namespace).get(name):
                self._wake(parent.uid)  # The parent's TTL may have expired while other jobs waited for it.

    def _wake_waiting_for(self, job: JobRecord) -> None:
        for uid in self._waiting.get((job.namespace, job.name), ()):
            self._wake(uid)
