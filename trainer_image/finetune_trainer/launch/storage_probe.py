"""Tries each storage operation that the job will need, so that a store which lacks one is refused before it trains."""

import errno
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from upath import UPath

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.facts import Facts
from finetune_api.reasons import Reason
from finetune_api.uris import DOWNLOADED
from finetune_trainer.base.storage.failures import named_storage_errors, s3_cause
from finetune_trainer.base.storage.locations import is_local, resolve, work_folder

SINGLE_WRITER_VARIABLE = "FINETUNE_SINGLE_WRITER"

_OUTPUT = "spec.output.uri"
_CONTENT = b"probe"
_LARGEST_SIMPLE_COPY = 150 * 2**20
"""The largest object that s3fs copies in one request. It uses a multipart copy above this size."""
_UNSUPPORTED_ERRNOS = (
    errno.ENOSYS,
    errno.EOPNOTSUPP,
    errno.EPERM,
    errno.EXDEV,
    errno.EINVAL,
    errno.EMFILE,
    errno.ENOLCK,
)
"""The errors of a volume that lacks an operation. gcsfuse returns EMFILE for renaming a folder."""
_TRANSIENT_HTTP_STATUSES = (408, 429, 500, 502, 503, 504)


def probe_storage(assignment: Assignment) -> None:
    work, model = work_folder(assignment), assignment.spec.model
    with named_storage_errors(_OUTPUT, writing=True):
        if is_local(work):
            _probe_volume(Path(work.path), _OUTPUT)
        else:
            _probe_bucket(work / _probe_name())
    if model.cache_uri and model.uri.startswith(DOWNLOADED):
        cache = resolve(model.cache_uri, assignment)
        # A cache that this user may only read still serves the models that it holds.
        if is_local(cache) and (not cache.exists() or os.access(cache.path, os.W_OK)):
            with named_storage_errors("spec.model.cacheUri", writing=True):
                _probe_volume(Path(cache.path), "spec.model.cacheUri")


def probe_large_copies(assignment: Assignment, facts: Facts) -> None:
    """Tests UploadPartCopy if the export is large enough to need it, which is known only after preparation."""
    work, spec = work_folder(assignment), assignment.spec
    exported = 2 * facts.model.parameters
    if spec.lora and not spec.output.merged:
        whole = facts.model.trained.parameters if facts.model.trained else 0
        exported = 4 * (spec.lora.rank * facts.model.lora_width + whole)
    if is_local(work) or exported <= _LARGEST_SIMPLE_COPY:
        return
    source, target = work / _probe_name(), work / _probe_name()
    with named_storage_errors(_OUTPUT, writing=True):
        source.write_bytes(_CONTENT)
        try:
            with _s3_operation("UploadPartCopy", "the export"), _multipart_upload(target) as part:
                source_key = {"Bucket": part["Bucket"], "Key": work.fs.split_path(source.path)[1]}
                work.fs.call_s3("upload_part_copy", CopySource=source_key, **part)
        finally:
            work.fs.rm_file(source.path)


def _probe_name() -> str:
    return f".probe-{uuid.uuid4().hex[:8]}"


def _probe_volume(root: Path, field: str) -> None:
    folder, moved = root / _probe_name(), root / _probe_name()
    try:
        folder.mkdir(parents=True)
    except PermissionError as error:
        raise JobError(Reason.OUTPUT_NOT_WRITABLE, _why_not_writable(root), field) from error
    try:
        with _volume_operation("create a file and sync it", field), (folder / "draft").open("xb") as file:
            file.write(_CONTENT)
            file.flush()
            os.fsync(file.fileno())
        with _volume_operation("lock a file", field), (folder / "lock").open("wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with _volume_operation("overwrite a file", field):
            (folder / "draft").write_bytes(_CONTENT)
        with _volume_operation("append to a file", field), (folder / "draft").open("ab") as file:
            file.write(_CONTENT)
        with _volume_operation("rename a file over another", field):
            (folder / "draft").replace(folder / "lock")
        with _volume_operation("rename a folder", field):
            folder.rename(moved)
        with _volume_operation("delete a folder", field):
            shutil.rmtree(moved)
    finally:
        # The folder remains only after a failure, which an error here must not hide.
        shutil.rmtree(folder, ignore_errors=True)


def _why_not_writable(root: Path) -> str:
    nearest = next(path for path in (root, *root.parents) if os.access(path, os.F_OK))
    found = nearest.stat()
    return (
        f"user {os.getuid()} in the groups {sorted({os.getgid(), *os.getgroups()})} may not write to {nearest}, which "
        f"belongs to {found.st_uid}:{found.st_gid} with mode {found.st_mode & 0o7777:o}. Most shared volumes ignore "
        "fsGroup: change that folder's owner, or set runAsUser or supplementalGroups in the chart's podSecurityContext"
    )


@contextmanager
def _volume_operation(operation: str, field: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
        message = (
            f"this volume cannot {operation} ({error.strerror}), as is usual for a mounted bucket; "
            "name the bucket with s3://, or use a volume with a POSIX file system"
        )
        raise JobError(Reason.OUTPUT_NOT_WRITABLE, message, field) from error


def _probe_bucket(folder: UPath) -> None:
    files, first, copy = folder.fs, folder / "first", folder / "copy"
    files.pipe_file(first.path, _CONTENT)
    try:
        with _s3_operation("ListObjectsV2", "finding checkpoints"):
            files.find(f"{folder.path}/")
        if not os.environ.get(SINGLE_WRITER_VARIABLE):
            _probe_conditional_write(first)
        with _s3_operation("multipart uploads", "checkpoints"), _multipart_upload(copy) as part:
            files.call_s3("upload_part", Body=_CONTENT, **part)
        with _s3_operation("CopyObject", "committing a file"):
            files.cp_file(first.path, copy.path)
        with _s3_operation("DeleteObjects", "removing old checkpoints"):
            files.rm([copy.path], expand=False)
        if copy.exists():  # s3fs ignores a refusal for a single key.
            raise _unsupported_operation("DeleteObjects", "removing old checkpoints", "the object was not deleted")
    finally:
        with _s3_operation("DeleteObject", "committing a file"):
            for file in (first, copy):
                if file.exists():
                    files.rm_file(file.path)


def _probe_conditional_write(existing: UPath) -> None:
    operation, purpose = "PutObject with If-None-Match", "keeping two jobs out of one output"
    with _s3_operation(operation, purpose):
        try:
            existing.fs.pipe_file(existing.path, b"", mode="create")
        except OSError as error:
            if isinstance(error, FileExistsError) or _http_status(error) in (409, 412):
                return
            raise
    fix = f"If no two jobs ever start on one output together, set {SINGLE_WRITER_VARIABLE}=1 in spec.pod.env"
    raise _unsupported_operation(operation, purpose, "it replaced an object that existed", fix)


@contextmanager
def _multipart_upload(target: UPath) -> Iterator[dict[str, object]]:
    """Starts a multipart upload, yields the arguments for its first part, and then aborts it."""
    bucket, key, _ = target.fs.split_path(target.path)
    upload: dict[str, object] = {"Bucket": bucket, "Key": key}
    upload["UploadId"] = target.fs.call_s3("create_multipart_upload", **upload)["UploadId"]
    try:
        yield upload | {"PartNumber": 1}
    finally:
        with suppress(PermissionError):  # A job needs no right to abort, so a policy may withhold it.
            target.fs.call_s3("abort_multipart_upload", **upload)


@contextmanager
def _s3_operation(operation: str, purpose: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # s3fs turns the refusal of a copy into a ValueError.
        status = _http_status(error)
        if status is None or status in _TRANSIENT_HTTP_STATUSES:
            raise
        raise _unsupported_operation(operation, purpose, f"HTTP {status}") from error


def _http_status(error: BaseException) -> int | None:
    response = getattr(s3_cause(error), "response", None) or {}
    status: int | None = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status


def _unsupported_operation(
    operation: str, purpose: str, answer: str, fix: str = "Allow it in the bucket's policy"
) -> JobError:
    message = f"the bucket does not support {operation} ({answer}), which the job needs for {purpose}. {fix}"
    message += ", or use another store"
    return JobError(Reason.OUTPUT_NOT_WRITABLE, message, _OUTPUT)
