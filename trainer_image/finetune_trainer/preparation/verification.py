"""Checks that a folder of tokenized examples still holds what was written into it."""

from pydantic import ValidationError
from upath import UPath

from finetune_trainer.base.storage.entries import is_complete, listed_hashes, local_copy, sha256_of
from finetune_trainer.output.migrations import work_format_1


def examples_are_intact(entry: UPath) -> bool:
    if not is_complete(entry):
        return False
    folder = local_copy(entry)
    try:
        if hashes := listed_hashes(folder):
            return all(sha256_of(UPath(folder / name)) == listed for name, listed in hashes.items())
        return work_format_1.matches_data_hash(folder)
    except (FileNotFoundError, EOFError, ValueError, ValidationError):
        return False
