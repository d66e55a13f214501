"""Limits on one run of a chat template, which is a program and may loop or fill the memory."""

import os
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.data.readers.rows import MAX_ROW_CHARACTERS

MAX_SECONDS = 5
MAX_BYTES = 384 * 2**20
MAX_CHARACTERS = 4 * MAX_ROW_CHARACTERS


class _OutOfTime(BaseException):
    """Jinja swallows every Exception while it folds constants."""


@contextmanager
def template_limits() -> Iterator[None]:
    """For the main thread. The time is CPU time, so that a busy machine does not fail a sound template."""
    if signal.getsignal(signal.SIGPROF) is not _interrupt:
        signal.signal(signal.SIGPROF, _interrupt)
    limits = resource.getrlimit(resource.RLIMIT_AS)
    try:
        try:
            # Only the kernel can stop one huge allocation, and only Linux enforces this limit.
            if sys.platform == "linux" and limits[0] == resource.RLIM_INFINITY:
                resource.setrlimit(resource.RLIMIT_AS, (_address_space() + MAX_BYTES, limits[1]))
            signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            resource.setrlimit(resource.RLIMIT_AS, limits)
    except _OutOfTime:
        raise unusable_template(f"runs for more than {MAX_SECONDS} s on one chat") from None
    except MemoryError:
        raise unusable_template(f"takes more than {MAX_BYTES >> 20} MiB of memory for one chat") from None


def unusable_template(problem: str) -> JobError:
    return JobError(Reason.MODEL_UNSUPPORTED, f"the chat template {problem}; give another", "spec.model.chatTemplate")


def _interrupt(*_: object) -> None:
    raise _OutOfTime


def _address_space() -> int:
    """This runs for every turn of every row, and psutil would take a tenth of that time."""
    statm = os.open("/proc/self/statm", os.O_RDONLY)
    try:
        return int(os.read(statm, 64).split()[0]) * resource.getpagesize()
    finally:
        os.close(statm)
