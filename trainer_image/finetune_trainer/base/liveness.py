"""Heartbeats from inside work of unknown length, so that slow work is not taken for a stall.

Code that can run for minutes without reading or writing calls `report_alive` after each piece of its work. Transfers
need no such call, because the watchdog also counts the bytes that move.
"""

import threading

POLL_SECONDS = 1.0
"""How often work that waits looks for a signal. Much more often would make traffic that looks like progress."""

_reported = threading.Event()


def report_alive() -> None:
    _reported.set()


def take_alive(wait_seconds: float | None = 0) -> bool:
    """Returns whether `report_alive` was called since the last call. With None, it blocks until that happens."""
    if is_alive := _reported.wait(wait_seconds):
        _reported.clear()
    return is_alive
