"""Fences the numbered attempts on one output, so that only the highest number may change its shared files.

An attempt stages a file in its own folder, checks that it has no successor, and moves the file into place. A successor
first takes its number and then removes the older folders. So however long the old attempt is frozen between those
steps, either its check or its move fails.
"""

import logging
import re
from dataclasses import dataclass

from upath import UPath

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.output.files import list_names, make_folder, move, remove_folder, write_durably

log = logging.getLogger(__name__)

ATTEMPTS_FOLDER = ".attempts"
REPLACED_FOLDER = "replaced"
_CLAIM_NAME = re.compile(r"(\d+)\.json")


def superseded() -> JobError:
    return JobError(Reason.DISRUPTED, "a newer attempt has taken over the output, so this one stopped")


@dataclass(frozen=True)
class OutputAttempt:
    output: UPath
    number: int

    @classmethod
    def latest(cls, output: UPath) -> "OutputAttempt | None":
        matches = map(_CLAIM_NAME.fullmatch, list_names(output / ATTEMPTS_FOLDER))
        numbers = [int(match[1]) for match in matches if match]
        return cls(output, max(numbers)) if numbers else None

    @property
    def holder_path(self) -> UPath:
        return self.output / ATTEMPTS_FOLDER / f"{self.number}.json"

    @property
    def heartbeat_path(self) -> UPath:
        return self.output / ATTEMPTS_FOLDER / f"{self.number}.heartbeat"

    @property
    def staging(self) -> UPath:
        return self.output / ATTEMPTS_FOLDER / str(self.number)

    def is_current(self) -> bool:
        # This lists the folder. Testing for the next number would not do, since NFS caches that a name is absent.
        return OutputAttempt.latest(self.output) == self

    def ensure_current(self) -> None:
        if not self.is_current():
            raise superseded()

    def promote(self, staged: UPath, target: UPath) -> None:
        """Move something from this attempt's staging folder into place."""
        self.ensure_current()
        try:
            move(staged, target)
        except FileNotFoundError:
            self.ensure_current()
            raise

    def publish(self, target: UPath, content: bytes) -> None:
        """Write a shared file atomically, unless this attempt has been superseded."""
        staged = self.staging / target.name
        write_durably(staged, content)
        self.promote(staged, target)

    def back_up(self, path: str) -> None:
        """Moves a file to replaced/ to make room for the trainer's own. It is kept because it may be a user's edit."""
        kept = f"{REPLACED_FOLDER}/attempt-{self.number}/{path}"
        while (self.output / kept).exists():
            kept += "~"
        make_folder((self.output / kept).parent)
        self.promote(self.output / path, self.output / kept)
        log.warning("%s was added or changed by someone else, so it was moved to %s", path, kept)

    def fence_predecessors(self) -> None:
        """Remove the staging folders of older attempts, so that none of them can still move a file into place."""
        for name in list_names(self.output / ATTEMPTS_FOLDER):
            if name.isdigit() and int(name) < self.number:
                remove_folder(self.output / ATTEMPTS_FOLDER / name)
