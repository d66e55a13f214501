"""Messages between a launcher and its ranks. They are files, so they work while a rank is stuck in a collective."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from finetune_api.base import ApiModel
from finetune_api.outcome import Outcome

RankActivity = Literal[
    "loading", "scoring", "evaluating", "generating", "grading", "stepping", "training", "saving", "exporting"
]


class RankHeartbeat(ApiModel):
    """The message that a rank sends whenever it begins a piece of work."""

    pid: int
    count: int
    """How many heartbeats the rank sent before this one."""
    activity: RankActivity
    step: int
    longest_seconds: float | None = None
    """The longest that this activity has taken on this rank so far."""


@dataclass(frozen=True)
class Mailbox:
    """A temporary folder that one launcher shares with its ranks."""

    folder: Path

    @property
    def log_spool(self) -> Path:
        return self.folder / "log.jsonl"

    def request_stop(self) -> None:
        (self.folder / "stop").touch()

    def stop_requested(self) -> bool:
        return (self.folder / "stop").exists()

    def send_heartbeat(self, rank: int, heartbeat: RankHeartbeat) -> None:
        self._write(f"{rank}.heartbeat", heartbeat)

    def heartbeats(self) -> dict[int, RankHeartbeat]:
        paths = self.folder.glob("*.heartbeat")
        return {int(path.stem): RankHeartbeat.model_validate_json(path.read_bytes()) for path in paths}

    def report_alive(self) -> None:
        (self.folder / "alive").touch()

    def take_alive(self) -> bool:
        """Returns whether some rank has reported since the previous call. See `liveness.py`."""
        try:
            (self.folder / "alive").unlink()
        except FileNotFoundError:
            return False
        return True

    def send_outcome(self, rank: int, outcome: Outcome) -> None:
        self._write(f"{rank}.outcome", outcome)

    def outcomes(self) -> dict[int, Outcome]:
        paths = self.folder.glob("*.outcome")
        return {int(path.stem): Outcome.model_validate_json(path.read_bytes()) for path in paths}

    def _write(self, name: str, message: ApiModel) -> None:
        """Writes a draft and renames it, so that a reader never sees half a message."""
        draft = self.folder / f"{name}.draft"
        draft.write_text(message.model_dump_json())
        draft.replace(self.folder / name)


class RankChannel:
    """A rank's end of the mailbox."""

    def __init__(self, mailbox: Mailbox, rank: int) -> None:
        self._mailbox = mailbox
        self._rank = rank
        self._signalled = False
        self._began = time.monotonic()
        self._longest: dict[RankActivity, float] = {}
        self.heartbeat = RankHeartbeat(pid=os.getpid(), count=0, activity="loading", step=0)
        mailbox.send_heartbeat(rank, self.heartbeat)

    def begin(self, activity: RankActivity, step: int) -> None:
        """Tell the launcher that the previous piece of work has ended, and which one starts now."""
        previous = self.heartbeat
        now = time.monotonic()
        self._longest[previous.activity] = max(self._longest.get(previous.activity, 0.0), now - self._began)
        self._began = now
        self.heartbeat = RankHeartbeat(
            pid=previous.pid,
            count=previous.count + 1,
            activity=activity,
            step=step,
            longest_seconds=self._longest.get(activity),
        )
        self._mailbox.send_heartbeat(self._rank, self.heartbeat)

    def request_stop(self) -> None:
        self._signalled = True

    def stop_requested(self) -> bool:
        return self._signalled or self._mailbox.stop_requested()
