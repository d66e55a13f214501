"""A read-only fsspec file system over the folders that pods serve, so that the trainer reads them as it reads S3."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import fsspec
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem
from upath import UPath
from upath.registry import register_implementation

from finetune_client.files.folder import CHUNK_BYTES, Entry, Folder
from finetune_trainer.base.storage.locations import POD_PROTOCOL

_READ_AHEAD_BYTES = 2**20


class PodFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """A file system in which the first part of a path names one of `folders`."""

    protocol = POD_PROTOCOL
    root_marker = "/"
    folders: ClassVar[dict[str, Folder]] = {}

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        folder, inside = self._locate(path)
        entry = folder.entry(inside)
        if entry is None:
            raise FileNotFoundError(path)
        return _described(self._strip_protocol(path), entry)

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Any]:
        folder, inside = self._locate(path)
        own = self.info(path)
        listed = [own]
        if own["type"] == "directory":
            listed = [_described(f"{own['name']}/{entry.name}", entry) for entry in folder.children(inside)]
        return listed if detail else [info["name"] for info in listed]

    def checksum(self, path: str) -> str:
        folder, inside = self._locate(path)
        return folder.sha256(inside)

    def read_range(self, path: str, start: int, end: int) -> bytes:
        folder, inside = self._locate(path)
        starts = range(start, end, CHUNK_BYTES)
        return b"".join(folder.read(inside, first, min(first + CHUNK_BYTES, end)) for first in starts)

    def _open(self, path: str, mode: str = "rb", **_: Any) -> AbstractBufferedFile:
        if mode != "rb":
            raise PermissionError(f"{path} is read-only")
        return _PodFile(self, path, block_size=_READ_AHEAD_BYTES)

    def _locate(self, path: str) -> tuple[Folder, str]:
        name, _, inside = self._strip_protocol(path).lstrip("/").partition("/")
        if name not in self.folders:
            raise FileNotFoundError(path)
        return self.folders[name], inside


@contextmanager
def mounted(claim: str, folder: Folder) -> Iterator[str]:
    """Adds a folder to the file system while the block runs, and yields its address.

    The file system is shared by the whole process, in which another thread may be reading a claim of the same name in
    another namespace. So a name that is taken gets a suffix, which no claim's name can have.
    """
    name = claim
    while PodFileSystem.folders.setdefault(name, folder) is not folder:
        name += "+"
    try:
        yield f"{POD_PROTOCOL}:///{name}"
    finally:
        del PodFileSystem.folders[name]


class _PodFile(AbstractBufferedFile):  # type: ignore[misc]
    def _fetch_range(self, start: int, end: int) -> bytes:
        return bytes(self.fs.read_range(self.path, start, min(end, self.size)))


class _PodPath(UPath):
    __slots__ = ()


def _described(path: str, entry: Entry) -> dict[str, Any]:
    return {"name": path, "type": entry.kind, "size": entry.size, "ETag": entry.stamp, "real_path": entry.real_path}


fsspec.register_implementation(POD_PROTOCOL, PodFileSystem)
register_implementation(POD_PROTOCOL, _PodPath)
