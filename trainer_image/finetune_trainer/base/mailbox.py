"""A private folder through which a launcher and its ranks talk. It works even when a rank is stuck in a collective."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from finetune_api.base import ApiModel
from finetune_api.outcome import Outcome

RankActivity = Literal["loading", "evaluating", "stepping", "saving", "exporting"]


class RankHeartbeat(ApiModel):
    """A rank sends one whenever it begins a piece of work."""

    pid: int
    count: int
    phase: RankActivity
    step: int
    longest_seconds: float | None = None
    """The longest that such work has taken before."""


@dataclass(frozen=True)
class Mailbox:
    folder: Path

    def ask_to_stop(self) -> None:
        (self.folder / "stop").touch()

    def stop_requested(self) -> bool:
        return (self.folder / "stop").exists()

    def send_pulse(self, rank: int, pulse: RankHeartbeat) -> None:
        self._put(f"{rank}.pulse", pulse)

    def pulses(self) -> dict[int, RankHeartbeat]:
        return {
            int(path.stem): RankHeartbeat.model_validate_json(path.read_bytes()) for path in self.folder.glob("*.pulse")
        }

    def send_outcome(self, rank: int, outcome: Outcome) -> None:
        self._put(f"{rank}.outcome", outcome)

    def outcomes(self) -> dict[int, Outcome]:
        paths = self.folder.glob("*.outcome")
        return {int(path.stem): Outcome.model_validate_json(path.read_bytes()) for path in paths}

    def _put(self, name: str, message: ApiModel) -> None:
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
        self.pulse = RankHeartbeat(pid=os.getpid(), count=0, phase="loading", step=0)
        mailbox.send_pulse(rank, self.pulse)

    def begin(self, phase: RankActivity, step: int) -> None:
        last, now = self.pulse, time.monotonic()
        self._longest[last.phase] = max(self._longest.get(last.phase, 0.0), now - self._began)
        self._began = now
        longest = self._longest.get(phase)
        self.pulse = RankHeartbeat(pid=last.pid, count=last.count + 1, phase=phase, step=step, longest_seconds=longest)
        self._mailbox.send_pulse(self._rank, self.pulse)

    def request_stop(self) -> None:
        self._signalled = True

    def stop_requested(self) -> bool:
        return self._signalled or self._mailbox.stop_requested()
