"""Ends ranks that have stalled, or that cannot stop in time. It runs in the launcher, which no rank can block."""

import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from finetune_api.errors import JobError
from finetune_api.outcome import Failure
from finetune_api.reasons import Reason
from finetune_trainer.base.mailbox import Mailbox, RankActivity, RankHeartbeat

log = logging.getLogger(__name__)

STALL_VARIABLE = "FINETUNE_STALL_SECONDS"
_DEFAULT_STALL_SECONDS = 600.0
_REGULAR: set[RankActivity] = {"stepping", "evaluating"}
_OPEN_ENDED_SECONDS = 3600.0
"""For work that nothing predicts: the first step and evaluation, and all that waits on storage."""
_SLOWDOWN = 10
_TICK_SECONDS = 0.25
_EXIT_SECONDS = 5
"""Of the grace period, kept for writing the outcome."""


def stall_seconds() -> float:
    text = os.environ.get(STALL_VARIABLE, str(_DEFAULT_STALL_SECONDS))
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise JobError(Reason.INVALID_SPEC, f"{STALL_VARIABLE} must be a positive number, not {text!r}", "spec.pod.env")


class Watchdog:
    def __init__(self, mailbox: Mailbox, grace_seconds: float) -> None:
        self._mailbox = mailbox
        self._floor = stall_seconds()
        self._time_to_stop = max(grace_seconds - _EXIT_SECONDS, grace_seconds / 2)
        self._pulses: dict[int, RankHeartbeat] = {}
        self._silence = 0.0
        self.ended_ranks = False
        self.failure: Failure | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()

        def watch() -> None:
            # Ticks are counted instead of clock time, so a pod that was frozen whole does not wake to a false alarm.
            while not done.wait(_TICK_SECONDS):
                self.tick(_TICK_SECONDS)

        thread = threading.Thread(target=watch, name="watchdog", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def end_ranks(self, failure: Failure | None = None) -> None:
        """They die at the next tick, as does any that starts later."""
        if not self.ended_ranks:
            self.failure, self.ended_ranks = failure, True

    def tick(self, seconds: float) -> None:
        self._listen(seconds)
        if self.ended_ranks:
            self._signal_ranks(signal.SIGKILL)
        elif self._mailbox.stop_requested() and self._nothing_to_wait_for(seconds):
            self.end_ranks()
        elif self._pulses and self._silence > self._limit():
            self.end_ranks(self._stall())
            self._signal_ranks(signal.SIGUSR1)  # Each prints its stacks.

    def _listen(self, seconds: float) -> None:
        pulses = self._mailbox.pulses()
        self._silence = self._silence + seconds if pulses == self._pulses else 0.0
        self._pulses = pulses

    def _nothing_to_wait_for(self, seconds: float) -> bool:
        self._time_to_stop -= seconds
        if self._time_to_stop <= 0:
            log.warning("the grace period is over; the steps since the last checkpoint will be repeated")
        return self._time_to_stop <= 0 or all(pulse.phase == "loading" for pulse in self._pulses.values())

    def _limit(self) -> float:
        return max(self._floor, *map(_time_allowed, self._pulses.values()))

    def _stall(self) -> Failure:
        """A rank is blamed only on evidence, because those that wait for it look just as stuck."""
        frozen = [rank for rank, pulse in self._pulses.items() if _is_frozen(pulse.pid)]
        behind = min(self._pulses, key=lambda rank: self._pulses[rank].count)
        in_step = len(self._pulses) > 1 and len({pulse.count for pulse in self._pulses.values()}) == 1
        pulse = self._pulses[behind]
        message = (
            f"no progress for {self._silence:.0f} s while {pulse.phase} at step {pulse.step}; the log has each "
            f"rank's stack. If such pauses are normal here, raise {STALL_VARIABLE}"
        )
        rank = min(frozen) if frozen else None if in_step else behind
        return Failure(reason=Reason.STALLED, message=message, field="spec.pod.env", rank=rank, unix_time=time.time())

    def _signal_ranks(self, number: signal.Signals) -> None:
        pids = {pulse.pid for pulse in self._pulses.values()}
        for child in psutil.Process().children():
            if child.pid in pids:
                with suppress(psutil.NoSuchProcess):
                    child.send_signal(number)


def _time_allowed(pulse: RankHeartbeat) -> float:
    if pulse.phase in _REGULAR and pulse.longest_seconds is not None:
        return _SLOWDOWN * pulse.longest_seconds
    return _OPEN_ENDED_SECONDS


def _is_frozen(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_DISK_SLEEP)
    except psutil.NoSuchProcess:
        return False
