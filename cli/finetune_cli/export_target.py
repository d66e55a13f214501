"""The target folder of `finetune export`. Files left by a killed export do not block the next one."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from upath import UPath

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_client.files.copying import Place
from finetune_client.files.leftovers import CONFIGS, is_model_file
from finetune_trainer.base.storage.entries import sha256_of
from finetune_trainer.data.sources.known_files import is_known

_PREFIX = ".finetune-"
_DRAFT = re.compile(r"\.finetune-\w+|\.[0-9a-f]{32}\.partial")
"""The names of temporary entries: an export's scratch folder, or a file that is being copied."""
_IN_SCRATCH = re.compile(r"lock|model|work-\w+")


@contextmanager
def scratch_folder(parent: Path | None) -> Iterator[Path]:
    """Yields a scratch folder that is locked while in use, after removing abandoned ones.

    The system releases the lock of a killed process, so a folder whose lock is free has been abandoned.
    """
    for other in (parent or Path(tempfile.gettempdir())).glob(f"{_PREFIX}*"):
        with suppress(Timeout, PermissionError, FileNotFoundError):  # It is in use, another user's, or just gone.
            _remove_if_abandoned(other)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent) as scratch, FileLock(Path(scratch, "lock")):
        yield Path(scratch)


def _remove_if_abandoned(folder: Path) -> None:
    names = [file.name for file in folder.iterdir()] if folder.is_dir() and not folder.is_symlink() else []
    # An export takes its lock before it writes anything else.
    if set(names) - {"lock"} and all(map(_IN_SCRATCH.fullmatch, names)):
        with FileLock(folder / "lock", blocking=False):
            shutil.rmtree(folder, ignore_errors=True)


def require_empty_target(target: Place, draft: Path | None = None) -> None:
    """Raises JobError unless the target is new, is empty, or holds an interrupted copy of this same export.

    An interrupted copy has no config, because that is written last. Without a `draft` to compare with, only the names
    of the target's files are checked.
    """
    entry = target.folder.entry(target.path)
    if entry is None:
        return
    names = _names_in(target) if entry.kind == "directory" else None
    if names is None or any(name in CONFIGS for name in names):
        is_usable = False
    elif draft:
        is_usable = all(_is_part_of(target / name, draft / name) for name in names)
    else:
        is_usable = all(is_model_file(name) or is_known(name) or name.endswith((".py", "README.md")) for name in names)
    if not is_usable:
        raise JobError(Reason.OUTPUT_CONFLICT, f"{target.address} is not empty; name a new folder", "--to")


def move_into(draft: Path, target: Path) -> None:
    """Moves the draft's files into the target. The config goes last, so that no library loads a partial folder."""
    for file in sorted(filter(Path.is_file, draft.rglob("*")), key=lambda file: file.name in CONFIGS):
        moved = target / file.relative_to(draft)
        moved.parent.mkdir(parents=True, exist_ok=True)
        file.replace(moved)


def _names_in(folder: Place) -> list[str]:
    return [child.name for child in folder.folder.children(folder.path) if not _DRAFT.fullmatch(child.name)]


def _is_part_of(place: Place, exported: Path) -> bool:
    entry = place.folder.entry(place.path)
    if entry and entry.kind == "directory":
        return exported.is_dir() and all(_is_part_of(place / name, exported / name) for name in _names_in(place))
    return bool(entry) and exported.is_file() and place.folder.sha256(place.path) == sha256_of(UPath(exported))
