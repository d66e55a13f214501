"""Starts a grader's process, exchanges requests with it, and kills it when it passes its time or memory limit."""

import json
import math
import signal
import socket
import sys
import threading
import time
from concurrent.futures import CancelledError
from pathlib import Path
from typing import Any

import psutil

from finetune_trainer.base.child_process import ChildProcess, environment_without_rank
from finetune_trainer.base.environment import OFFLINE
from finetune_trainer.base.limits import free_memory
from finetune_trainer.base.liveness import report_alive

_POLL_SECONDS = 0.1
_LEAST_MEMORY = 2**29
_STANDARD_ERROR = 2
_NO_GPUS = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"}


class GraderError(Exception):
    """A call gave no scores. The message says why."""


class MiscountedBatch(GraderError):
    """The function returned more or fewer scores than it got completions."""


class ProcessLost(GraderError):
    """The process died or had to be killed."""


class GraderProcess:
    def __init__(self, code_dir: Path, cancelled: threading.Event, *, runs_model: bool = False) -> None:
        """A process that runs a reward model sees the rank's GPUs, and has the memory that the plan counts for it."""
        self._cancelled = cancelled
        self._memory_limit = math.inf if runs_model else max(free_memory() // 2, _LEAST_MEMORY)
        overrides = OFFLINE if runs_model else _NO_GPUS
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_POLL_SECONDS)
        with theirs:
            self._process = ChildProcess(
                [sys.executable, "-P", "-u", "-m", "finetune_trainer.grading.worker", str(theirs.fileno()), code_dir],
                {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"} | environment_without_rank() | overrides,
                stdout=_STANDARD_ERROR,  # What a grader prints belongs in the log, not in a command's JSON output.
                pass_fds=[theirs.fileno()],
            )

    def ask(self, request: dict[str, Any], seconds: float) -> list[float | None]:
        """Returns the reply's scores. After ProcessLost, the caller must call `kill`."""
        unsent, received = memoryview(json.dumps(request).encode() + b"\n"), bytearray()
        deadline, next_check = time.monotonic() + seconds, time.monotonic() + _POLL_SECONDS
        while not received.endswith(b"\n"):
            report_alive()
            if time.monotonic() >= next_check:
                self._check_limits(deadline, seconds)
                next_check = time.monotonic() + _POLL_SECONDS
            try:
                if unsent:
                    unsent = unsent[self._socket.send(unsent) :]
                elif chunk := self._socket.recv(2**16):
                    received += chunk
                else:
                    raise ConnectionResetError
            except TimeoutError:
                continue
            except ConnectionError:  # The process is ending, and a later check reports how it ended.
                time.sleep(_POLL_SECONDS)
        reply = json.loads(received)
        if "error" in reply:
            raise (MiscountedBatch if reply["wrongLength"] else GraderError)(reply["error"])
        return list(reply["scores"])

    def kill(self) -> None:
        self._process.kill()
        self._socket.close()

    def _check_limits(self, deadline: float, seconds: float) -> None:
        if self._cancelled.is_set():
            raise CancelledError
        if (status := self._process.exit_status) is not None:
            raise ProcessLost(_describe_exit(status))
        if time.monotonic() > deadline:
            raise ProcessLost(f"it timed out after {seconds:g} s (timeoutSeconds)")
        if sum(map(_resident_bytes, self._process.family())) > self._memory_limit:
            raise ProcessLost(f"it used more than {self._memory_limit / 2**30:.1f} GiB, half of the free memory")


def _resident_bytes(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.NoSuchProcess:
        return 0


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"its process exited with status {status}"
    if status == -signal.SIGKILL:
        return "its process was killed, probably because memory ran out"
    return f"its process crashed with signal {-status} ({signal.strsignal(-status)})"
