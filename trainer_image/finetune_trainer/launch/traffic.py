"""Measures whether data is moving.

A download, an upload or the read of one large tensor is a single call into a library, which sends no heartbeat.
"""

import os
import sys
from contextlib import suppress

import psutil

_MIN_BYTES_PER_SECOND = 50_000
"""The rate that counts as progress. Heartbeats, logs and the operator's polls stay far below it."""


class TrafficMeter:
    """Watches what this process's descendants read and write, and in a pod also its network."""

    def __init__(self, *, include_self: bool) -> None:
        self._own = [psutil.Process()] if include_self else []
        self._processes: list[psutil.Process] = []
        self._counters: dict[int | str, int] = {}

    def moved(self, seconds: float) -> bool:
        """Returns whether data has moved since the previous call, which was `seconds` ago."""
        moved = sum(count - self._counters.get(key, count) for key, count in self._read().items())
        # Listing processes reads a file for each one on the machine. Read the counters again afterwards, so that those
        # reads do not count as progress.
        self._processes = self._own + psutil.Process().children(recursive=True)
        self._counters = self._read()
        return moved > _MIN_BYTES_PER_SECOND * seconds

    def _read(self) -> dict[int | str, int]:
        counters: dict[int | str, int] = {}
        for process in self._processes:
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                if sys.platform == "linux":
                    io = process.io_counters()
                    counters[process.pid] = io.read_chars + io.write_chars + io.read_bytes
        # Per-process counters leave out sockets. The network's counters are used only in a pod, because elsewhere they
        # would include other programs.
        if "KUBERNETES_SERVICE_HOST" in os.environ and (network := psutil.net_io_counters()):
            counters["network"] = network.bytes_sent + network.bytes_recv
        return counters
