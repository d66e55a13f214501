"""Kills ranks that have stalled, or that cannot stop in time. It runs in the launcher, which no rank can block."""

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
_PREDICTABLE: set[RankActivity] = {"stepping", "evaluating"}
_UNPREDICTABLE_SECONDS = 3600.0
"""The limit for work whose length is unknown: the first step and evaluation, and all that waits on storage."""
_SLOWDOWN_ALLOWED = 10
_TICK_SECONDS = 0.25
_EXIT_SECONDS = 5
"""The part of the grace period that is kept for writing the outcome."""


def stall_seconds() -> float:
    text = os.environ.get(STALL_VARIABLE, str(_DEFAULT_STALL_SECONDS))
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise JobError(Reason.INVALID_SPEC, f"{STALL_VARIABLE} must be a positive number, not {text!r}", "spec.pod.env")


class Watchdog:
    def __init__(self, mailbox: Mailbox, grace_seconds: float) -> None:
        self._mailbox = mailbox
        self._least_limit = stall_seconds()
        self._grace_left = max(grace_seconds - _EXIT_SECONDS, grace_seconds / 2)
        self._heartbeats: dict[int, RankHeartbeat] = {}
        self._seconds_without_progress = 0.0
        self.killed_ranks = False
        self.failure: Failure | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()

        def watch() -> None:
            # Ticks are counted instead of clock time, so that a pod that was suspended does not wake to a false stall.
            while not done.wait(_TICK_SECONDS):
                self.tick(_TICK_SECONDS)

        thread = threading.Thread(target=watch, name="watchdog", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def kill_ranks(self, failure: Failure | None = None) -> None:
        """The ranks are killed at the next tick, and so is any that starts later. Only the first call counts."""
        if not self.killed_ranks:
            self.failure = failure
            self.killed_ranks = True

    def tick(self, seconds: float) -> None:
        self._read_heartbeats(seconds)
        if self.killed_ranks:
            self._signal_ranks(signal.SIGKILL)
            return
        stopping = self._mailbox.stop_requested()
        if stopping:
            self._grace_left -= seconds
        if stopping and self._cannot_save():
            self.kill_ranks()
        elif self._heartbeats and self._seconds_without_progress > self._limit():
            self.kill_ranks(self._stall())
            self._signal_ranks(signal.SIGUSR1)  # This makes each rank print its stacks before the next tick kills it.

    def _read_heartbeats(self, seconds: float) -> None:
        heartbeats = self._mailbox.heartbeats()
        if heartbeats == self._heartbeats:
            self._seconds_without_progress += seconds
        else:
            self._seconds_without_progress = 0.0
        self._heartbeats = heartbeats

    def _cannot_save(self) -> bool:
        """Whether it is useless to wait for the ranks to save a checkpoint and stop by themselves."""
        if self._grace_left <= 0:
            log.warning("the grace period is over; the steps since the last checkpoint will be repeated")
            return True
        return all(heartbeat.activity == "loading" for heartbeat in self._heartbeats.values())

    def _limit(self) -> float:
        return max(self._least_limit, *map(_time_allowed, self._heartbeats.values()))

    def _stall(self) -> Failure:
        slowest = min(self._heartbeats.values(), key=lambda heartbeat: heartbeat.count)
        message = (
            f"no progress for {self._seconds_without_progress:.0f} s while {slowest.activity} at step {slowest.step}; "
            f"the log has each rank's stack. If such pauses are normal here, raise {STALL_VARIABLE}"
        )
        rank = self._stalled_rank()
        return Failure(reason=Reason.STALLED, message=message, field="spec.pod.env", rank=rank, unix_time=time.time())

    def _stalled_rank(self) -> int | None:
        """Ranks that wait for a stalled one look stalled too, so one is named only if it is frozen or behind."""
        if frozen := [rank for rank, heartbeat in self._heartbeats.items() if _is_frozen(heartbeat.pid)]:
            return min(frozen)
        counts = {rank: heartbeat.count for rank, heartbeat in self._heartbeats.items()}
        if len(counts) > 1 and len(set(counts.values())) == 1:
            return None
        return min(counts, key=lambda rank: counts[rank])

    def _signal_ranks(self, number: signal.Signals) -> None:
        pids = {heartbeat.pid for heartbeat in self._heartbeats.values()}
        for child in psutil.Process().children():
            if child.pid in pids:
                with suppress(psutil.NoSuchProcess):
                    child.send_signal(number)


def _time_allowed(heartbeat: RankHeartbeat) -> float:
    if heartbeat.activity in _PREDICTABLE and heartbeat.longest_seconds is not None:
        return _SLOWDOWN_ALLOWED * heartbeat.longest_seconds
    return _UNPREDICTABLE_SECONDS


def _is_frozen(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_DISK_SLEEP)
    except psutil.NoSuchProcess:
        return False
