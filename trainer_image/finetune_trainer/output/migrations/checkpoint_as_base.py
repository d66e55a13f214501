"""Finds the base of a run whose run.json names a checkpoint as that base, and not the model that was made from it."""

from collections.abc import Iterable

from upath import UPath

from finetune_trainer.base.storage.entries import is_complete
from finetune_trainer.data.sources.expected_base import ExpectedBase
from finetune_trainer.data.sources.model_files import ADAPTER_CONFIG
from finetune_trainer.data.sources.model_folder import ModelFolder


def find_base_by_content(output: UPath, paths: Iterable[str], expected: ExpectedBase) -> str | None:
    """Returns the first of the output's `paths` that holds the expected model."""
    for path in paths:
        entry = output / path
        is_whole_model = is_complete(entry) and not (entry / ADAPTER_CONFIG).exists()
        if is_whole_model and expected.compare(ModelFolder(entry, trust_code=False))[0] is None:
            return path
    return None
