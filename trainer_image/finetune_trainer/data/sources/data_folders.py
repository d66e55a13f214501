"""Lists and fetches the files of a dataset folder on a volume, on S3 or on the hub."""

import glob
import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol
from urllib.parse import unquote

from upath import UPath

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.uris import parse_uri
from finetune_trainer.base.storage.entries import content_key, ensure_entry
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.locations import is_local, resolve, runs_on_users_machine, work_folder
from finetune_trainer.data.images.files import ImageFolder
from finetune_trainer.data.sources.hub import Repository, Snapshot

PARQUET_BRANCH = "refs/convert/parquet"
"""Where the hub keeps its own Parquet copy of a dataset, with a folder for each subset."""

_GLOB = re.compile(r"[*?\[]")
_HUB_ADDRESS = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/convert/[^/]+|refs/pr/\d+|[^/]+))?/?(.*)")
_OUTPUT_FOLDERS = ("model", "merged", "checkpoints", "tensorboard", "logs")
_OUTPUT_ENTRIES = (*_OUTPUT_FOLDERS, "run.json", "metrics.jsonl", "predictions.jsonl", "report.html")
SAMPLES_NAME = "samples.jsonl"
_SAMPLE_OPENING = b'{"formatVersion":1,"step":'


class DataFolder(Protocol):
    names: list[str]
    """The paths of all files, relative to the folder."""
    prefix: str
    """The folder's path in a hub repository, which messages put before the names of its files."""
    has_subset_folders: bool

    def address(self, name: str) -> str:
        """Returns a canonical address for the file, which is the same whichever URI led to it."""

    def size(self, name: str) -> int: ...

    def fetch(self, names: Sequence[str]) -> list[UPath]: ...

    def images(self, name: str, paths: Collection[str]) -> ImageFolder:
        """Returns the folder that holds the images to which the data file `name` refers by these paths."""


@dataclass(frozen=True)
class Listing:
    """What a URI names: one file in the folder, a glob in it, or else all of it."""

    folder: DataFolder
    file: str | None = None
    pattern: str | None = None


def list_data(uri: str, field: str, assignment: Assignment) -> Listing:
    if parse_uri(uri).scheme == "hf":
        return _list_hub(uri, field, assignment)
    path = resolve(uri, assignment)
    with named_storage_errors(field):
        if path.is_file():
            return Listing(
                _StoredFolder(path.parent, [path.name], _volume(uri, assignment) or path.parent), file=path.name
            )
        folder = path
        while _GLOB.search(folder.path) and not folder.is_dir():
            folder = folder.parent
        pattern = path.path.removeprefix(_as_prefix(folder.path)) if folder != path else None
        depth = None if not pattern or "**" in pattern else pattern.count("/") + 1
        listed = _files_under(folder, depth) if folder.is_dir() else []
        names = [key.removeprefix(_as_prefix(folder.path)) for key in listed]
        names = _without_outputs(names, folder, assignment)
        return Listing(_StoredFolder(folder, names, _volume(uri, assignment) or folder), pattern=pattern)


def _volume(uri: str, assignment: Assignment) -> UPath | None:
    address = parse_uri(uri)
    return None if address.scheme == "path" else resolve(f"{address.scheme}://{address.root}/", assignment)


@dataclass
class _StoredFolder:
    path: UPath
    names: list[str]
    volume: UPath
    prefix: str = ""
    has_subset_folders: bool = False

    def address(self, name: str) -> str:
        return _canonical(self.path / name)

    def size(self, name: str) -> int:
        return (self.path / name).stat().st_size

    def fetch(self, names: Sequence[str]) -> list[UPath]:
        return [self.path / name for name in names]

    def images(self, name: str, paths: Collection[str]) -> ImageFolder:
        directory = (self.path / name).parent.path
        return ImageFolder(self.volume, posixpath.relpath(f"/{directory}", f"/{self.volume.path}"))


@dataclass
class _HubFolder:
    snapshot: Snapshot
    prefix: str
    names: list[str]
    has_subset_folders: bool
    assignment: Assignment

    def address(self, name: str) -> str:
        return f"{self.snapshot.repository.name}@{self.snapshot.commit}/{self.prefix}{name}"

    def size(self, name: str) -> int:
        return self.snapshot.sizes[self.prefix + name]

    def fetch(self, names: Sequence[str]) -> list[UPath]:
        return self._download([self.prefix + name for name in names])

    def images(self, name: str, paths: Collection[str]) -> ImageFolder:
        name = self.prefix + name
        folder = ImageFolder(UPath("/"), posixpath.dirname(name), follows_links=True)
        present = sorted(set(folder.names_of(paths)).intersection(self.snapshot.files))
        # If there is no image to fetch, the data file's path gives the repository's local root.
        first, *_ = self._download(present or [name])
        return replace(folder, root=first.parents[(present or [name])[0].count("/")])

    def _download(self, paths: list[str]) -> list[UPath]:
        snapshot = self.snapshot
        if runs_on_users_machine(self.assignment):
            return [UPath(path) for path in snapshot.download(paths)]
        key = content_key(snapshot.repository.name, snapshot.commit, paths)
        entry = work_folder(self.assignment) / "downloads" / key
        with named_storage_errors("spec.output.uri", writing=True):
            ensure_entry(entry, lambda folder: snapshot.download(paths, folder))
        return [entry / path for path in paths]


def _list_hub(uri: str, field: str, assignment: Assignment) -> Listing:
    address = _HUB_ADDRESS.fullmatch(uri)
    if address is None:
        raise JobError(Reason.INVALID_SPEC, "write hf://datasets/owner/name[@revision][/path or glob]", field)
    repository, written_revision, inside = address.groups()
    revision = PARQUET_BRANCH if written_revision == "~parquet" else unquote(written_revision or "main")
    snapshot = Repository(repository, "dataset", field).snapshot(revision)
    is_file = inside in snapshot.files
    is_glob = not is_file and bool(_GLOB.search(inside))
    prefix = _as_prefix(inside) if inside and not is_file and not is_glob else ""
    names = [name.removeprefix(prefix) for name in snapshot.files if name.startswith(prefix)]
    folder = _HubFolder(snapshot, prefix, names, revision == PARQUET_BRANCH and not inside, assignment)
    return Listing(folder, file=inside if is_file else None, pattern=inside if is_glob else None)


def _files_under(folder: UPath, depth: int | None) -> list[str]:
    if not is_local(folder):
        return list(folder.fs.find(folder.path, maxdepth=depth))
    # fsspec's `find` would silently skip folders that are symbolic links.
    pattern = "**" if depth is None else "/".join(["*"] * depth)
    names = glob.glob(pattern, root_dir=folder.path, recursive=True)  # noqa: PTH207
    return [(folder / name).path for name in names if not (folder / name).is_dir()]


def _without_outputs(names: list[str], folder: UPath, assignment: Assignment) -> list[str]:
    """Leaves out what this job, or an earlier one, has written inside the dataset's folder."""
    listed = set(names)
    records = (name for name in names if Path(name).name == "run.json")
    outputs = {prefix for name in records if f"{(prefix := name.removesuffix('run.json'))}metrics.jsonl" in listed}
    if (own := output_inside(folder, assignment)) is not None:
        outputs.add(own)
    written = tuple(f"{prefix}{entry}/" for prefix in outputs for entry in _OUTPUT_ENTRIES)
    samples = {name for prefix in outputs if (name := prefix + SAMPLES_NAME) in listed and _is_sampled(folder / name)}
    return [name for name in names if name not in samples and not f"{name}/".startswith(written)]


def _is_sampled(file: UPath) -> bool:
    """Tells the trainer's samples.jsonl by its content, because users give that name to their data too."""
    with file.open("rb") as stream:
        return _SAMPLE_OPENING.startswith(stream.read(len(_SAMPLE_OPENING)))


def output_inside(folder: UPath, assignment: Assignment) -> str | None:
    """Returns the job's output as a prefix of names in the folder, or None if the output lies elsewhere."""
    output = parse_uri(assignment.spec.output.uri)
    # `finetune check` writes nothing, so it may run without the output's claim.
    if output.scheme == "pvc" and output.root not in assignment.claims:
        return None
    own, root = _as_prefix(_canonical(resolve(assignment.spec.output.uri, assignment))), _as_prefix(_canonical(folder))
    return own.removeprefix(root) if own.startswith(root) else None


def _canonical(path: UPath) -> str:
    return str(path.resolve() if is_local(path) else path)


def _as_prefix(path: str) -> str:
    return path.rstrip("/") + "/"
