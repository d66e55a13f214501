"""What a pod runs: `python -m finetune_trainer prepare`, `... train` or `... publish`."""

import signal

if __name__ == "__main__":
    # A container's PID 1 drops any signal that it has no handler for, and the imports take a second. Block the stop
    # signals so that they stay pending until `on_stop_signal` has installed its handler.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT, signal.SIGHUP))

import argparse
import logging
import os
import sys
from pathlib import Path

from finetune_api.assignment import ASSIGNMENT_VARIABLE, TERMINATION_LOG, Assignment
from finetune_api.errors import JobError
from finetune_api.outcome import Failure, Outcome
from finetune_api.process import prepare_process
from finetune_trainer.launch.stages import prepare_stage, publish_stage, train_stage
from finetune_trainer.launch.watchdog import guard_against_stalls
from finetune_trainer.monitoring.logs import configure_logs

log = logging.getLogger("finetune_trainer")

# An interrupted pod must not exit 0, or its Job would count as complete.
_EXIT_CODES = {"prepared": 0, "exported": 0, "published": 0, "failed": 1, "interrupted": 143}
_ACTIVITIES = {"prepare": "preparing", "train": "starting or ending the ranks", "publish": "publishing"}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m finetune_trainer", description=__doc__)
    parser.add_argument("stage", choices=_ACTIVITIES)
    stage = parser.parse_args().stage
    if ASSIGNMENT_VARIABLE not in os.environ:
        parser.error(f"{ASSIGNMENT_VARIABLE} is not set; outside a cluster, use `finetune run`")
    configure_logs()
    prepare_process()
    try:
        assignment = Assignment.from_environment()
    except JobError as error:
        failure = Failure(reason=error.reason, message=error.message, field=error.field)
        return _finish(Outcome(result="failed", failure=failure), TERMINATION_LOG)

    def end_stalled(failure: Failure) -> None:
        # The main thread is stuck, so it cannot be asked to end the process.
        os._exit(_finish(Outcome(result="failed", failure=failure), assignment.outcome_path))

    guard_against_stalls(_ACTIVITIES[stage], end_stalled)
    if stage == "prepare":
        outcome = prepare_stage(assignment, in_pod=True)
    elif stage == "publish":
        outcome = publish_stage(assignment)
    else:
        outcome = train_stage(assignment, node_rank=int(os.environ.get("JOB_COMPLETION_INDEX", "0")))
    return _finish(outcome, assignment.outcome_path)


def _finish(outcome: Outcome, path: str) -> int:
    if outcome.failure:
        log.error("%s: %s", outcome.failure.reason, outcome.failure.to_error())
    Path(path).write_bytes(outcome.to_message())
    return _EXIT_CODES[outcome.result]


if __name__ == "__main__":
    sys.exit(main())
