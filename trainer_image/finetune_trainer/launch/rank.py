"""One rank's process, as torchrun starts it."""

import ctypes
import faulthandler
import gc
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from finetune_api.assignment import Assignment
from finetune_api.outcome import Outcome
from finetune_api.reasons import Reason
from finetune_trainer.base.mailbox import Mailbox, RankChannel
from finetune_trainer.base.storage.locations import resolve
from finetune_trainer.launch.failures import describe
from finetune_trainer.monitoring.logs import configure_logs
from finetune_trainer.monitoring.progress import ProgressState
from finetune_trainer.monitoring.server import serve
from finetune_trainer.output.attempts import OutputAttempt

log = logging.getLogger("finetune_trainer.launch.rank")

_PR_SET_PDEATHSIG = 1


def main(mailbox: Mailbox, attempt_number: int, launcher: int) -> None:
    _die_with(launcher)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    rank = int(os.environ["RANK"])
    configure_logs(rank)
    channel = RankChannel(mailbox, rank)
    signal.signal(signal.SIGTERM, lambda *_: _stop(channel))
    outcome = _train(Assignment.from_environment(), attempt_number, rank, channel)
    mailbox.send_outcome(rank, outcome)
    logging.shutdown()
    # An orderly exit would wait for threads and collectives whose peers may be gone.
    os._exit(0 if outcome.result == "exported" else 1)


def _train(assignment: Assignment, attempt_number: int, rank: int, channel: RankChannel) -> Outcome:
    progress_state = ProgressState()
    if rank == 0 and assignment.progress_port is not None:
        serve(progress_state, assignment.progress_port)
    try:
        with _uncollected():
            from finetune_trainer.training.loop import (
                train,  # Takes seconds, during which the launcher should hear from us.
            )

        attempt = OutputAttempt(resolve(assignment.spec.output.uri, assignment), attempt_number)
        return Outcome(result=train(assignment, attempt, channel, progress_state), progress=progress_state.progress)
    except Exception as error:
        pulse = channel.pulse
        failure = describe(error, f"{pulse.phase} at step {pulse.step}" if pulse.step else pulse.phase, rank)
        if failure.reason in (Reason.CRASHED, Reason.GPU_OUT_OF_MEMORY, Reason.HOST_OUT_OF_MEMORY):
            log.exception("failed while %s", pulse.phase)
        return Outcome(result="failed", progress=progress_state.progress, failure=failure)


@contextmanager
def _uncollected() -> Iterator[None]:
    """Imports make a million lasting objects. Scanning them slows the start, and later stalls all ranks for one."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def _stop(channel: RankChannel) -> None:
    if channel.pulse.phase == "loading":  # There is nothing to save yet.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    channel.request_stop()


def _die_with(launcher: int) -> None:
    """torchrun puts each rank in a session of its own, where it would outlive a killed launcher and go on writing."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != launcher:
        sys.exit("the launcher has ended")


if __name__ == "__main__":
    main(Mailbox(Path(sys.argv[1])), int(sys.argv[2]), int(sys.argv[3]))
