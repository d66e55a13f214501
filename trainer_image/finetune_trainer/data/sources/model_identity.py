"""Identifies a model by the SHA-256 of its files, and hashes a file again only when its stamp has changed."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from upath import UPath

from finetune_api.base import ApiModel
from finetune_api.errors import JobError
from finetune_api.paths import ConfinedPath
from finetune_api.reasons import Reason
from finetune_trainer.base.storage.entries import content_key, sha256_of, stamp_of
from finetune_trainer.base.storage.locations import is_local
from finetune_trainer.data.sources.model_files import CONFIG, MODEL_FIELD
from finetune_trainer.data.sources.model_folder import ModelFolder

_PARALLEL_FILES = 8


class KnownFile(ApiModel):
    stamp: str
    """A hash of the file's path, size and times on a volume, and its ETag on S3."""
    sha256: str | None
    """The hash of the content, or None for a file on S3 that has not been downloaded yet."""

    def is_same_as(self, other: "KnownFile") -> bool:
        if self.sha256 and other.sha256:
            return self.sha256 == other.sha256
        return self.stamp == other.stamp


KnownFiles = dict[ConfinedPath, KnownFile]


def identify(model: ModelFolder, earlier: Mapping[str, KnownFile]) -> KnownFiles:
    """Returns the stamp and hash of each of the model's files, reusing the hashes in `earlier`.

    A file whose stamp differs from the one in `earlier` is always read again.
    """

    def identify_file(name: str) -> KnownFile:
        file = model.path / name
        stamp = stamp_of(file)
        if name in earlier:
            return earlier[name] if earlier[name].stamp == stamp else KnownFile(stamp=stamp, sha256=sha256_of(file))
        if name in model.hub_hashes:
            return KnownFile(stamp=stamp, sha256=model.hub_hashes[name])
        return KnownFile(stamp=stamp, sha256=sha256_of(file) if is_local(file) else None)

    names = model.needed_files
    with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
        return dict(zip(names, pool.map(identify_file, names), strict=True))


def first_difference(stored: Mapping[str, KnownFile], found: Mapping[str, KnownFile]) -> str | None:
    """Returns the first config, weight or code file in which the two models differ, or None.

    A missing Python file does not count. Copies of a model leave out the scripts that its code does not import, and a
    model that lacks an imported one cannot be loaded anyway.
    """
    for name in model_defining_files({**stored, **found}):
        if name.endswith(".py") and name not in found:
            continue
        if name not in stored or name not in found or not stored[name].is_same_as(found[name]):
            return name
    return None


def model_hash(files: Mapping[str, KnownFile]) -> str:
    return content_key([(name, files[name].sha256) for name in model_defining_files(files)])


def model_defining_files(files: Mapping[str, KnownFile]) -> list[str]:
    """Returns the files that decide what the model computes: its config, weights and code.

    The tokenizer's files are left out, because the hash of the examples covers their effect.
    """
    return sorted(name for name in files if name == CONFIG or name.endswith((".safetensors", ".py")))


@dataclass(frozen=True)
class KnownModel:
    """A model's folder, and its files as preparation found them."""

    path: UPath
    files: KnownFiles

    def changed_file(self) -> str | None:
        return next((name for name in self.files if self._has_changed(name)), None)

    def ensure_unchanged(self) -> None:
        if name := self.changed_file():
            message = f"the model's {name} changed after it was checked; do not modify its files while a job starts"
            raise JobError(Reason.FILES_CHANGED, message, MODEL_FIELD)

    def with_all_hashes(self, local_copy: Path) -> KnownFiles:
        """Returns the files with any missing SHA-256 computed from `local_copy`.

        ETags differ between stores, so they cannot identify a model that has been moved.
        """

        def with_hash(name: str) -> KnownFile:
            known = self.files[name]
            return known if known.sha256 else KnownFile(stamp=known.stamp, sha256=sha256_of(UPath(local_copy / name)))

        with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
            return dict(zip(self.files, pool.map(with_hash, self.files), strict=True))

    def _has_changed(self, name: str) -> bool:
        known, file = self.files[name], self.path / name
        try:
            return stamp_of(file) != known.stamp and (known.sha256 is None or sha256_of(file) != known.sha256)
        except FileNotFoundError:
            return True
