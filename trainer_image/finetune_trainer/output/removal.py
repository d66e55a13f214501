"""Deletes what the trainer wrote to an output, and nothing else.

Every path that is deleted comes from listing the folder. run.json and the manifests only say whether a listed file is
as the trainer left it, so no name in them can lead elsewhere.
"""

import json
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from upath import UPath

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.base.storage.entries import COMPLETE_MARKER, sha256_of
from finetune_trainer.base.storage.locations import WORK_FOLDER, is_local
from finetune_trainer.data.sources.parent import BASE_FOLDER, ENTRY_NAME
from finetune_trainer.output.attempts import ATTEMPTS_FOLDER, REPLACED_FOLDER
from finetune_trainer.output.checkpoints.catalog import (
    CHECKPOINTS_FOLDER,
    MANIFEST_NAME,
    Checkpoint,
    is_checkpoint_file,
    read_manifest,
)
from finetune_trainer.output.contents import (
    Item,
    children,
    marker_of,
    output_items,
)
from finetune_trainer.output.files import Digest, read_if_present
from finetune_trainer.output.foreign_files import OWN_NAMES, RUN_FILES, is_foreign
from finetune_trainer.output.log_files import LOGS_FOLDER, is_log_part
from finetune_trainer.output.ownership import running_job
from finetune_trainer.output.record import RECORD_NAME, RunRecord, read_record

_NOT_OURS = "not written by the trainer"
_CHANGED = "changed since the trainer wrote it"
_UNLISTED = "the run kept no checksum of it"
_LINK = "a link"
_LARGEST_HASHED_SHARD = 2**28
"""The size above which a checkpoint file is recognised by its name and size alone, without being hashed.

Checkpoints can be terabytes, and nobody edits a shard.
"""
_OWN_PATHS = re.compile(
    rf"{re.escape(WORK_FOLDER)}/[^/]+/.+"
    rf"|{re.escape(ATTEMPTS_FOLDER)}/\d+(\.json|\.heartbeat|/.+)"
    rf"|{BASE_FOLDER}/\.{ENTRY_NAME}\.(lock|\w+\.partial/.+)"
    r"|tensorboard/events\.out\.tfevents\.[^/]+"
    r"|wandb/(offline-run-[^/]+/.+|latest-run|debug(-internal)?\.log)",
    re.DOTALL,
)


class RemovalPlan(NamedTuple):
    files: list[Item]
    """The files, in the order in which they are deleted."""
    kept: dict[str, str]
    """The paths that are kept, each with the reason."""
    warnings: list[str]
    """Warnings about work that would be lost because it exists nowhere else."""


def plan_removal(output: UPath, *, only_checkpoints: bool) -> RemovalPlan:
    """Plans a removal without changing anything. It hashes the exported files, to find any that were edited."""
    marker = _require_idle_output(output)
    record = read_record(output)
    classifier, items = _FileClassifier(output, record), list(output_items(output))
    files, kept = [], {}
    for item in items:
        if only_checkpoints and _top(item) != CHECKPOINTS_FOLDER:
            continue
        if item.kind == "folder":
            if _top(item) not in OWN_NAMES:
                kept[f"{item.path}/"] = _NOT_OURS
        elif reason := classifier.reason_to_keep(item):
            kept[item.path] = reason
        else:
            files.append(item)
    files.sort(key=lambda item: _deletion_order(item.path, marker))
    warnings = list(_adapters_on(output, f"{CHECKPOINTS_FOLDER}/" if only_checkpoints else ""))
    if any(_top(item) == CHECKPOINTS_FOLDER for item in files) and not _has_export(record, items):
        warnings.append(
            "this run has no complete export, so its checkpoints are its only result, and it cannot be resumed"
        )
    return RemovalPlan(files, kept, warnings)


def remove_files(output: UPath, files: Sequence[Item], *, only_checkpoints: bool, with_folder: bool) -> None:
    """Carries out a plan. With `with_folder`, the output's own folder goes too if that leaves it empty."""
    marker = _require_idle_output(output)
    items = list(output_items(output))
    present = set(items)
    if changed := next((item for item in files if item not in present), None):
        message = f"{changed.path} has changed since it was listed, so nothing was deleted; run the command again"
        raise JobError(Reason.FILES_CHANGED, message)
    for item in files:
        if item.path != marker:
            _delete(output, item.path)
    tops = {CHECKPOINTS_FOLDER} if only_checkpoints else OWN_NAMES
    folders = [item.path for item in items if item.kind == "folder" and _top(item) in tops]
    _remove_empty(output, folders)
    if any(item.path == marker for item in files):
        _delete(output, marker)
        _remove_empty(output, [*folders, *([""] if with_folder else [])])


def _require_idle_output(output: UPath) -> str:
    if is_local(output) and Path(output.path).is_symlink():
        message = f"it is a link to {Path(output.path).readlink()}, and no link is followed; name that folder itself"
        raise JobError(Reason.INVALID_SPEC, message)
    marker = marker_of(output)
    if marker is None:
        problem = f"it holds no {RECORD_NAME}, so it is not a job's output" if output.exists() else "it does not exist"
        raise JobError(Reason.INVALID_SPEC, f"{problem}; `kubectl finetune ls` lists the outputs in a folder")
    if job := running_job(output):
        raise JobError(Reason.OUTPUT_CONFLICT, f"{job} is still training into it; stop that first")
    return marker


def _top(item: Item) -> str:
    return item.path.partition("/")[0]


def _deletion_order(path: str, marker: str) -> int:
    """Returns a file's sort key for deletion.

    Configs go first, so that a partly deleted model cannot be loaded. Files that identify other files go last, so that
    an interrupted removal can be run again.
    """
    name = posixpath.basename(path)
    if path == marker:
        return 3
    if name in (MANIFEST_NAME, COMPLETE_MARKER) or name.endswith(".heartbeat"):
        return 2
    return 0 if name in ("config.json", "adapter_config.json") else 1


def _delete(output: UPath, path: str) -> None:
    if is_local(output):
        Path(output.path, path).unlink(missing_ok=True)
    else:
        output.fs.rm_file(f"{output.path.rstrip('/')}/{path}")


def _remove_empty(output: UPath, folders: Sequence[str]) -> None:
    if not is_local(output):
        return
    for folder in (Path(output.path, path) for path in folders):
        if folder.is_dir() and not any(folder.iterdir()) and not os.path.ismount(folder):
            folder.rmdir()


def _has_export(record: RunRecord | None, items: Sequence[Item]) -> bool:
    sizes = {item.path: item.size for item in items if item.kind == "file"}
    if record is None or record.export is None:
        return False
    weights = {path: digest for path, digest in record.export.items() if not path.endswith("README.md")}
    return all(sizes.get(path) == digest.size for path, digest in weights.items())


def _adapters_on(output: UPath, prefix: str) -> Iterator[str]:
    """Yields a warning for each neighbouring output with an adapter whose base lies under `prefix` in this output."""
    try:
        neighbours = children(output.parent)
    except PermissionError:
        return
    for item in neighbours:
        try:
            record = read_record(output.parent / item.path) if item.kind == "folder" else None
        except (JobError, OSError):
            continue  # It is not an output that this user could use.
        if record and "lora" in record.spec and item.path != output.name:
            base = posixpath.relpath(record.base_address, record.spec["output"]["uri"])
            if f"{base}/".startswith(f"../{output.name}/{prefix}"):
                yield f"the adapter in {item.path} has its base here, and cannot be loaded without that"


class _FileClassifier:
    """Tells the trainer's files from those that a user has added or edited."""

    def __init__(self, output: UPath, record: RunRecord | None) -> None:
        self._output = output
        self._record = record
        self._manifest = cache(lambda checkpoint: read_manifest(output, checkpoint))
        self._entry_hashes = cache(self._read_entry_hashes)

    def reason_to_keep(self, item: Item) -> str | None:
        if _OWN_PATHS.fullmatch(item.path):
            return None
        if item.kind == "link":
            return _LINK
        top, _, inside = item.path.partition("/")
        folder, _, name = inside.partition("/")
        if item.path in RUN_FILES:
            return None if self._record and not is_foreign(self._output / item.path) else _NOT_OURS
        if top == LOGS_FOLDER and is_log_part(inside):
            return None
        if top in ("model", "merged"):
            export = self._record.export if self._record else None
            return _UNLISTED if export is None else self._compared(item, export.get(item.path))
        if top == CHECKPOINTS_FOLDER and (checkpoint := Checkpoint.named(folder)):
            return self._of_checkpoint(item, checkpoint, name)
        if top == BASE_FOLDER and re.fullmatch(ENTRY_NAME, folder):
            return self._of_entry(item, folder, name)
        return _UNLISTED if top in (REPLACED_FOLDER, "unverified") else _NOT_OURS

    def _of_checkpoint(self, item: Item, checkpoint: Checkpoint, name: str) -> str | None:
        if name == MANIFEST_NAME:
            return None
        manifest = self._manifest(checkpoint)
        if manifest is None:  # Its save was cut off.
            return None if is_checkpoint_file(name) else _NOT_OURS
        digest = manifest.files.get(name)
        if digest and item.size == digest.size > _LARGEST_HASHED_SHARD:
            return None
        return self._compared(item, digest)

    def _of_entry(self, item: Item, entry: str, name: str) -> str | None:
        hashes = self._entry_hashes(entry)
        if not hashes:
            return _UNLISTED
        if name == COMPLETE_MARKER:
            return None
        return self._compared(item, Digest(size=item.size, sha256=hashes[name]) if name in hashes else None)

    def _read_entry_hashes(self, entry: str) -> dict[str, str]:
        try:
            return dict(json.loads(read_if_present(self._output / BASE_FOLDER / entry / COMPLETE_MARKER) or b"{}"))
        except (TypeError, ValueError):
            return {}

    def _compared(self, item: Item, digest: Digest | None) -> str | None:
        if digest is None:
            return _NOT_OURS
        is_same = item.size == digest.size and sha256_of(self._output / item.path) == digest.sha256
        return None if is_same else _CHANGED
