"""The CPU and memory that this container may use, which may be far less than the host has."""

import math
import os
from pathlib import Path

import psutil

from finetune_api.assignment import CORES_VARIABLE

_CGROUP = Path("/sys/fs/cgroup")


def threads_per_rank(ranks: int, cgroup: Path = _CGROUP) -> int:
    """Returns a rank's share of the cores. A pod counts only those that it requested, or its own OMP_NUM_THREADS.

    On a busy node a pod gets no more than its request, and threads beyond that spend their time waiting for each other.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if requested := os.environ.get(CORES_VARIABLE):
        if (own := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            return max(1, int(own))
        cores = min(cores, int(requested))
    quota_and_period = _words(cgroup / "cpu.max")
    if not quota_and_period:  # cgroup v1 keeps the quota and the period in separate files.
        quota_and_period = _words(cgroup / "cpu/cpu.cfs_quota_us") + _words(cgroup / "cpu/cpu.cfs_period_us")
    if len(quota_and_period) == 2 and quota_and_period[0].isdigit():
        quota, period = map(int, quota_and_period)
        cores = min(cores, math.ceil(quota / period))
    return max(1, cores // ranks)


def thread_environment(ranks: int) -> dict[str, str]:
    """Returns the variables that size the thread pools of torch and of the tokenizers, with the user's own kept."""
    threads = str(threads_per_rank(ranks))
    return {name: os.environ.get(name, threads) for name in ("OMP_NUM_THREADS", "RAYON_NUM_THREADS")}


def memory_limit(cgroup: Path = _CGROUP) -> int | None:
    words = _words(cgroup / "memory.max") or _words(cgroup / "memory/memory.limit_in_bytes")
    if not words or not words[0].isdigit():
        return None
    limit = int(words[0])
    # cgroup v1 writes "no limit" as a number near 2**63.
    return limit if limit < 2**60 else None


def usable_memory() -> int:
    return memory_limit() or psutil.virtual_memory().total


def free_memory() -> int:
    """Returns the bytes that this process can still allocate.

    In a container, the anonymous and shared memory of all its processes counts against the limit.
    """
    available = psutil.virtual_memory().available
    if (limit := memory_limit()) is None:
        return available
    words = _words(_CGROUP / "memory.stat") or _words(_CGROUP / "memory/memory.stat")
    counters = dict(zip(words[::2], map(int, words[1::2]), strict=True))
    # The page cache is not counted, because the kernel can reclaim it. cgroup v1 calls anonymous memory rss.
    taken = counters.get("anon", counters.get("rss", 0)) + counters.get("shmem", 0)
    return min(available, limit - taken)


def out_of_memory_kills(cgroup: Path = _CGROUP) -> int:
    words = _words(cgroup / "memory.events") or _words(cgroup / "memory/memory.oom_control")
    return int(words[words.index("oom_kill") + 1]) if "oom_kill" in words else 0


def _words(path: Path) -> list[str]:
    return path.read_text().split() if os.access(path, os.R_OK) else []
