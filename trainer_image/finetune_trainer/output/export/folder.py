"""An exported folder, which appears whole or not at all."""

import json
from pathlib import Path
from typing import Any

from finetune_trainer.base.storage.locations import is_local
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.files import Digest, list_names, make_folder, remove_folder, write_durably

_CONFIG_FILES = ("config.json", "adapter_config.json")
"""No library loads a folder without one of these. An object store cannot rename a folder, so they arrive last."""


class ExportFolder:
    """Rank 0 fills it in the attempt's staging folder."""

    def __init__(self, attempt: OutputAttempt, name: str) -> None:
        self._attempt = attempt
        self._staged = attempt.staging / name
        self._target = attempt.output / name
        self._files: dict[str, Digest] = {}

    def write(self, name: str, content: bytes) -> None:
        self._files[name] = write_durably(self._staged / name, content)

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        self.write(name, json.dumps(content, indent=2, sort_keys=True).encode() + b"\n")

    def copy_from(self, folder: Path, pattern: str = "**/*") -> None:
        for path in sorted(folder.glob(pattern)):
            name = path.relative_to(folder)
            if path.is_file() and not any(part.startswith(".") for part in name.parts):
                self.write(name.as_posix(), path.read_bytes())

    def publish(self) -> dict[str, Digest]:
        """Moves the folder into the output. Returns each file's digest, by its path there."""
        self._remove_earlier_export()
        if is_local(self._target):
            self._attempt.promote(self._staged, self._target)
        else:
            for name in sorted(self._files, key=lambda name: name in _CONFIG_FILES):
                self._attempt.promote(self._staged / name, self._target / name)
        return {f"{self._target.name}/{name}": digest for name, digest in sorted(self._files.items())}

    def _remove_earlier_export(self) -> None:
        """An attempt that was killed before it committed may have left its export."""
        if not list_names(self._target):
            return
        if is_local(self._target):
            # It is moved away first, so that nobody sees it half deleted.
            discarded = self._attempt.staging / "discarded" / self._target.name
            make_folder(discarded.parent)
            self._attempt.promote(self._target, discarded)
            remove_folder(discarded)
        else:
            self._attempt.ensure_current()
            for name in _CONFIG_FILES:
                (self._target / name).unlink(missing_ok=True)
            remove_folder(self._target)
