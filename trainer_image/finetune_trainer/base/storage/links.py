"""Finds symbolic links that lead out of an untrusted folder, and so could expose the reader's own files."""

import os
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from upath import UPath

from finetune_trainer.base.storage.locations import POD_PROTOCOL, is_local

WANDB_LOG_LINK = "debug-core.log"
"""A link that an offline Weights & Biases run makes to a cache on the training machine. It is never opened."""


class _Child(NamedTuple):
    name: str
    is_folder: bool
    real_path: str


def stays_inside(real_path: str, real_folder: str) -> bool:
    """Returns whether a resolved path is inside the folder, or is a blob that the folder may link to.

    A snapshot in the Hub cache consists of links to the blobs of its repository, or of the whole cache.
    """
    path, folder = PurePosixPath(real_path), PurePosixPath(real_folder)
    repositories = [parent.parent for parent in folder.parents if parent.name == "snapshots"]
    blobs = [holder / "blobs" for repository in repositories for holder in (repository, repository.parent)]
    return any(path.is_relative_to(place) for place in (folder, *blobs))


def link_leading_out(folder: UPath, names: Collection[str]) -> str | None:
    """Returns the first link that points outside the folder, searching the entries `names` recursively."""
    if not (is_local(folder) or folder.protocol == POD_PROTOCOL) or not folder.is_dir():
        return None
    root = os.path.realpath(folder.path) if is_local(folder) else folder.fs.info(folder.path)["real_path"]
    pending, seen = [("", root)], set()
    while pending:
        prefix, real_folder = pending.pop()
        for child in _children(folder / prefix, real_folder):
            if child.name == WANDB_LOG_LINK or not (prefix or child.name in names):
                continue
            if not stays_inside(child.real_path, root):
                return prefix + child.name
            if child.is_folder and child.real_path not in seen:
                seen.add(child.real_path)
                pending.append((f"{prefix}{child.name}/", child.real_path))
    return None


def _children(folder: UPath, real_folder: str) -> Iterator[_Child]:
    """Lists a folder's entries. Local regular files are skipped, because a cache may hold very many."""
    try:
        if not is_local(folder):
            for info in folder.fs.ls(folder.path, detail=True):
                yield _Child(info["name"].rpartition("/")[2], info["type"] == "directory", info["real_path"])
            return
        for entry in list(os.scandir(folder.path)):
            if entry.is_symlink():
                yield _Child(entry.name, os.path.isdir(entry.path), os.path.realpath(entry.path))  # noqa: PTH112
            elif entry.is_dir():
                yield _Child(entry.name, True, f"{real_folder}/{entry.name}")
    except (FileNotFoundError, PermissionError):
        return  # A running job has removed the folder, or this user cannot read it, so it exposes nothing.
