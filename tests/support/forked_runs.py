"""Starts `finetune` commands, and their ranks, by forking a process that has imported them already.

Importing torch and transformers is most of a tiny job's time. Everything after the imports is as in a real command,
torchrun's agent included.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

import finetune_trainer.launch.node
import finetune_trainer.launch.stages
import finetune_trainer.training.loop  # noqa: F401
from finetune_cli.main import main as finetune
from finetune_trainer.base.mailbox import Mailbox
from finetune_trainer.launch import rank
from support.ranks import settle_after_fork


class Forked:
    """A function in a child process, with as much of Popen's interface as torchrun and the tests use."""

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

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def start_command(arguments, log, temporary_folder=None):
    log.write_text("")
    return Forked(_command, [str(argument) for argument in arguments], log, temporary_folder)


def forking_ranks():
    """Makes a launcher in this process fork its ranks during the block."""
    return mock.patch.object(SubprocessHandler, "_popen", _fork_rank)


def _command(arguments, log, temporary_folder):
    _leave_parent()
    with log.open("w") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
    if temporary_folder:
        tempfile.tempdir = os.environ["TMPDIR"] = str(temporary_folder)
    with forking_ranks():
        finetune(arguments)


def _fork_rank(_, command, environment):
    return Forked(_rank, command, environment)


def _rank(command, environment):
    _leave_parent()
    os.setsid()
    os.environ.update(environment)
    mailbox, attempt, launcher = command[-3:]
    rank.main(Mailbox(Path(mailbox)), int(attempt), int(launcher))


def _leave_parent():
    """Drops the parent's redirections and its handlers of the stop signals, as a new program would."""
    settle_after_fork()
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
