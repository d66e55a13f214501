"""Cache entries: folders that are named by a hash of their inputs, built once, and committed atomically."""

import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path

from filelock import FileLock
from upath import UPath

from finetune_trainer.base.storage.locations import is_local

_COMPLETE = ".complete"


def content_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def fingerprint(file: UPath) -> str:
    """Changes when the file's content does."""
    if not is_local(file):
        return str(file.fs.info(file.path)["ETag"])
    with Path(file.path).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def is_complete(entry: UPath) -> bool:
    return (entry / _COMPLETE).exists()


def ensure_entry(entry: UPath, build: Callable[[Path], object]) -> None:
    """Unless the entry exists, let `build` fill an empty local folder and make that the entry."""
    if is_complete(entry):
        return
    if is_local(entry):
        _build_in_place(Path(entry.path), build)
        return
    with tempfile.TemporaryDirectory(prefix="finetune-") as scratch:
        build(Path(scratch))
        for name in _files_under(Path(scratch)):
            entry.fs.put_file(str(Path(scratch, name)), (entry / name).path)
    # S3 cannot rename a folder, so the marker that commits the entry is written last.
    (entry / _COMPLETE).write_bytes(b"")


def local_copy(folder: UPath, names: Iterable[str] | None = None) -> Path:
    """The folder as a local path. From S3, it (or only `names` in it) is downloaded once for all ranks here."""
    if is_local(folder):
        return Path(folder.path)
    prefix = folder.path.rstrip("/") + "/"
    versions = {key.removeprefix(prefix): info["ETag"] for key, info in folder.fs.find(prefix, detail=True).items()}
    wanted = {name: versions[name] for name in (versions if names is None else names)}

    def download(target: Path) -> None:
        for name in wanted:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            folder.fs.get_file(prefix + name, str(target / name))

    copy = Path(tempfile.gettempdir(), f"finetune-{os.getuid()}", content_key(prefix, wanted))
    ensure_entry(UPath(copy), download)
    return copy


def write_atomically(file: UPath, text: str) -> None:
    """Replace a small file so that no reader sees part of it."""
    if not is_local(file):
        file.write_text(text)
        return
    target = Path(file.path)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}")
    draft.write_text(text)
    _flush(draft)
    draft.replace(target)


def _build_in_place(entry: Path, build: Callable[[Path], object]) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    # Everyone may write the lock file, because jobs that share a cache can run as different users.
    with FileLock(entry.with_name(f".{entry.name}.lock"), mode=0o666):
        if (entry / _COMPLETE).exists():
            return
        for abandoned in (entry, *entry.parent.glob(f".{entry.name}.*.partial")):
            shutil.rmtree(abandoned, ignore_errors=True)
        staging = entry.with_name(f".{entry.name}.{uuid.uuid4().hex[:8]}.partial")
        staging.mkdir()
        try:
            build(staging)
            for name in _files_under(staging):
                _flush(staging / name)
            (staging / _COMPLETE).touch()
            staging.rename(entry)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _files_under(folder: Path) -> list[str]:
    return [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]


def _flush(file: Path) -> None:
    """Without this, a node that loses power can leave an empty file under its final name."""
    with file.open("rb") as stream:
        os.fsync(stream.fileno())
