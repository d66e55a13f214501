"""The files that a dataset's address stands for: one file, a folder or a glob, on a volume, S3 or the hub."""

import glob
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from fsspec.utils import glob_translate
from upath import UPath

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.uris import parse_uri
from finetune_trainer.base.storage.entries import content_key, ensure_entry
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.locations import is_local, resolve, runs_on_users_machine, work_folder
from finetune_trainer.data.readers.formats import FORMATS, format_of
from finetune_trainer.data.sources.hub import Repository

_GLOB = re.compile(r"[*?\[]")
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")
_METADATA_FILE = re.compile(r"(readme|licen[cs]e|notice)(\.(md|txt|rst))?|(dataset_infos?|dataset_dict|state)\.json")


@dataclass(frozen=True)
class DataFile:
    path: UPath
    name: str
    """The name that messages use for it."""
    field: str
    """The field of the spec that names it."""


def find_data_files(uri: str, field: str, assignment: Assignment, warn: Callable[[str], object]) -> list[DataFile]:
    """In the order of their names. `warn` is called for files that are skipped."""
    if parse_uri(uri).scheme == "hf":
        return _from_hub(uri, field, assignment, warn)
    path = resolve(uri, assignment)
    with named_storage_errors(field):
        if path.is_file():
            return [DataFile(path, path.name, field)]
        folder = path
        while _GLOB.search(folder.path) and not folder.is_dir():
            folder = folder.parent
        prefix = folder.path.rstrip("/") + "/"
        pattern = path.path.removeprefix(prefix) if folder != path else ""
        depth = None if not pattern or "**" in pattern else pattern.count("/") + 1
        listed = _files_under(folder, depth) if folder.is_dir() else []
        names = _select([key.removeprefix(prefix) for key in listed], pattern, uri, field, warn)
    return [DataFile(folder / name, name, field) for name in names]


def _files_under(folder: UPath, depth: int | None) -> list[str]:
    if not is_local(folder):
        return list(folder.fs.find(folder.path, maxdepth=depth))
    # fsspec's `find` would silently skip folders that are symbolic links.
    pattern = "**" if depth is None else "/".join(["*"] * depth)
    names = glob.glob(pattern, root_dir=folder.path, recursive=True)  # noqa: PTH207
    return [(folder / name).path for name in names if not (folder / name).is_dir()]


def _from_hub(uri: str, field: str, assignment: Assignment, warn: Callable[[str], object]) -> list[DataFile]:
    address = re.fullmatch(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?/?(.*)", uri)
    if address is None:
        raise JobError(Reason.INVALID_SPEC, "write hf://datasets/owner/name[@revision][/path or glob]", field)
    repository, revision, inside = address.groups()
    snapshot = Repository(repository, "dataset", field).snapshot(revision or "main")
    if inside in snapshot.files:
        names = [inside]
    elif _GLOB.search(inside):
        names = _select(snapshot.files, inside, uri, field, warn)
    else:
        prefix = f"{inside.rstrip('/')}/" if inside else ""
        under = [name.removeprefix(prefix) for name in snapshot.files if name.startswith(prefix)]
        names = [prefix + name for name in _select(under, "", uri, field, warn)]
    if runs_on_users_machine(assignment):
        return [DataFile(UPath(path), name, field) for path, name in zip(snapshot.download(names), names, strict=True)]
    entry = work_folder(assignment) / "downloads" / content_key(repository, snapshot.commit, names)

    def download(folder: Path) -> None:
        snapshot.download(names, folder)

    with named_storage_errors("spec.output.uri", writing=True):
        ensure_entry(entry, download)
    return [DataFile(entry / name, name, field) for name in names]


def _select(names: Sequence[str], pattern: str, uri: str, field: str, warn: Callable[[str], object]) -> list[str]:
    visible = sorted(name for name in names if not any(part.startswith((".", "_", "~$")) for part in name.split("/")))
    if pattern:
        visible = [name for name in visible if re.match(glob_translate(pattern), name)]
    chosen = [name for name in visible if format_of(name) and not _is_metadata(name)]
    if not visible:
        raise JobError(Reason.DATASET_NOT_FOUND, f"found no file at {uri}", field)
    if not chosen:
        message = f"{uri} holds {', '.join(visible[:3])}, but no file that ends in {', '.join(FORMATS)}"
        raise JobError(Reason.DATASET_NOT_FOUND, message, field)
    if unknown := [name for name in visible if not format_of(name) and not _is_metadata(name)]:
        warn(f"files of unknown format are not read: {len(unknown):,}, such as {unknown[0]}")
    if not pattern:
        _refuse_mixed_splits(chosen, uri, field)
    return chosen


def _is_metadata(name: str) -> bool:
    return bool(_METADATA_FILE.fullmatch(PurePosixPath(name).name.lower()))


def _refuse_mixed_splits(names: list[str], uri: str, field: str) -> None:
    """Training on a whole folder would train on its test set."""
    splits = {match.group(): name for name in reversed(names) if (match := _SPLIT.search(name.lower()))}
    if "train" in splits and len(splits) > 1:
        # This turns the name of a training file into a glob for all of them: data/train-0.parquet into data/train*.
        choice = re.sub(r"(?i)(train)[^/]*$|(train[^/]*/).*", r"\1\2*", splits["train"], count=1)
        message = (
            f"{uri} holds several splits ({', '.join(sorted(splits))}); choose one, as in {uri.rstrip('/')}/{choice}"
        )
        raise JobError(Reason.DATASET_INVALID, message, field)
