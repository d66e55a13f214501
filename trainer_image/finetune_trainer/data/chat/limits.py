"""Limits on one run of a chat template, which is a program and may loop or fill the memory."""

import resource
import signal
import sys
import time
from collections.abc import Callable
from functools import cache, lru_cache
from typing import TypeVar

import psutil

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.data.readers.rows import MAX_ROW_CHARACTERS

MAX_SECONDS = 5
MAX_BYTES = 384 * 2**20
MAX_CHARACTERS = 4 * MAX_ROW_CHARACTERS
_REMEASURE_SECONDS = 0.02

T = TypeVar("T")


class _OutOfTime(BaseException):
    """Raised on a timeout. It is a BaseException because Jinja swallows every Exception while it folds constants."""


def within_limits(render: Callable[[], T]) -> T:
    """Calls `render` under time and memory limits.

    It must be called on the main thread. The limit is on CPU time, so that a busy machine does not fail a correct
    template.
    """
    peak_before = _peak_bytes()
    try:
        try:
            return _limited(render)
        except MemoryError:
            if _peak_bytes() - peak_before > MAX_BYTES // 2:
                raise  # The template really did allocate that much, and a retry would allocate as much again.
            _address_space.cache_clear()  # The process may have grown since it was measured, as when threads start.
        return _limited(render)
    except _OutOfTime:
        raise unusable_template(f"runs for more than {MAX_SECONDS} s on one chat") from None
    except MemoryError:
        raise unusable_template(f"takes more than {MAX_BYTES >> 20} MiB of memory for one chat") from None


def _limited(render: Callable[[], T]) -> T:
    soft, hard = _set_up()
    try:
        # Only the kernel can stop one huge allocation, and only Linux enforces this limit.
        if sys.platform == "linux" and soft == resource.RLIM_INFINITY:
            in_use = _address_space(time.monotonic() // _REMEASURE_SECONDS)
            resource.setrlimit(resource.RLIMIT_AS, (in_use + MAX_BYTES, hard))
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
        return render()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def _peak_bytes() -> int:
    """Returns the peak resident memory. Linux, the only system on which memory is limited, reports it in KiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def unusable_template(problem: str) -> JobError:
    return JobError(Reason.MODEL_UNSUPPORTED, f"the chat template {problem}; give another", "spec.model.chatTemplate")


def _interrupt(*_: object) -> None:
    raise _OutOfTime


@cache
def _set_up() -> tuple[int, int]:
    """Installs the timer's signal handler, and returns the process's original limits on its address space."""
    signal.signal(signal.SIGPROF, _interrupt)
    return resource.getrlimit(resource.RLIMIT_AS)


@lru_cache(maxsize=1)
def _address_space(_moment: float) -> int:
    """Returns the virtual memory in use, cached per time slot because measuring takes as long as a short rendering."""
    return int(psutil.Process().memory_info().vms)
