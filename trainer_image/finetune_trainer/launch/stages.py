"""The two things that a pod, or `finetune run`, does. Each ends in an Outcome, whatever happens."""

import logging
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from upath import UPath

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.outcome import Outcome
from finetune_api.reasons import Reason
from finetune_trainer.launch.failures import describe
from finetune_trainer.launch.mailbox import Mailbox
from finetune_trainer.launch.stopping import Interrupted, interrupt, on_stop_signal
from finetune_trainer.launch.watchdog import Watchdog
from finetune_trainer.output.attempts import superseded
from finetune_trainer.output.identity import is_finished, own_record
from finetune_trainer.output.ownership import await_turn, claim_output, holding
from finetune_trainer.prepared import read_receipt
from finetune_trainer.storage.locations import is_local, resolve

log = logging.getLogger(__name__)


def prepare_stage(assignment: Assignment) -> Outcome:
    return _guarded("preparing", lambda: _prepare(assignment))


def train_stage(assignment: Assignment, node: int) -> Outcome:
    return _guarded("starting", lambda: _train(assignment, node))


def _prepare(assignment: Assignment) -> Outcome:
    from finetune_trainer.prepare import prepare  # Trainer pods need not import the tokenizers.

    output = resolve(assignment.spec.output.uri, assignment)
    if is_local(output) and any(path.is_file() for path in (output, *output.parents)):
        raise JobError(Reason.OUTPUT_NOT_WRITABLE, f"{output} is a file, or lies under one", "spec.output.uri")
    record = own_record(output, assignment.spec)
    if not (record and is_finished(output, record)):
        await_turn(output, assignment)
    facts = prepare(assignment)
    return _finished(output, assignment) or Outcome(result="prepared", facts=facts)


def _train(assignment: Assignment, node: int) -> Outcome:
    from finetune_trainer.launch.meeting import Meeting  # Prepare pods need not import torch.
    from finetune_trainer.launch.torchrun import run_ranks

    plan = assignment.plan
    assert plan is not None
    output = resolve(assignment.spec.output.uri, assignment)
    if finished := _finished(output, assignment):
        return finished
    with ExitStack() as stack:
        mailbox = Mailbox(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="finetune-"))))
        watchdog = Watchdog(mailbox, assignment.grace_seconds)
        meeting = Meeting(assignment.master_address, assignment.master_port, node, plan.nodes)
        if node == 0:
            attempt = claim_output(output, assignment)
            give_way = describe(superseded(), "training")
            stack.enter_context(holding(attempt, mailbox.stop_requested, lambda: watchdog.end_ranks(give_way)))
            if finished := _finished(output, assignment):  # The last owner may have got there before the claim.
                return finished
            meeting.announce(attempt)
        else:
            attempt = meeting.join_attempt(output)
        meeting.await_everyone()
        outcome = run_ranks(assignment, plan, attempt, node, mailbox, watchdog)
        if outcome.result == "failed" and not attempt.is_current():
            # Whatever broke, the cause is that the successor removed this attempt's files.
            raise superseded()
        return outcome


def _finished(output: UPath, assignment: Assignment) -> Outcome | None:
    record = own_record(output, assignment.spec, read_receipt(assignment))
    if record is None or not is_finished(output, record):
        return None
    log.info("the output is already finished, so nothing is trained")
    return Outcome(result="exported", facts=record.facts, progress=record.final)


def _guarded(doing: str, stage: Callable[[], Outcome]) -> Outcome:
    try:
        with on_stop_signal(interrupt):
            return stage()
    except Interrupted:
        return Outcome(result="interrupted")
    except Exception as error:
        failure = describe(error, doing)
        if failure.reason == Reason.CRASHED:
            log.exception("crashed while %s", doing)
        return Outcome(result="failed", failure=failure)
