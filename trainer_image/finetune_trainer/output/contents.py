"""Lists the contents of an output folder, without following symlinks."""

import os
import re
import stat
from collections.abc import Iterator
from typing import Literal, NamedTuple

from upath import UPath

from finetune_api.paths import is_confined
from finetune_trainer.base.storage.locations import WORK_FOLDER, is_local
from finetune_trainer.data.sources.parent import ENTRY_NAME
from finetune_trainer.output.attempts import ATTEMPTS_FOLDER
from finetune_trainer.output.foreign_files import OWN_NAMES
from finetune_trainer.output.record import RECORD_NAME

_JOB_ONLY_PATHS = re.compile(rf"\.attempts/\d+\.json|\.work/\w+/(\.?{ENTRY_NAME}.*|[^/]+/\.?[0-9a-f]{{40}}.*)")
"""The paths that only a job creates: a lease, a cache entry or a model downloaded from the hub."""


class Item(NamedTuple):
    path: str
    """The path, relative to the folder that was listed."""
    kind: Literal["file", "folder", "link"]
    """The type of entry. Anything that is neither a regular file nor a folder counts as a link."""
    size: int
    stamp: str
    """A value that changes whenever the file is written."""


def children(folder: UPath) -> list[Item]:
    """Returns the folder's entries, sorted by name. A folder that does not exist has none."""
    try:
        return sorted(_local_children(folder) if is_local(folder) else _stored_children(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def child_names(folder: UPath) -> list[str]:
    return [item.path for item in children(folder)]


def output_items(output: UPath) -> Iterator[Item]:
    """Yields everything under the trainer's top-level names, each folder after its content.

    A user's own folder is yielded, but not entered.
    """
    for item in children(output):
        yield from _with_content(output, item) if item.path in OWN_NAMES else [item]


def marker_of(output: UPath) -> str | None:
    """Returns a file which shows that the folder is an output, or None.

    That is usually run.json, but a job that never reached training has left only hidden files.
    """
    top = children(output)
    if record := next((item for item in top if item.path == RECORD_NAME), None):
        return RECORD_NAME if record.kind == "file" else None
    hidden = (item for item in top if item.path in (ATTEMPTS_FOLDER, WORK_FOLDER))
    files = (item.path for folder in hidden for item in _with_content(output, folder) if item.kind == "file")
    return next(filter(_JOB_ONLY_PATHS.fullmatch, files), None)


def _with_content(output: UPath, item: Item) -> Iterator[Item]:
    if item.kind == "folder":
        for child in children(output / item.path):
            yield from _with_content(output, child._replace(path=f"{item.path}/{child.path}"))
    yield item


def _local_children(folder: UPath) -> Iterator[Item]:
    with os.scandir(folder.path) as entries:
        for entry in entries:
            try:
                status = entry.stat(follow_symlinks=False)
            except FileNotFoundError:
                continue  # A running job has just moved or removed it.
            if stat.S_ISDIR(status.st_mode):
                yield Item(entry.name, "folder", 0, "")
            else:
                stamp = f"{status.st_mtime_ns} {status.st_ctime_ns}"
                yield Item(entry.name, "file" if stat.S_ISREG(status.st_mode) else "link", status.st_size, stamp)


def _stored_children(folder: UPath) -> Iterator[Item]:
    prefix = folder.path.rstrip("/") + "/"
    for info in folder.fs.ls(prefix, detail=True):
        name = info["name"].removeprefix(prefix)
        if not (info["name"].startswith(prefix) and is_confined(name)):
            continue  # Some tools store an empty object for the folder itself.
        if info["type"] == "directory":
            yield Item(name, "folder", 0, "")
        else:
            yield Item(name, "file", info["size"], info["ETag"])
