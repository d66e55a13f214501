"""Opens the folders that addresses name, each when it is first needed, and closes them all at the end."""

import logging
import os
import posixpath
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Self, TypeVar

from upath import UPath

from finetune_api.errors import ClusterError, JobError, NotMounted
from finetune_api.manifest_errors import invalid
from finetune_api.spec.pod import PodSpec
from finetune_api.status import Phase
from finetune_api.uris import parse_uri
from finetune_client.cluster import ClusterClient
from finetune_client.files.filesystem import mounted
from finetune_client.files.folder import DirectFolder, Folder
from finetune_client.job import Job
from finetune_client.job_results import require_has_trained, require_own_record, state_of
from finetune_trainer.base.storage.locations import resolve_mounted
from finetune_trainer.output.log_files import LOGS_FOLDER

logger = logging.getLogger(__name__)

T = TypeVar("T")


class FileAccess:
    def __init__(self, connect: Callable[[], ClusterClient], mounts: Mapping[str, str] | None = None) -> None:
        """Takes the local folders that stand in for claims as `mounts`. `connect` is called only when it is needed."""
        self.connect = cache(connect)
        self._mounts = dict(mounts or {})
        self._local_claims = frozenset(self._mounts)
        self._outputs: dict[str, Job] = {}
        """The jobs whose outputs are not on a claim, by the made-up claim name under which each output is addressed."""
        self._open: dict[tuple[str, bool], Folder] = {}
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def resolve(self, address: str, *, writing: bool = False) -> str:
        """Turns job://name/path into a pvc:// address. Any other address is returned unchanged.

        Unless `writing` is set, the output must hold that job's own work. Logs are exempt, so that those of a job that
        never trained can be read.
        """
        if not address.startswith("job://"):
            return address
        job, inside = self._job_and_path(address)
        output = job.spec.output.uri.rstrip("/")
        if not output.startswith("pvc://"):
            claim = f"output.of.{job.name}"
            self._outputs[claim], output = job, f"pvc://{claim}"
        if not writing and posixpath.normpath(inside).partition("/")[0] != LOGS_FOLDER:
            from finetune_trainer.output.record import read_record

            require_has_trained(job)
            require_own_record(job, self.reading(lambda claims: read_record(resolve_mounted(output, claims, {}))))
            if job.phase == Phase.FAILED:
                logger.warning("%s: %s", state_of(job), job.status.message)
        return f"{output}/{inside}".rstrip("/")

    def stored_address(self, address: str) -> str:
        """Turns job://name/path into an address under the job's output.uri. Any other address is returned unchanged."""
        if not address.startswith("job://"):
            return address
        job, inside = self._job_and_path(address)
        return f"{job.spec.output.uri.rstrip('/')}/{inside}".rstrip("/")

    def _job_and_path(self, address: str) -> tuple[Job, str]:
        name, _, inside = address.removeprefix("job://").partition("/")
        return Job(self.connect().get_job(name)), inside

    def locate_outputs(self, address: str, *, writable: bool = False) -> tuple[Folder, str]:
        """Works like `locate`, but job:// must name the job's own work, and s3:// uses this machine's credentials."""
        try:
            uri = parse_uri(resolved := self.resolve(address), ("pvc", "s3", "job", "path"))
        except ValueError as error:
            raise invalid(str(error)) from error
        if uri.scheme == "s3":
            return DirectFolder(resolve_mounted(f"s3://{uri.root}", {}, {})), uri.path
        return self.locate(resolved, writable=writable)

    def locate(self, address: str, *, writable: bool = False) -> tuple[Folder, str]:
        """Returns the folder that holds an address, and the address's path inside that folder."""
        try:
            uri = parse_uri(self.resolve(address, writing=writable), ("pvc", "job", "path"))
        except ValueError as error:
            raise invalid(str(error)) from error
        if uri.scheme == "path":
            path = Path(os.path.abspath(Path(uri.path).expanduser()))  # noqa: PTH100
            return DirectFolder(UPath(path.anchor)), path.relative_to(path.anchor).as_posix()
        return self._folder(uri.root, writable=writable), posixpath.normpath(f"/{uri.path}").lstrip("/")

    def has_local_folder(self, claim: str) -> bool:
        """Returns whether a folder on this machine stands in for the claim."""
        return claim in self._local_claims

    def reading(self, read: Callable[[dict[str, str]], T]) -> T:
        """Calls `read` with the folder of each claim. If it raises NotMounted, mounts that claim and calls it again."""
        while True:
            try:
                return read(dict(self._mounts))
            except NotMounted as missing:
                self._mount(missing)

    def _mount(self, missing: NotMounted) -> None:
        claim = missing.claim
        try:
            self.connect()
        except ClusterError as error:
            raise JobError(missing.reason, f"{missing.message}, or reach it in a cluster ({error})") from error
        self._mounts[claim] = self._stack.enter_context(mounted(claim, self._folder(claim, writable=False)))

    def _folder(self, claim: str, *, writable: bool) -> Folder:
        from finetune_client.files.pod import served_folder  # It imports the Kubernetes client, which takes a while.

        if self.has_local_folder(claim):
            return DirectFolder(UPath(self._mounts[claim]))
        if folder := self._open.get((claim, True)) or self._open.get((claim, writable)):
            return folder
        job = self._outputs.get(claim)
        uri, pod = (job.spec.output.uri, job.spec.pod) if job else (f"pvc://{claim}", PodSpec())
        served = served_folder(self.connect(), uri, pod, writable=writable)
        return self._open.setdefault((claim, writable), self._stack.enter_context(served))
