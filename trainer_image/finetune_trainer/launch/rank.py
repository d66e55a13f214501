"""One rank's process, as torchrun starts it."""

import ctypes
import faulthandler
import gc
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from finetune_api.assignment import Assignment
from finetune_api.outcome import Outcome
from finetune_api.process import hide_torchao
from finetune_api.reasons import Reason
from finetune_trainer.base.liveness import take_alive
from finetune_trainer.base.mailbox import Mailbox, RankChannel
from finetune_trainer.base.storage.locations import resolve
from finetune_trainer.launch.failures import describe
from finetune_trainer.monitoring.logs import configure_logs
from finetune_trainer.monitoring.progress import ProgressState
from finetune_trainer.monitoring.server import serve
from finetune_trainer.output.attempts import OutputAttempt

log = logging.getLogger("finetune_trainer.launch.rank")

_PR_SET_PDEATHSIG = 1
_FORWARDING_SECONDS = 0.5


def main(mailbox: Mailbox, output_attempt_number: int, launcher_pid: int) -> None:
    _die_with(launcher_pid)
    hide_torchao()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    rank = int(os.environ["RANK"])
    configure_logs(rank, mailbox.log_spool)
    channel = RankChannel(mailbox, rank)
    signal.signal(signal.SIGTERM, lambda *_: _stop(channel))
    threading.Thread(target=_forward_liveness, args=(mailbox,), name="liveness", daemon=True).start()
    outcome = _train(Assignment.from_environment(), output_attempt_number, rank, channel)
    mailbox.send_outcome(rank, outcome)
    logging.shutdown()
    # An orderly exit would wait for threads and collectives whose peers may be gone.
    os._exit(0 if outcome.result == "exported" else 1)


def _train(assignment: Assignment, output_attempt_number: int, rank: int, channel: RankChannel) -> Outcome:
    progress_state = ProgressState()
    if rank == 0 and assignment.progress_port is not None:
        serve(progress_state, assignment.progress_port)
    try:
        # This import takes seconds. By now the launcher has a heartbeat, and SIGTERM has a handler.
        with _without_garbage_collection():
            from finetune_trainer.training.loop import train

        attempt = OutputAttempt(resolve(assignment.spec.output.uri, assignment), output_attempt_number)
        result = train(assignment, attempt, channel, progress_state)
        return Outcome(result=result, progress=progress_state.progress)
    except Exception as error:
        activity, step = channel.heartbeat.activity, channel.heartbeat.step
        failure = describe(error, f"{activity} at step {step}" if step else activity, rank)
        if failure.reason in (Reason.CRASHED, Reason.GPU_OUT_OF_MEMORY, Reason.HOST_OUT_OF_MEMORY):
            log.exception("failed while %s", activity)
        return Outcome(result="failed", progress=progress_state.progress, failure=failure)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Disables garbage collection during the block, and then freezes the million objects that imports create.

    A full collection that scans them pauses one rank, and all the others then wait for it in the next collective.
    """
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def _forward_liveness(mailbox: Mailbox) -> None:
    while take_alive(wait_seconds=None):
        mailbox.report_alive()
        time.sleep(_FORWARDING_SECONDS)


def _stop(channel: RankChannel) -> None:
    if channel.heartbeat.activity == "loading":  # There is nothing to save yet.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    channel.request_stop()


def _die_with(launcher_pid: int) -> None:
    """Makes this process die with the launcher.

    torchrun puts each rank in its own session, where it would outlive a killed launcher and keep writing.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != launcher_pid:
        sys.exit("the launcher has ended")


if __name__ == "__main__":
    main(Mailbox(Path(sys.argv[1])), int(sys.argv[2]), int(sys.argv[3]))
