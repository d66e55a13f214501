"""The Python client for the FineTuneJobs of one namespace."""

import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune_api.errors import ClusterError, JobError
from finetune_api.extras import naming_missing_extra
from finetune_api.manifest import Manifest, load_manifest, to_manifest
from finetune_api.manifest_errors import invalid
from finetune_api.overrides import Override, overridden, override
from finetune_api.reasons import Reason
from finetune_api.status import Phase
from finetune_client.cluster import ClusterClient, Object
from finetune_client.following import follow
from finetune_client.job import Job, JobFailed
from finetune_client.logs import log_chunks, split_lines
from finetune_client.publishing import publish_patch
from finetune_client.submission import submit_all

if TYPE_CHECKING:
    from finetune_client.files.access import FileAccess


class Client:
    """Manages the jobs of one namespace. It finds the cluster as kubectl does, or in a pod uses its service account.

    A refusal by the API server raises ClusterError, and a bad manifest raises JobError. The methods that read
    files import what they need when they are called, because that takes seconds.
    """

    def __init__(
        self,
        namespace: str | None = None,
        *,
        context: str | None = None,
        kubeconfig: str | PathLike[str] | None = None,
        mounts: Mapping[str, str | PathLike[str]] | None = None,
    ) -> None:
        """`mounts` gives the local folders of claims, by name. Other claims are reached through a short-lived pod."""
        self._mounts = {claim: str(Path(folder).expanduser().resolve()) for claim, folder in (mounts or {}).items()}
        self._connect = partial(ClusterClient, Path(kubeconfig) if kubeconfig else None, context)
        self._has_own_namespace = bool(namespace)
        self.cluster = self._connect(namespace)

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
        loaded = _loaded(manifest, overrides)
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

        Raises JobFailed if it fails or cannot be published, or TimeoutError after `timeout` seconds.
        """
        began = time.monotonic()
        for (job,) in follow(self.cluster, [self.get(name)]):
            if not job.has_ended and timeout is not None and time.monotonic() - began >= timeout:
                raise TimeoutError(f"{job.name} is still {job.phase} after {timeout:g} s; it was not stopped")
        if job.failure:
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

    def publish(self, name: str, *targets: str, overwrite: bool = False, if_worse: bool = False) -> Job:
        """Adds addresses to spec.output.publish, and tries again those that have failed. Call `wait` to wait for that.

        `overwrite` applies to `targets` alone or, without any, to the addresses that the job has now.
        """
        while True:
            job = self.get(name)
            try:
                return self._patch(name, publish_patch(job, targets, overwrite=overwrite, if_worse=if_worse))
            except ClusterError as error:
                if error.status != 409:  # The job has changed since it was read, perhaps by gaining an address.
                    raise

    def delete(self, name: str) -> None:
        """Deletes the job. Its output is kept."""
        job = self.get(name)
        self.cluster.delete_job(job.name, job.uid)

    def cp(
        self, source: str | PathLike[str], target: str | PathLike[str], *, overwrite: bool = False
    ) -> dict[str, str]:
        """Copies a file or a folder, as `finetune cp` does. Returns the SHA-256 of each file that it wrote, by address.

        Files that already have the same content are skipped. A failure to read or write raises OSError.
        """
        from finetune_client.files.copying import begin_copy, copy_file

        with self._files() as access:
            copies = begin_copy(access, str(source), str(target), overwrite=overwrite)
            return {file.target.address: copy_file(file, lambda _: None) for file in copies if file.is_needed}

    @naming_missing_extra("Client.check")
    def check(
        self,
        manifest: str | PathLike[str] | Mapping[str, Any],
        overrides: Mapping[str, Any] | None = None,
        *,
        samples: int = 3,
    ) -> dict[str, Any]:
        """Tokenizes a job's data on this machine, and returns what `finetune check -o json` prints.

        It needs finetune-operator[trainer], and runs the code of the job's graders.
        """
        from finetune_client.checking import as_data, check_manifest

        if samples < 0:
            raise invalid("must be 0 or more", "samples")
        loaded = _loaded(manifest, overrides)
        with self._files(loaded.namespace) as access:
            report, _ = check_manifest(loaded, access, samples)
        return as_data(report)

    @naming_missing_extra("Client.report")
    def report(
        self, *outputs: str | PathLike[str], selector: str | None = None, html: str | PathLike[str] | None = None
    ) -> list[dict[str, Any]]:
        """Returns a summary of each job or output, as `finetune report -o json` does, and can write their HTML page."""
        from finetune_client.reports import read_report

        if not (outputs or selector):
            raise invalid("name a job or an output, or pass a selector")
        with self._files() as access:
            return read_report(access, list(map(str, outputs)), selector, Path(html) if html else None).summaries()

    @naming_missing_extra("Client.evaluate")
    def evaluate(
        self,
        source: str,
        overrides: Mapping[str, Any] | None = None,
        *,
        data: str,
        to: str,
        new_output: bool = False,
        trust_remote_code: bool = False,
        timeout: float | None = None,
    ) -> Job:
        """Evaluates a job's result or any model on new rows, as `finetune evaluate` does, but always in the cluster.

        It waits as `wait` does, and returns the evaluation's job, which has the `metrics` and the `verdict`.
        """
        from finetune_client.evaluation.request import evaluation_manifest, plan_evaluation, submit_evaluation

        with self._files() as access:
            changes = _changes(overrides)
            planned = plan_evaluation(
                access, source, data, to, changes, trust_code=trust_remote_code, may_run_here=False
            )
            manifest = evaluation_manifest(planned, access)
        return self.wait(submit_evaluation(self.cluster, manifest, new_output=new_output).name, timeout)

    def _files(self, default_namespace: str | None = None) -> "FileAccess":
        """As in the commands, a manifest's namespace comes before the context's, but not before the client's own."""
        from finetune_client.files.access import FileAccess

        if default_namespace and not self._has_own_namespace:
            return FileAccess(partial(self._connect, default_namespace), self._mounts)
        return FileAccess(lambda: self.cluster, self._mounts)

    def _set(self, name: str, field: str, *, value: bool) -> Job:
        job = self.get(name)
        if field == "stop" and job.phase in (Phase.PUBLISHING, Phase.SUCCEEDED):
            return job  # It has ended meanwhile, which is what was asked for.
        if job.phase == Phase.PUBLISHING:
            raise JobError(
                Reason.INVALID_SPEC, f"{job.name} has finished training, and holds no GPUs while it publishes"
            )
        if job.phase in (Phase.SUCCEEDED, Phase.FAILED):
            message = f"{job.name} has {job.phase.lower()}, which is final; `submit --replace` resumes from its output"
            raise JobError(Reason.INVALID_SPEC, message)
        return self._patch(name, {"spec": {field: value}})

    def _patch(self, name: str, patch: Object) -> Job:
        # Without strict validation, a CRD from an older chart would silently drop the field.
        return Job(self.cluster.patch_job(name, patch, "application/merge-patch+json", field_validation="Strict"))


def _changes(overrides: Mapping[str, Any] | None) -> list[Override]:
    return [override(path, value) for path, value in (overrides or {}).items()]


def _loaded(manifest: str | PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any] | None) -> Manifest:
    if isinstance(manifest, Mapping):
        return to_manifest(overridden(dict(manifest), _changes(overrides)))
    return load_manifest(Path(manifest), _changes(overrides))
