"""The few operations on files that the commands need, on this machine or in a pod."""

import os
import posixpath
import stat
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from upath import UPath

from finetune_api.paths import is_confined
from finetune_trainer.base.storage.entries import sha256_of, stamp_of
from finetune_trainer.base.storage.locations import is_local
from finetune_trainer.output.files import HashingWriter, list_names, make_folder, move, open_durably

if TYPE_CHECKING:  # Reading run.json imports the hub's client, which only `ls` and `rm` should wait for.
    from finetune_trainer.output.contents import Item
    from finetune_trainer.output.removal import RemovalPlan

CHUNK_BYTES = 4 * 2**20
"""The most bytes that one call should read or append."""


class Entry(NamedTuple):
    name: str
    kind: Literal["file", "directory", "other"]
    size: int = 0
    stamp: str = ""
    """A value that changes whenever the file is written."""
    real_path: str = ""
    """The path with every symlink resolved. It is empty on S3, which has no links."""


class Folder(ABC):
    """A folder on this machine or in a pod. Paths are relative to it, and failed file operations raise OSError."""

    @abstractmethod
    def entry(self, path: str) -> Entry | None: ...

    @abstractmethod
    def children(self, path: str) -> list[Entry]: ...

    @abstractmethod
    def read(self, path: str, start: int, end: int | None) -> bytes: ...

    @abstractmethod
    def sha256(self, path: str) -> str: ...

    @abstractmethod
    def remove_file(self, path: str) -> None: ...

    @abstractmethod
    def move_file(self, path: str, target: str) -> None: ...

    @abstractmethod
    def begin(self, path: str) -> None:
        """Starts writing a hidden temporary file, the draft, which `commit` renames to `path`."""

    @abstractmethod
    def append(self, content: bytes) -> None: ...

    @abstractmethod
    def commit(self, sha256: str) -> bool:
        """Reads the draft back, and gives it the file's name if it has that hash."""

    @abstractmethod
    def discard(self) -> None:
        """Removes the draft, if there is one."""

    @abstractmethod
    def outputs(self, path: str) -> list[dict[str, Any]]:
        """Returns each `ListedOutput` at and under the path, as JSON."""

    @abstractmethod
    def plan_removal(self, path: str, only_checkpoints: bool) -> "RemovalPlan":
        """Returns what deleting the output would remove and keep.

        Like `remove_output`, it raises JobError unless the path is an output that no job is writing to.
        """

    @abstractmethod
    def remove_output(self, path: str, files: Sequence["Item"], only_checkpoints: bool) -> None: ...


class DirectFolder(Folder):
    _target: UPath
    _draft: UPath | None = None
    _writer: HashingWriter

    def __init__(self, root: UPath) -> None:
        self._root = root
        self._writing = ExitStack()

    def entry(self, path: str) -> Entry | None:
        file = self._root / path
        try:
            status = file.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        if stat.S_ISDIR(status.st_mode):
            return Entry(file.name, "directory", real_path=_real_path(file))
        if not stat.S_ISREG(status.st_mode):
            return Entry(file.name, "other", real_path=_real_path(file))
        return Entry(file.name, "file", status.st_size, stamp_of(file), _real_path(file))

    def children(self, path: str) -> list[Entry]:
        """Lists a folder. A broken link has the kind `other`, and so has an S3 key with a part such as `..`."""
        folder = self._root / path

        def child(name: str) -> Entry:
            entry = self.entry(posixpath.join(path, name)) if is_confined(name) else None
            return entry or Entry(name, "other", real_path=_real_path(folder / name))

        return list(map(child, list_names(folder)))

    def read(self, path: str, start: int, end: int | None) -> bytes:
        file = self._root / path
        return bytes(file.fs.cat_file(file.path, start=start, end=end))

    def sha256(self, path: str) -> str:
        return sha256_of(self._root / path)

    def remove_file(self, path: str) -> None:
        (self._root / path).unlink()

    def move_file(self, path: str, target: str) -> None:
        make_folder((self._root / target).parent)
        move(self._root / path, self._root / target)

    def begin(self, path: str) -> None:
        self._target = self._root / path
        self._draft = self._target.with_name(f".{uuid.uuid4().hex}.partial")
        self._writer = self._writing.enter_context(open_durably(self._draft))

    def append(self, content: bytes) -> None:
        self._writer.write(content)

    def commit(self, sha256: str) -> bool:
        assert self._draft is not None
        self._writing.close()
        if sha256_of(self._draft) != sha256:
            return False
        move(self._draft, self._target)
        self._draft = None
        return True

    def discard(self) -> None:
        draft, self._draft = self._draft, None
        with suppress(OSError):  # If the draft is discarded because the disk is full, closing it fails too.
            self._writing.close()
        if draft and draft.exists():
            draft.unlink()

    def outputs(self, path: str) -> list[dict[str, Any]]:
        from finetune_trainer.monitoring.report.listing import find_outputs

        return [output.model_dump(mode="json") for output in find_outputs(self._root / path)]

    def plan_removal(self, path: str, only_checkpoints: bool) -> "RemovalPlan":
        from finetune_trainer.output.removal import plan_removal

        return plan_removal(self._root / path, only_checkpoints=only_checkpoints)

    def remove_output(self, path: str, files: Sequence["Item"], only_checkpoints: bool) -> None:
        from finetune_trainer.output.contents import Item
        from finetune_trainer.output.removal import remove_files

        items = [Item(*fields) for fields in files]  # They arrive in a pod as lists.
        remove_files(self._root / path, items, only_checkpoints=only_checkpoints, with_folder=bool(path))


def _real_path(file: UPath) -> str:
    return os.path.realpath(file.path) if is_local(file) else ""
