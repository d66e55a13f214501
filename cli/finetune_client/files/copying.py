"""Copies a file or a folder. Each file appears under its name only when it is whole, and has the source's hash."""

import hashlib
import logging
import posixpath
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from finetune_api.errors import JobError
from finetune_api.manifest_errors import invalid
from finetune_api.paths import is_confined
from finetune_api.reasons import Reason
from finetune_client.files.access import FileAccess
from finetune_client.files.folder import CHUNK_BYTES, Entry, Folder
from finetune_client.files.leftovers import CONFIGS, is_model, is_model_file, run_identity
from finetune_trainer.base.storage.links import WANDB_LOG_LINK, stays_inside
from finetune_trainer.base.storage.locations import WORK_FOLDER
from finetune_trainer.output.attempts import ATTEMPTS_FOLDER

logger = logging.getLogger(__name__)

MAX_FILES = 100_000
_REPLACED = ".replaced"
_NOT_COPIED = (WORK_FOLDER, ATTEMPTS_FOLDER, _REPLACED, WANDB_LOG_LINK, "lost+found")
"""The entries that are not copied.

An output or a model does not need the first four, and only root may read lost+found.
"""
_RECORD = "run.json"
_RESULTS = ("model", "merged", "prompts.npz")


@dataclass(frozen=True)
class Place:
    folder: Folder
    path: str
    address: str
    """The address as the user wrote it, for messages."""

    def __truediv__(self, name: str) -> "Place":
        return Place(self.folder, posixpath.join(self.path, name), posixpath.join(self.address, name))


class FileCopy(NamedTuple):
    source: Place
    target: Place
    size: int
    is_needed: bool
    """False if the target has the same content already."""


class CopyPlan(NamedTuple):
    copies: list[FileCopy]
    leftovers: list[tuple[Place, str]]
    """The files that belong only to a model that is being replaced, each as (model folder in the target, name)."""
    old_configs: list[Place]
    """The config files of the models that are being replaced.

    They are deleted first, and the new ones are copied last.
    """


def begin_copy(access: FileAccess, source: str, target: str, *, overwrite: bool) -> list[FileCopy]:
    """Plans a copy between two addresses and makes room for it. Each file that is needed then goes to `copy_file`."""
    origin = Place(*access.locate(source), source)
    require(origin)  # Check the source first, so that a mistyped local path fails without waiting for a pod.
    plan = plan_copy(origin, Place(*access.locate(target, writable=True), target), overwrite=overwrite)
    for file, kept in move_old_model_aside(plan):
        logger.info("%s belonged to the model that is replaced, and is now %s", file.address, kept.address)
    return plan.copies


def require(place: Place) -> Entry:
    entry = place.folder.entry(place.path)
    if entry is None:
        raise invalid(f"{place.address} does not exist{_sibling_hint(place)}")
    return entry


def plan_copy(source: Place, target: Place, *, overwrite: bool) -> CopyPlan:
    """Plans a copy, and refuses one that would lose a file or follow a link out of its folder. Nothing is written.

    The target is the path of the copy. The copy goes inside the target instead if that ends in / or ., or if the source
    is a file and the target is a folder.
    """
    entry, existing = require(source), target.folder.entry(target.path)
    is_file_into_folder = entry.kind != "directory" and existing is not None and existing.kind == "directory"
    named_target = target
    if is_file_into_folder or posixpath.basename(target.address) in ("", ".", ".."):
        target /= posixpath.basename(source.path) or _checked_name(source, entry)
    planner = _Planner(symlink_boundary(source), symlink_boundary(named_target), overwrite=overwrite)
    planner.add(source, entry, target)
    if not planner.plan.copies:
        raise invalid(f"{source.address} holds no files")
    return planner.plan


def move_old_model_aside(plan: CopyPlan) -> list[tuple[Place, Place]]:
    """Deletes the old configs and moves the leftovers aside. Call it before the first file is copied.

    Returns each leftover with the place that it was moved to.
    """
    for config in plan.old_configs:
        config.folder.remove_file(config.path)
    kept_in = f"{_REPLACED}/{uuid.uuid4().hex[:8]}"
    moves = [(model / name, model / kept_in / name) for model, name in plan.leftovers]
    for file, kept in moves:
        file.folder.move_file(file.path, kept.path)
    return moves


def copy_file(copy: FileCopy, on_progress: Callable[[int], object]) -> str:
    """Copies one file, verifies the copy, and returns its SHA-256."""
    source, target = copy.source, copy.target
    digest = hashlib.sha256()
    try:
        target.folder.begin(target.path)
        for start in range(0, copy.size, CHUNK_BYTES):
            chunk = source.folder.read(source.path, start, min(start + CHUNK_BYTES, copy.size))
            digest.update(chunk)
            target.folder.append(chunk)
            on_progress(len(chunk))
        if source.folder.sha256(source.path) != digest.hexdigest():
            raise JobError(Reason.FILES_CHANGED, f"{source.address} changed while it was copied; copy it again")
        if not target.folder.commit(digest.hexdigest()):
            raise JobError(
                Reason.STORAGE_UNAVAILABLE, f"{target.address} does not match the source's SHA-256; copy it again"
            )
    finally:
        target.folder.discard()
    return digest.hexdigest()


class _Planner:
    def __init__(self, source_boundary: Entry | None, target_boundary: Entry | None, *, overwrite: bool) -> None:
        self.plan = CopyPlan([], [], [])
        self._source_boundary = source_boundary
        self._target_boundary = target_boundary
        self._overwrite = overwrite

    def add(self, source: Place, entry: Entry, target: Place) -> None:
        existing = target.folder.entry(target.path)
        if entry.kind == "other":
            raise invalid(f"{source.address} is neither a file nor a folder, nor a link to one; remove it")
        require_inside(source, entry, self._source_boundary)
        if existing and existing.kind != entry.kind:
            message = f"{source.address} is a {entry.kind}, and {target.address} is not; choose another target"
            raise JobError(Reason.OUTPUT_CONFLICT, message)
        if entry.kind == "directory":
            # A link to a file is itself replaced, but a copy into a linked folder would write wherever the link leads.
            if existing:
                require_inside(target, existing, self._target_boundary)
            self._add_folder(source, target, exists=existing is not None)
            return
        is_same = existing is not None and existing.size == entry.size and _have_same_hash(source, target)
        if existing and not is_same and not self._overwrite:
            message = f"{target.address} exists, with other content; choose another target, or pass --overwrite"
            raise JobError(Reason.OUTPUT_CONFLICT, message)
        self.plan.copies.append(FileCopy(source, target, entry.size, is_needed=not is_same))
        if len(self.plan.copies) > MAX_FILES:
            raise invalid(f"the source holds more than {MAX_FILES:,} files; copy a part, or an archive")

    def _add_folder(self, source: Place, target: Place, *, exists: bool) -> None:
        children = {_checked_name(source, child): child for child in source.folder.children(source.path)}
        present = _names_in(target) if exists else []
        first = len(self.plan.copies)
        for name in sorted(children.keys() - set(_NOT_COPIED), key=lambda name: (name in CONFIGS, name)):
            self.add(source / name, children[name], target / name)
        if is_model(children):
            self._replace_model(target, present, first)
        if _RECORD in children and _RECORD in present:
            _refuse_two_runs(source, target)

    def _replace_model(self, target: Place, present: list[str], first: int) -> None:
        """Plans the removal of what an older model left in the target folder.

        `first` is the index of the folder's first file in the plan's copies. The folder's config is copied last.
        """
        copies = self.plan.copies
        copied = {copy.target.path for copy in copies[first:]}
        loaded = [file for name in filter(is_model_file, present) for file in self._files_at(target, name)]
        leftovers = [name for name in loaded if (target / name).path not in copied]
        if leftovers and not self._overwrite:
            problem = f"{(target / leftovers[0]).address} belongs to another model, and would be loaded with the copy"
            raise JobError(Reason.OUTPUT_CONFLICT, f"{problem}; choose another target, or pass --overwrite")
        self.plan.leftovers.extend((target, name) for name in leftovers)
        if self._overwrite and any(copy.is_needed for copy in copies[first:]):
            # Without its config, a copy that is cut off does not load as half the old model and half the new.
            old = [target / name for name in CONFIGS if name in present and name not in leftovers]
            self.plan.old_configs.extend(old)
            copies[first:] = [copy._replace(is_needed=True) if copy.target in old else copy for copy in copies[first:]]

    def _files_at(self, model: Place, name: str) -> list[str]:
        entry = model.folder.entry((model / name).path)
        if entry is None or entry.kind != "directory":
            return [name]
        require_inside(model / name, entry, self._target_boundary)
        return [f"{name}/{inner}" for inner in _names_in(model / name) if inner.endswith(".jinja")]


def symlink_boundary(place: Place) -> Entry | None:
    """Returns the folder that no symlink may leave: the output that contains the place, or else the place itself.

    A user may name a symlink of their own, but a link such as `model` in someone else's output cannot be trusted.
    """
    parent = place.path
    while parent not in ("", "/"):
        parent = posixpath.dirname(parent)
        if all(place.folder.entry(posixpath.join(parent, name)) for name in (_RECORD, "metrics.jsonl")):
            return place.folder.entry(parent)
    return place.folder.entry(place.path)


def require_inside(place: Place, entry: Entry, boundary: Entry | None) -> None:
    if boundary and entry.real_path and not stays_inside(entry.real_path, boundary.real_path):
        problem = f"{place.address} leads through a link to {entry.real_path}, outside its folder"
        raise invalid(f"{problem}; delete the link or replace it with a copy, and copy that path by its own name")


def _checked_name(folder: Place, child: Entry) -> str:
    """Returns an entry's name after checking it for path traversal. A listing from a pod or S3 can hold any name."""
    if "/" in child.name or not is_confined(child.name):
        raise invalid(f"{folder.address} lists {child.name!r}, which is not a name inside it; remove that entry")
    return child.name


def _names_in(place: Place) -> list[str]:
    return [_checked_name(place, child) for child in place.folder.children(place.path)]


def _refuse_two_runs(source: Place, target: Place) -> None:
    """Refuses a copy that would leave another run's results or checkpoints in the target.

    Under the new run.json, they would be resumed, exported and served as if they were this run's.
    """
    records = (place.folder.read((place / _RECORD).path, 0, None) for place in (source, target))
    new, old = map(run_identity, records)
    if new == old:
        return
    left = [name for name in _RESULTS if name in _names_in(target) and name not in _names_in(source)]
    steps = set(_names_in(target / "checkpoints")).difference(_names_in(source / "checkpoints"))
    if left := left + [f"checkpoints/{name}" for name in sorted(steps)]:
        problem = f"{target.address} is the output of another run, whose {left[0]} would be taken for this one's"
        raise JobError(Reason.OUTPUT_CONFLICT, f"{problem}; choose another target, or delete that output first")


def _have_same_hash(first: Place, second: Place) -> bool:
    return first.folder.sha256(first.path) == second.folder.sha256(second.path)


def _sibling_hint(missing: Place) -> str:
    parent = posixpath.dirname(missing.path)
    names = [entry.name for entry in missing.folder.children(parent) if not entry.name.startswith(".")]
    return f"; beside it are {', '.join(names):.300}" if names else ""
