"""The Python client for the FineTuneJobs of one namespace."""

import time
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from finetune_api.errors import JobError
from finetune_api.manifest import load_manifest, to_manifest
from finetune_api.overrides import overridden, override
from finetune_api.reasons import Reason
from finetune_api.status import Phase
from finetune_client.cluster import ClusterClient
from finetune_client.following import follow
from finetune_client.job import Job, JobFailed
from finetune_client.logs import log_chunks, split_lines
from finetune_client.submission import submit_all


class Client:
    """Manages the jobs of one namespace. It finds the cluster as kubectl does, or in a pod uses its service account.

    A refusal by the API server raises ClusterError, and a bad manifest raises JobError.
    """

    def __init__(
        self, namespace: str | None = None, *, context: str | None = None, kubeconfig: str | PathLike[str] | None = None
    ) -> None:
        self.cluster = ClusterClient(Path(kubeconfig) if kubeconfig else None, context, namespace)

    def submit(
        self,
        manifest: str | PathLike[str] | Mapping[str, Any],
        overrides: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
        replace: bool = False,
        new_output: bool = False,
    ) -> Job:
        """Creates or updates the job in a file or a mapping. `overrides` looks like {"training.epochs": 2}."""
        changes = [override(path, value) for path, value in (overrides or {}).items()]
        if isinstance(manifest, Mapping):
            loaded = to_manifest(overridden(dict(manifest), changes))
        else:
            loaded = load_manifest(Path(manifest), changes)
        manifests = [loaded.renamed(name) if name else loaded]
        (submitted,) = submit_all(self.cluster, manifests, replace=replace, new_output=new_output)
        return submitted.job

    def get(self, name: str) -> Job:
        return Job(self.cluster.get_job(name))

    def jobs(self, selector: str | None = None) -> Sequence[Job]:
        """Returns the jobs of the namespace, or those that match a label selector such as team=risk."""
        return [Job(body) for body in self.cluster.list_jobs(selector)]

    def wait(self, name: str, timeout: float | None = None) -> Job:
        """Returns the job once it has succeeded.

        Raises JobFailed if it fails, or TimeoutError after `timeout` seconds.
        """
        began = time.monotonic()
        for (job,) in follow(self.cluster, [self.get(name)]):
            if not job.has_ended and timeout is not None and time.monotonic() - began >= timeout:
                raise TimeoutError(f"{job.name} is still {job.phase} after {timeout:g} s; it was not stopped")
        if job.phase == Phase.FAILED:
            raise JobFailed.of(job)
        return job

    def logs(
        self, name: str, *, follow: bool = False, rank: int | None = None, tail: int | None = None
    ) -> Iterator[str]:
        """Yields the lines of the log, most of which are JSON objects."""
        for line in split_lines(log_chunks(self.cluster, name, follow=follow, rank=rank, tail=tail)):
            yield line.decode(errors="replace")

    def stop(self, name: str) -> Job:
        """Tells the job to end at its current step, export that step and succeed. Call `wait` to wait for that."""
        return self._set(name, "stop", value=True)

    def suspend(self, name: str) -> Job:
        return self._set(name, "suspend", value=True)

    def resume(self, name: str) -> Job:
        return self._set(name, "suspend", value=False)

    def delete(self, name: str) -> None:
        """Deletes the job. Its output is kept."""
        job = self.get(name)
        self.cluster.delete_job(job.name, job.uid)

    def _set(self, name: str, field: str, *, value: bool) -> Job:
        job = self.get(name)
        if field == "stop" and job.phase == Phase.SUCCEEDED:
            return job  # It has ended meanwhile, which is what was asked for.
        if job.has_ended:
            message = f"{job.name} has {job.phase.lower()}, which is final; `submit --replace` resumes from its output"
            raise JobError(Reason.INVALID_SPEC, message)
        patch = {"spec": {field: value}}
        # Without strict validation, a CRD from an older chart would silently drop the field.
        return Job(self.cluster.patch_job(name, patch, "application/merge-patch+json", field_validation="Strict"))
