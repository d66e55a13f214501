"""Identifies by its hashes the base model of an adapter or a checkpoint, so that no other base is used with it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import ValidationError
from upath import UPath

from finetune_api.base import ApiModel
from finetune_api.paths import ConfinedPath
from finetune_api.spec.sources import ModelSpec
from finetune_api.uris import DOWNLOADED
from finetune_trainer.base.storage.entries import sha256_of
from finetune_trainer.data.sources import model_files
from finetune_trainer.data.sources.model import peek_model
from finetune_trainer.data.sources.model_files import CONFIG
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.data.sources.model_identity import (
    KnownFile,
    KnownFiles,
    first_difference,
    identify,
    model_defining_files,
)

_NO_STAMP = ""


class _BaseHashes(ApiModel):
    format_version: Literal[1] = 1
    commit: str | None
    sha256: dict[ConfinedPath, str]


@dataclass(frozen=True)
class ExpectedBase:
    commit: str | None
    files: KnownFiles | None
    sampled_hash: str | None = None
    """A hash of samples of the weights, which replaces `files` for runs whose run.json has no file hashes."""

    @classmethod
    def read(cls, file: UPath) -> "ExpectedBase":
        try:
            stored = _BaseHashes.model_validate_json(file.read_bytes())
        except ValidationError as error:
            raise model_files.damaged(file.name, "is damaged, or a newer version wrote it") from error
        return cls(stored.commit, {name: KnownFile(stamp=_NO_STAMP, sha256=own) for name, own in stored.sha256.items()})

    def to_bytes(self) -> bytes:
        files = self.files or {}
        hashes = {name: files[name].sha256 for name in model_defining_files(files)}
        return _BaseHashes.model_validate({"commit": self.commit, "sha256": hashes}).model_dump_json(indent=2).encode()

    def with_stamps_of(self, known: KnownFiles) -> "ExpectedBase":
        """Adopts the stamps of matching files in `known`, so that unchanged files are not hashed again."""
        files = self.files or {}
        same = {name: file for name, file in known.items() if name in files and file.is_same_as(files[name])}
        return replace(self, files=files | same)

    def compare(self, model: ModelFolder) -> tuple[str | None, KnownFiles]:
        """Returns the first file in which the model differs, or None, and the files that were hashed to find out."""
        if self.files is None:
            return None if model.sampled_hash() == self.sampled_hash else "config or weights", {}
        found = identify(model, self.files)
        # A model's Python files are listed only if its code is trusted, which may be true for only one of the two.
        if all(any(name.endswith(".py") for name in files) for files in (self.files, found)):
            return first_difference(self.files, found), found
        return first_difference(_without_code(self.files), _without_code(found)), found

    def difference_without_fetching(self, spec: ModelSpec, claims: Mapping[str, str], max_bytes: float) -> str | None:
        """Returns the first file that differs, without downloading any weights.

        Weights that are larger than `max_bytes`, or that would have to be converted, are not read. Then only the config
        and any hashes that the hub gives are compared.
        """
        is_remote = spec.uri.startswith(DOWNLOADED)
        if is_remote and spec.revision == self.commit:
            return None
        model = peek_model(spec, claims)
        if not (is_remote or model_files.has_pickles(model.files)):
            size = sum((model.path / name).stat().st_size for name in model.weight_files)
            if size <= max_bytes:
                return self.compare(model)[0]
        files, found = self.files or {}, {**model.hub_hashes, CONFIG: sha256_of(model.path / CONFIG)}
        return next(
            (name for name in model_defining_files(files) if name in found and found[name] != files[name].sha256), None
        )


def _without_code(files: KnownFiles) -> KnownFiles:
    return {name: file for name, file in files.items() if not name.endswith(".py")}
