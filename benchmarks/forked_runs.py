"""Starts `finetune run`, and its ranks, by forking a process that has imported them already.

Importing torch and transformers is most of a tiny job's start, and a benchmark that starts hundreds of jobs would
measure little else. Everything after the imports is as in a real command, torchrun's agent included.
"""

import gc
import multiprocessing
import os
import subprocess
import tempfile
from pathlib import Path

from finetune_trainer.base.environment import OFFLINE

os.environ.update(OFFLINE, OMP_NUM_THREADS="1", HF_HUB_DISABLE_PROGRESS_BARS="1")

import peft.tuners.lora.bnb  # noqa: F401
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

import finetune_trainer.launch.node
import finetune_trainer.launch.stages
import finetune_trainer.training.loop  # noqa: F401
from finetune_cli.main import main as finetune
from finetune_trainer.base.mailbox import Mailbox
from finetune_trainer.launch import rank


class Forked:
    """A function in a child process, with as much of Popen's interface as torchrun uses."""

    def __init__(self, function, *arguments):
        self._process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        return self.poll()


def start_command(arguments, log, temporary_folder):
    gc.freeze()  # Collecting the parent's objects would copy all their pages.
    return Forked(_command, arguments, log, temporary_folder)


def _command(arguments, log, temporary_folder):
    with log.open("w") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
    tempfile.tempdir = os.environ["TMPDIR"] = str(temporary_folder)
    SubprocessHandler._popen = lambda _, command, environment: Forked(_rank, command, environment)
    finetune(arguments)


def _rank(command, environment):
    os.setsid()
    os.environ.update(environment)
    mailbox, attempt, launcher = command[-3:]
    rank.main(Mailbox(Path(mailbox)), int(attempt), int(launcher))
