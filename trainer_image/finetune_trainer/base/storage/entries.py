"""Cache entries: folders that are named by a hash of their inputs, built once, and committed atomically."""

import hashlib
import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock, Timeout
from upath import UPath

from finetune_api.errors import JobError
from finetune_api.paths import confined, is_confined
from finetune_api.reasons import Reason
from finetune_trainer.base.liveness import report_alive
from finetune_trainer.base.storage.locations import POD_PROTOCOL, is_local

COMPLETE_MARKER = ".complete"
_HASHED_BYTES = 2**20
_LOCK_POLL_SECONDS = 0.5
_TEMPORARY_LOCK_SECONDS = 3600


def content_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def fingerprint(file: UPath) -> str:
    """Returns a string that changes when the file's content does."""
    return sha256_of(file) if is_local(file) else stamp_of(file)


def stamp_of(file: UPath) -> str:
    """Returns a string that changes whenever the file is written, without reading the file.

    For a local file it includes ctime, which unlike mtime cannot be set.
    """
    if not is_local(file):
        return str(file.fs.info(file.path)["ETag"])
    status = Path(file.path).stat()
    return content_key(file.path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def sha256_of(file: UPath) -> str:
    if file.protocol == POD_PROTOCOL:
        return str(file.fs.checksum(file.path))  # The pod reads the file, which saves downloading it.
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while chunk := stream.read(_HASHED_BYTES):
            digest.update(chunk)
            report_alive()
    return digest.hexdigest()


def is_complete(entry: UPath) -> bool:
    return (entry / COMPLETE_MARKER).exists()


def ensure_entry(
    entry: UPath, build: Callable[[Path], object], is_usable: Callable[[UPath], bool] = is_complete
) -> None:
    """Unless the entry is usable, let `build` fill an empty local folder and make that the entry."""
    if is_usable(entry):
        return
    if is_local(entry):
        _build_in_place(Path(entry.path), build, is_usable)
        return
    with tempfile.TemporaryDirectory(prefix="finetune-") as scratch:
        build(Path(scratch))
        marker = Path(scratch, COMPLETE_MARKER)
        marker.touch()
        # S3 cannot rename a folder, so the marker that commits the entry is written last.
        for name in sorted(_files_under(Path(scratch)), key=lambda name: name == marker.name):
            entry.fs.put_file(str(Path(scratch, name)), (entry / name).path)


def list_hashes(folder: Path) -> None:
    """Writes each file's hash into the entry's marker. A `build` calls this last."""
    hashes = {name: sha256_of(UPath(folder / name)) for name in _files_under(folder)}
    (folder / COMPLETE_MARKER).write_text(json.dumps(hashes))


def listed_hashes(folder: Path) -> dict[str, str]:
    hashes: dict[str, str] = json.loads((folder / COMPLETE_MARKER).read_bytes() or b"{}")
    return {confined(name): listed for name, listed in hashes.items()}


def local_copy(folder: UPath, names: Iterable[str] | None = None) -> Path:
    """Returns the folder as a local path.

    A remote folder, or only `names` in it, is downloaded once for all ranks of this pod.
    """
    if is_local(folder):
        return Path(folder.path)
    prefix = folder.path.rstrip("/") + "/"
    versions = {key.removeprefix(prefix): info["ETag"] for key, info in folder.fs.find(prefix, detail=True).items()}
    wanted = {name: versions[name] for name in (versions if names is None else names)}
    # A key may contain "..", which means nothing on S3 but would escape the local copy. A trailing slash is allowed,
    # because some tools create such keys to mark folders.
    if stray := next((name for name in wanted if name and not is_confined(name.removesuffix("/"))), None):
        message = f"{folder} holds {stray!r}, which is not a path inside it; delete that object"
        raise JobError(Reason.STORAGE_UNAVAILABLE, message)

    def download(target: Path) -> None:
        for name in wanted:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            folder.fs.get_file(prefix + name, str(target / name))

    copy = Path(tempfile.gettempdir(), f"finetune-{os.getuid()}", content_key(prefix, wanted))
    ensure_entry(UPath(copy), download)
    return copy


def write_atomically(file: UPath, content: str | bytes) -> None:
    """Replace a small file so that no reader sees part of it."""
    if isinstance(content, str):
        content = content.encode()
    if not is_local(file):
        file.write_bytes(content)
        return
    target = Path(file.path)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}")
    draft.write_bytes(content)
    _flush(draft)
    draft.replace(target)


def _build_in_place(entry: Path, build: Callable[[Path], object], is_usable: Callable[[UPath], bool]) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    with _lock(entry):
        if is_usable(UPath(entry)):
            return
        for abandoned in (entry, *entry.parent.glob(f".{entry.name}.*.partial")):
            shutil.rmtree(abandoned, ignore_errors=True)
        staging = entry.with_name(f".{entry.name}.{uuid.uuid4().hex[:8]}.partial")
        staging.mkdir()
        try:
            build(staging)
            for name in _files_under(staging):
                _flush(staging / name)
            (staging / COMPLETE_MARKER).touch()
            staging.rename(entry)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _lock(entry: Path) -> AbstractContextManager[object]:
    """Acquires the entry's lock, and sends heartbeats while it waits.

    Waiting for another job to fill a shared cache is not a stall: if that job stalls, it is ended and frees the lock.
    In the temporary folder the holder may be a rank of this same pod, whose stall the heartbeats would hide, so there
    they stop after `_TEMPORARY_LOCK_SECONDS`.
    """
    is_shared = not entry.is_relative_to(tempfile.gettempdir())
    deadline = time.monotonic() + _TEMPORARY_LOCK_SECONDS
    # Everyone may write the lock file, because jobs that share a cache can run as different users.
    lock = FileLock(entry.with_name(f".{entry.name}.lock"), mode=0o666)
    while True:
        try:
            return lock.acquire(timeout=_LOCK_POLL_SECONDS)
        except Timeout:
            if is_shared or time.monotonic() < deadline:
                report_alive()


def _files_under(folder: Path) -> list[str]:
    return [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]


def _flush(file: Path) -> None:
    """Syncs the file to disk, so that a power loss cannot leave an empty file under its final name."""
    with file.open("rb") as stream:
        os.fsync(stream.fileno())
