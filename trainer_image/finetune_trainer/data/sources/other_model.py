"""A teacher or a reward model: as run.json identifies it, as preparation stores it, and as a rank opens it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from finetune_api.base import ApiModel
from finetune_api.named_models import errors_about
from finetune_api.paths import ConfinedPath
from finetune_trainer.data.sources.model_identity import KnownFiles, KnownModel, first_difference


class ModelIdentity(ApiModel):
    """What a model holds, wherever it is stored."""

    files: KnownFiles
    """The files of the whole model, which for an adapter is its base."""
    adapter_hash: str | None = None
    tokenizer_hash: str | None = None
    """The hash of the tokenizer and the chat template, for a model that reads text with its own."""
    uri: str
    """The address that the spec gave. Like the next two fields, it is not compared, so that a model may move."""
    revision: str
    commits: dict[str, ConfinedPath] = {}
    """The commit of each hf:// address when the spec named `revision`. A resumed run fetches the same commits."""

    def difference_from(self, other: "ModelIdentity") -> str | None:
        """Names the first part in which the two models differ, or returns None if they are the same."""
        if self.adapter_hash != other.adapter_hash:
            return "adapter"
        if name := first_difference(self.files, other.files):
            return name
        return None if self.tokenizer_hash == other.tokenizer_hash else "tokenizer or chat template"


class StoredModel(ApiModel):
    """Where preparation has left a model. The addresses are those that the job's pods see."""

    identity: ModelIdentity
    folder: str
    adapter_folder: str | None = None
    vocabulary_size: int | None = None
    """The size to which the embedding must be resized before the adapter is applied, or None if it keeps its size."""


@dataclass(frozen=True)
class OpenedModel:
    field: str
    """The path of the spec field that names the model."""
    stored: StoredModel
    known: KnownModel
    model_dir: Path
    """The local folder with the whole model's config and weights."""
    adapter_dir: Path | None
    """The local folder of its adapter, with the config and the tokenizer that go with that."""

    @property
    def config_dir(self) -> Path:
        return self.adapter_dir or self.model_dir

    def ensure_unchanged(self) -> None:
        with errors_about(self.field):
            self.known.ensure_unchanged()

    @cached_property
    def identity(self) -> ModelIdentity:
        """The identity with every file's SHA-256. For a model on S3, this reads the local copy."""
        return self.stored.identity.model_copy(update={"files": self.known.with_all_hashes(self.model_dir)})
