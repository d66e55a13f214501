"""Defines a checkpoint's export.json: all that an export needs besides the weights and the base's folder."""

from typing import Any, Literal

from pydantic import ConfigDict, Field, ValidationError, field_validator
from upath import UPath

from finetune_api.base import ApiModel
from finetune_api.paths import ConfinedPath
from finetune_api.spec.hardware import Precision
from finetune_api.spec.training import LoraSpec
from finetune_trainer.data.sources.known_files import is_settings_file
from finetune_trainer.output.checkpoints.catalog import malformed_checkpoint
from finetune_trainer.output.files import read_if_present

RECIPE_NAME = "export.json"


class ExportRecipe(ApiModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    format_version: Literal[1] = 1
    precision: Precision
    lora: LoraSpec | None
    """The LoRA settings of the run. The names of the checkpoint's tensors say which layers it adapts."""
    token_ids: list[int]
    """The tokens whose embedding and head rows LoRA trains."""
    vocabulary_size: int | None
    """The size of the vocabulary if it was resized, and otherwise None."""
    changes_towers: bool = False
    """Whether the adapter that the run started from changed a tower, which no checkpoint holds."""
    frozen: list[str] = Field(default=[], exclude_if=lambda names: not names)
    """The names of the parameters that training.freeze matched, which no checkpoint holds."""
    has_own_head: bool | None = Field(default=None, exclude_if=lambda value: value is None)
    """Whether the head is apart from the embedding. If this is None, the checkpoint's tensors show it."""
    config_patch: dict[str, Any] = Field(default={}, exclude_if=lambda patch: not patch)
    """The values that overrides have changed in the config, which an adapter stores in a file of their own."""
    serving_note: str | None
    changed_files: dict[ConfinedPath, bytes | None]
    """The files besides the weights that differ from the base's. None marks a file that the export leaves out."""

    @field_validator("changed_files")
    @classmethod
    def _holds_only_settings(cls, files: dict[str, bytes | None]) -> dict[str, bytes | None]:
        """Allows only settings files, so that a checkpoint cannot bring code into an export or replace the weights."""
        for name, content in files.items():
            if content is not None and not is_settings_file(name):
                raise ValueError(f"{name!r} is not a file that training changes")
        return files

    def applied_to(self, files_of_base: dict[str, bytes]) -> dict[str, bytes]:
        files = files_of_base | self.changed_files
        return {name: content for name, content in files.items() if content is not None}


def read_recipe(checkpoint: UPath) -> ExportRecipe | None:
    """Returns None for a checkpoint without the file, which only one of format 1 can be."""
    content = read_if_present(checkpoint / RECIPE_NAME)
    try:
        return ExportRecipe.model_validate_json(content) if content else None
    except ValidationError as error:
        raise malformed_checkpoint(checkpoint / RECIPE_NAME, error) from error
