"""File operations that mean the same on a volume and in an object store."""

import hashlib
import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from typing_extensions import Buffer
from upath import UPath

from finetune_api.base import ApiModel
from finetune_trainer.base.storage.entries import sha256_of
from finetune_trainer.base.storage.locations import is_local


class Digest(ApiModel):
    size: int
    sha256: str


class HashingWriter(io.RawIOBase):
    """Hashes what passes through it, so that a manifest needs no second read."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._hash = hashlib.sha256()
        self._size = 0

    def write(self, data: Buffer, /) -> int:
        view = memoryview(data)
        self._stream.write(view)
        self._hash.update(view)
        self._size += view.nbytes
        return view.nbytes

    def tell(self) -> int:
        return self._size

    def writable(self) -> bool:
        return True

    def digest(self) -> Digest:
        return Digest(size=self._size, sha256=self._hash.hexdigest())


def make_folder(path: UPath) -> None:
    # An object store has no folders, and s3fs would try to create the bucket.
    if is_local(path):
        path.mkdir(parents=True, exist_ok=True)


@contextmanager
def open_durably(path: UPath) -> Iterator[HashingWriter]:
    """When the block ends, the file has been synced to disk or uploaded."""
    make_folder(path.parent)
    with path.open("wb") as stream:
        writer = HashingWriter(stream)
        yield writer
        if is_local(path):
            stream.flush()
            os.fsync(stream.fileno())


def write_durably(path: UPath, content: bytes) -> Digest:
    with open_durably(path) as writer:
        writer.write(content)
    return writer.digest()


def read_if_present(path: UPath) -> bytes | None:
    try:
        # This is one request. With `open`, s3fs would fail if the file were replaced between its requests.
        return bytes(path.fs.cat_file(path.path))
    except (FileNotFoundError, NotADirectoryError):
        return None


def matches_digest(path: UPath, digest: Digest) -> bool:
    try:
        return path.stat().st_size == digest.size and sha256_of(path) == digest.sha256
    except FileNotFoundError:
        return False


def list_names(folder: UPath) -> list[str]:
    if is_local(folder):
        return sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []
    # The names are derived from the keys, because some S3 servers go on listing a folder that has been emptied.
    prefix = folder.path.rstrip("/") + "/"
    keys = (key.removeprefix(prefix) for key in folder.fs.find(prefix) if key.startswith(prefix))
    return sorted({key.partition("/")[0] for key in keys if key and not key.endswith("/")})


def move(source: UPath, target: UPath) -> None:
    """Replaces the target in one step. A folder can be moved only on a volume, and not in an object store."""
    if is_local(source):
        os.replace(source.path, target.path)  # noqa: PTH105
    else:
        source.fs.cp_file(source.path, target.path)
        source.fs.rm_file(source.path)


def remove_folder(folder: UPath) -> None:
    """Errors are ignored, since another attempt may be removing it or writing in it. A later call removes the rest."""
    if is_local(folder):
        shutil.rmtree(folder.path, ignore_errors=True)
    elif files := folder.fs.find(folder.path + "/"):
        with suppress(FileNotFoundError):
            folder.fs.rm(files, expand=False)
