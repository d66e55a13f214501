"""Ends a pod's work when it has stalled or cannot stop in time. It runs in the launcher, which no rank can block."""

import faulthandler
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

from finetune_api.errors import JobError
from finetune_api.outcome import Failure
from finetune_api.reasons import Reason
from finetune_trainer.base.liveness import take_alive
from finetune_trainer.base.mailbox import Mailbox, RankActivity, RankHeartbeat
from finetune_trainer.launch.traffic import TrafficMeter

log = logging.getLogger(__name__)

STALL_VARIABLE = "FINETUNE_STALL_SECONDS"
_DEFAULT_STALL_SECONDS = 600.0
_PREDICTABLE: set[RankActivity] = {"stepping", "evaluating", "scoring"}
_DEFAULT_SECONDS_WITHOUT_RANKS = 960.0
"""The launcher's own stall limit.

It is a little above the longest intended wait, which is for the Hub's rate limit or for other nodes.
"""
_SAMPLE_SECONDS = 2.0
_SLOWDOWN_ALLOWED = 10
_TICK_SECONDS = 0.25
_EXIT_SECONDS = 5
"""The part of the grace period that is kept for writing the outcome."""


_WATCHING_RANKS = threading.Event()
"""An event that is set while a Watchdog runs in this process."""


def _stall_seconds(default: float) -> float:
    text = os.environ.get(STALL_VARIABLE, str(default))
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise JobError(Reason.INVALID_SPEC, f"{STALL_VARIABLE} must be a positive number, not {text!r}", "spec.pod.env")


def guard_against_stalls(doing: str, end: Callable[[Failure], None]) -> None:
    """Watches the launcher itself while it has no ranks, and calls `end` from a thread if it shows no sign of life."""

    def guard() -> None:
        try:
            limit = _stall_seconds(_DEFAULT_SECONDS_WITHOUT_RANKS)
        except JobError as error:
            end(Failure(reason=error.reason, message=error.message, field=error.field))
            return
        traffic, idle, tick = TrafficMeter(include_self=True), 0.0, min(_SAMPLE_SECONDS, limit / 2)
        while idle < limit:
            time.sleep(tick)
            idle = 0 if _WATCHING_RANKS.is_set() or take_alive() | traffic.moved(tick) else idle + tick
        faulthandler.dump_traceback()
        message = (
            f"no progress for {limit:.0f} s while {doing}; the log has the stacks. Check the network and the volumes, "
            f"or if such pauses are normal here, raise {STALL_VARIABLE}"
        )
        end(Failure(reason=Reason.STALLED, message=message, field="spec.pod.env", unix_time=time.time()))

    threading.Thread(target=guard, name="stall-guard", daemon=True).start()


class Watchdog:
    """Kills the ranks when they stall or cannot stop within the grace period.

    A step, evaluation or scoring batch has stalled when it takes far longer than earlier ones. Other work has stalled
    when no node shows a sign of life.
    """

    def __init__(self, mailbox: Mailbox, grace_seconds: float) -> None:
        self._mailbox = mailbox
        self._min_stall_seconds = _stall_seconds(_DEFAULT_STALL_SECONDS)
        self._grace_left = max(grace_seconds - _EXIT_SECONDS, grace_seconds / 2)
        self._heartbeats: dict[int, RankHeartbeat] = {}
        self._seconds_without_progress = 0.0
        self._seconds_idle = 0.0
        self._seconds_unsampled = 0.0
        self._traffic = TrafficMeter(include_self=False)
        self.own_signs_of_life = 0
        """The number of samples in which this node's ranks reported that they are alive, or moved data."""
        self.all_signs_of_life = 0
        """The sum of `own_signs_of_life` over all nodes, which the rendezvous keeps up to date."""
        self._seen_signs_of_life = 0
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
        _WATCHING_RANKS.set()
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            _WATCHING_RANKS.clear()

    def kill_ranks(self, failure: Failure | None = None) -> None:
        """Makes the next tick kill the ranks, including any that start later. Only the first call has an effect."""
        if not self.killed_ranks:
            self.failure = failure
            self.killed_ranks = True

    def tick(self, seconds: float) -> None:
        self._read_heartbeats(seconds)
        self._read_signs_of_life(seconds)
        if self.killed_ranks:
            self._signal_ranks(signal.SIGKILL)
            return
        stopping = self._mailbox.stop_requested()
        if stopping:
            self._grace_left -= seconds
        if stopping and self._cannot_save():
            self.kill_ranks()
        elif self._heartbeats and self._has_stalled():
            self.kill_ranks(self._stall())
            self._signal_ranks(signal.SIGUSR1)  # This makes each rank print its stacks before the next tick kills it.

    def _read_heartbeats(self, seconds: float) -> None:
        heartbeats = self._mailbox.heartbeats()
        if heartbeats == self._heartbeats:
            self._seconds_without_progress += seconds
        else:
            self._seconds_without_progress = self._seconds_idle = 0.0
        self._heartbeats = heartbeats

    def _read_signs_of_life(self, seconds: float) -> None:
        self._seconds_unsampled += seconds
        if self._seconds_unsampled >= min(_SAMPLE_SECONDS, self._min_stall_seconds / 4):
            self.own_signs_of_life += self._mailbox.take_alive() | self._traffic.moved(self._seconds_unsampled)
            self._seconds_unsampled = 0.0
        seen = self.own_signs_of_life + self.all_signs_of_life
        self._seconds_idle = self._seconds_idle + seconds if seen == self._seen_signs_of_life else 0.0
        self._seen_signs_of_life = seen

    def _cannot_save(self) -> bool:
        """Whether it is useless to wait for the ranks to save a checkpoint and stop by themselves."""
        if self._grace_left <= 0:
            log.warning("the grace period is over; the steps since the last checkpoint will be repeated")
            return True
        return all(heartbeat.activity == "loading" for heartbeat in self._heartbeats.values())

    def _has_stalled(self) -> bool:
        allowed = [
            seconds for heartbeat in self._heartbeats.values() if (seconds := _time_allowed(heartbeat)) is not None
        ]
        if len(allowed) == len(self._heartbeats):
            return self._seconds_without_progress > max(self._min_stall_seconds, *allowed)
        return self._seconds_idle > self._min_stall_seconds

    def _stall(self) -> Failure:
        slowest = min(self._heartbeats.values(), key=lambda heartbeat: heartbeat.count)
        message = (
            f"no progress for {self._seconds_without_progress:.0f} s while {slowest.activity} at step {slowest.step}; "
            f"the log has each rank's stack. If such pauses are normal here, raise {STALL_VARIABLE}"
        )
        rank = self._stalled_rank()
        return Failure(reason=Reason.STALLED, message=message, field="spec.pod.env", rank=rank, unix_time=time.time())

    def _stalled_rank(self) -> int | None:
        """Returns the rank to blame for a stall, or None.

        Ranks that wait for a stalled one look stalled too, so one of several is named only if it is frozen or behind.
        """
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


def _time_allowed(heartbeat: RankHeartbeat) -> float | None:
    """Returns the time limit for the rank's current work, or None if its duration cannot be predicted.

    That applies to the first step and evaluation, and to all work that waits on storage.
    """
    if heartbeat.activity in _PREDICTABLE and heartbeat.longest_seconds is not None:
        return _SLOWDOWN_ALLOWED * heartbeat.longest_seconds
    return None


def _is_frozen(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_DISK_SLEEP)
    except psutil.NoSuchProcess:
        return False
