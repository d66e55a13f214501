"""Classifies an exception or a process's exit: it gives a reason, a message and the spec field to change."""

import errno
import re
import signal
import time
from collections.abc import Iterator
from typing import NamedTuple

from finetune_api.errors import HoldsAnotherRun, JobError, NotMounted, RateLimited
from finetune_api.outcome import Failure
from finetune_api.passwords import without_passwords
from finetune_api.reasons import Reason
from finetune_trainer.base.limits import memory_limit
from finetune_trainer.base.memory_errors import is_gpu_oom, is_host_oom
from finetune_trainer.base.storage.failures import s3_cause, storage_error
from finetune_trainer.base.storage.scratch import MoreDiskNeeded

_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded")
_PEER_LOST = re.compile(
    r"Connection (closed|reset) by peer|gloo/transport|connectFullMesh|ncclRemoteError|remote process exited"
    r"|NCCL communicator was aborted|collective operation timeout"
)
_PEER_ERRORS = ("DistNetworkError", "DistStoreError", "RendezvousConnectionError", "RendezvousTimeoutError")
_STORAGE_ERRNOS = (errno.EIO, errno.ESTALE, errno.EBUSY, errno.ETIMEDOUT, errno.ENOTCONN)


class RankExit(NamedTuple):
    rank: int
    exit_code: int
    unix_time: float


def describe(error: BaseException, doing: str, rank: int | None = None) -> Failure:
    """Returns the Failure for an exception. `doing` completes the phrase "while ...".

    Libraries wrap errors, so the whole chain of causes is searched.
    """
    for cause in _chain(error):
        if named := _classify(cause, doing):
            break
    else:
        named = JobError(Reason.CRASHED, f"{_summary(error)} (while {doing}; the log has the traceback)")
    return Failure(
        reason=named.reason,
        message=named.message,
        field=named.field,
        rank=rank,
        unix_time=time.time(),
        disk_bytes=named.size if isinstance(named, MoreDiskNeeded) else None,
        claim=named.claim if isinstance(named, NotMounted) else None,
        retry_after_seconds=named.seconds if isinstance(named, RateLimited) else None,
        holds_another_run=isinstance(named, HoldsAnotherRun) or None,
    )


def describe_exit(ended: RankExit, *, out_of_memory: bool) -> Failure:
    """Returns the Failure for a rank that exited without reporting an outcome."""
    rank, exit_code, unix_time = ended
    if out_of_memory and exit_code == -signal.SIGKILL:
        named = _host_memory("training")
    elif exit_code == -signal.SIGBUS:
        message = "the process died of SIGBUS: /dev/shm is full, or a file that it had memory-mapped was truncated"
        named = JobError(Reason.CRASHED, message)
    elif exit_code < 0:
        named = JobError(
            Reason.CRASHED, f"the process was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})"
        )
    else:
        named = JobError(Reason.CRASHED, f"the process exited with code {exit_code}; see its log")
    return Failure(reason=named.reason, message=named.message, field=named.field, rank=rank, unix_time=unix_time)


def _classify(error: BaseException, doing: str) -> JobError | None:
    if isinstance(error, JobError):
        return error
    if s3_cause(error):
        return storage_error(error, "spec.output.uri", writing=True)
    text, summary = str(error), _summary(error)
    number = error.errno if isinstance(error, OSError) else None
    if is_gpu_oom(error):
        fix = "use more GPUs or, with another output.uri, LoRA or a lower maxLength"
        message = f"the GPU ran out of memory while {doing}; {fix}. {summary}"
        return JobError(Reason.GPU_OUT_OF_MEMORY, message, "spec.resources.gpus")
    if is_host_oom(error):
        return _host_memory(doing)
    if number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) or _DISK_FULL.search(text):
        message = f"the disk filled up while {doing}; enlarge the volume, or lower checkpoint.keep. {summary}"
        return JobError(Reason.DISK_FULL, message, "spec.output.uri")
    if isinstance(error, PermissionError) or number == errno.EROFS:
        message = f"storage refused access while {doing}; check its permissions. {summary}"
        return JobError(Reason.OUTPUT_NOT_WRITABLE, message, "spec.output.uri")
    if type(error).__name__ in _PEER_ERRORS or (isinstance(error, RuntimeError) and _PEER_LOST.search(text)):
        return JobError(Reason.PEER_LOST, f"lost contact with another rank while {doing}. {summary}")
    if number in _STORAGE_ERRNOS:
        return JobError(Reason.STORAGE_UNAVAILABLE, f"storage failed while {doing}. {summary}", "spec.output.uri")
    return None


def _host_memory(doing: str) -> JobError:
    limit = memory_limit()
    which = f"the limit of {limit / 2**30:.1f} GiB" if limit else "the machine's memory"
    message = f"host memory ran out while {doing}, at {which}; give the pod more memory, or use more nodes"
    return JobError(Reason.HOST_OUT_OF_MEMORY, message, "spec.pod.resources")


def _chain(error: BaseException) -> Iterator[BaseException]:
    seen: set[int] = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        yield cause
        cause = cause.__cause__ or cause.__context__


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(without_passwords(str(error)).split())[:400]}"
