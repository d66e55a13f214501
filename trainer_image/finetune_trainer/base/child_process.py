"""Runs a helper program beside a rank, such as a grader or vLLM, so that it never outlives the rank."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from finetune_api.assignment import ASSIGNMENT_VARIABLE
from finetune_trainer.base.environment import RANK_DEFAULTS_VARIABLE

_RANK_VARIABLES = (
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "ROLE_NAME", "MASTER_ADDR", "MASTER_PORT"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"),
    *(ASSIGNMENT_VARIABLE, RANK_DEFAULTS_VARIABLE),
)


def environment_without_rank() -> dict[str, str]:
    """Returns the pod's environment without what makes a rank, so that a helper runs alike in every stage."""
    dropped = {*_RANK_VARIABLES, *os.environ.get(RANK_DEFAULTS_VARIABLE, "").split()}
    return {name: value for name, value in os.environ.items() if name not in dropped and "TORCHELASTIC_" not in name}


class ChildProcess:
    def __init__(
        self, command: Sequence[str | Path], environment: Mapping[str, str], scratch: Path | None = None, **streams: Any
    ) -> None:
        """The folder `scratch` is deleted if this process dies without having called `kill`."""
        self._process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, env=environment, start_new_session=True, **streams
        )
        # The guard's input closes when this process dies, however it dies. PR_SET_PDEATHSIG would miss the child's own
        # children, and a thread in the child cannot run while a regular expression holds the GIL.
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", f'read _; kill -s KILL -- -{self._process.pid}; rm -rf -- "$1"', "guard", scratch or ""],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @property
    def exit_status(self) -> int | None:
        return self._process.poll()

    def family(self) -> list[psutil.Process]:
        """Returns the process and its descendants."""
        if self._process.poll() is not None:
            return []
        process = psutil.Process(self._process.pid)
        return [process, *process.children(recursive=True)]

    def kill(self) -> None:
        for process in self.family()[1:]:  # A descendant may have left the process group.
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS raises the latter for a dead group.
            os.killpg(self._process.pid, signal.SIGKILL)
        self._guard.kill()
        self._guard.communicate()
        self._process.wait()
