"""Finds an output's own copies of the base or adapter that its run started from, even if the output has moved."""

import re
from dataclasses import dataclass

from upath import UPath

from finetune_trainer.base.storage.entries import is_complete
from finetune_trainer.base.storage.locations import WORK_FOLDER
from finetune_trainer.data.sources.expected_base import ExpectedBase
from finetune_trainer.data.sources.parent import BASE_FOLDER, ENTRY_NAME, PARENTS_FOLDER
from finetune_trainer.output.checkpoints.catalog import Checkpoint
from finetune_trainer.output.files import list_names
from finetune_trainer.output.migrations.checkpoint_as_base import find_base_by_content

CACHE_FOLDER = f"{WORK_FOLDER}/{PARENTS_FOLDER}"
"""The folder for copies that preparation needs only temporarily. In an output without base/, it has the only copies."""
_FOLDERS = (BASE_FOLDER, CACHE_FOLDER)
_ADDRESS = re.compile(rf".*/({'|'.join(map(re.escape, _FOLDERS))})/(?P<name>{ENTRY_NAME})/*")


def copy_name(uri: str) -> str | None:
    """Returns the entry's name if the address points at such a copy in any output, and otherwise None."""
    match = _ADDRESS.fullmatch(uri)
    return match["name"] if match else None


@dataclass(frozen=True)
class OwnCopies:
    """Each method returns a path inside the output, or None if the output has no such copy."""

    output: UPath

    def named(self, name: str | None) -> str | None:
        paths = [f"{folder}/{name}" for folder in _FOLDERS] if name else []
        return next((path for path in paths if is_complete(self.output / path)), None)

    def of_base(self, base_uri: str, expected: ExpectedBase | None) -> str | None:
        """Finds the copy of the base. `base_uri` is the address that run.json or the adapter's config gives for it."""
        if not (expected and Checkpoint.named(base_uri.rstrip("/").rpartition("/")[2])):
            return self.named(copy_name(base_uri))
        paths = (f"{folder}/{name}" for folder in _FOLDERS for name in list_names(self.output / folder))
        return find_base_by_content(self.output, (path for path in paths if copy_name(f"/{path}")), expected)
