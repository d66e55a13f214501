"""The prepare, train and publish stages, which a pod or `finetune run` runs. Each always returns an Outcome."""

import logging
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from upath import UPath

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.outcome import Outcome
from finetune_api.reasons import Reason
from finetune_trainer.base.mailbox import Mailbox
from finetune_trainer.base.registry.credentials import LOGIN_ADVICE
from finetune_trainer.base.storage.locations import is_local, resolve, runs_on_users_machine
from finetune_trainer.data.prepared import PreparationResult
from finetune_trainer.grading.trial import try_prepared_graders
from finetune_trainer.launch.failures import describe
from finetune_trainer.launch.installed_trackers import check_trackers
from finetune_trainer.launch.kept_log import KeptLog
from finetune_trainer.launch.output_space import with_output_space
from finetune_trainer.launch.preflight import preflight_check
from finetune_trainer.launch.scratch import with_scratch_bytes
from finetune_trainer.launch.stopping import Interrupted, interrupt, on_stop_signal
from finetune_trainer.launch.storage_probe import probe_large_copies, probe_storage
from finetune_trainer.launch.watchdog import Watchdog
from finetune_trainer.output.attempts import OutputAttempt, superseded
from finetune_trainer.output.checkpoints.catalog import remove_unfinished
from finetune_trainer.output.files import remove_folder
from finetune_trainer.output.identity import check_output_and_read_record, check_same_inputs, is_finished
from finetune_trainer.output.own_copies import CACHE_FOLDER
from finetune_trainer.output.ownership import acquire_output, heartbeating, wait_for_output
from finetune_trainer.output.record import RunRecord
from finetune_trainer.preparation.prepare import prepare, prepare_again_if_needed
from finetune_trainer.preparation.records import read_preparation
from finetune_trainer.publishing.targets import check_target, publish

log = logging.getLogger(__name__)

_NO_LOGIN_IN_TRAINING = (
    "what preparation fetched has been deleted, and trainer pods do not get spec.registrySecret. "
    "A new job on this output fetches it again, and resumes"
)


def prepare_stage(assignment: Assignment, *, in_pod: bool = False) -> Outcome:
    return _as_outcome("preparing", lambda: _prepare(assignment, in_pod=in_pod))


def train_stage(assignment: Assignment, node_rank: int) -> Outcome:
    return _as_outcome("starting", lambda: _train(assignment, node_rank))


def publish_stage(assignment: Assignment) -> Outcome:
    return _as_outcome("publishing", lambda: _publish(assignment))


def _prepare(assignment: Assignment, *, in_pod: bool) -> Outcome:
    output = resolve(assignment.spec.output.uri, assignment)
    if is_local(output) and any(path.is_file() for path in (output, *output.parents)):
        raise JobError(
            Reason.OUTPUT_NOT_WRITABLE, f"{output} or one of its parents is a file; name a folder", "spec.output.uri"
        )
    record = check_output_and_read_record(output, assignment.spec)
    if record and is_finished(output, record, assignment.spec):
        try:
            prepare(assignment, record)
            check_same_inputs(output, record, assignment.spec, read_preparation(assignment))
        finally:
            _remove_evaluated_copy(assignment, output)
        return _finished(record)
    check_trackers(assignment.spec.monitoring, in_pod=in_pod)
    for target in assignment.spec.output.publish or ():
        check_target(target, overwrite=assignment.may_overwrite(target), output=output)
    wait_for_output(output, assignment)
    if in_pod:
        probe_storage(assignment)
    facts = prepare(assignment, record)
    # Waiting and preparing take long, and the output's previous owner may have trained or finished meanwhile.
    latest = check_output_and_read_record(output, assignment.spec)
    if finished := _check_existing_run(output, latest, assignment, read_preparation(assignment)):
        return finished
    try_prepared_graders(assignment)
    if in_pod:  # `finetune run` skips these checks: it does not queue for GPUs, and its trainer starts a moment later.
        probe_large_copies(assignment, facts)
        preflight_check(assignment)
        facts = with_scratch_bytes(facts, assignment)
    return Outcome(result="prepared", facts=with_output_space(facts, output, record))


def _train(assignment: Assignment, node_rank: int) -> Outcome:
    # These import torch, which takes seconds and which a prepare pod may not need.
    from finetune_trainer.launch.node import run_ranks
    from finetune_trainer.launch.rendezvous import Rendezvous

    plan = assignment.plan
    assert plan is not None
    output = resolve(assignment.spec.output.uri, assignment)
    record = check_output_and_read_record(output, assignment.spec)
    if finished := _check_existing_run_before_training(output, record, assignment):
        return finished
    with ExitStack() as stack:
        mailbox = Mailbox(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="finetune-"))))
        watchdog = Watchdog(mailbox, assignment.grace_seconds)
        rendezvous = None
        if plan.nodes > 1:
            rendezvous = Rendezvous(assignment.master_address, assignment.master_port, node_rank, plan.nodes)
        # Node 0 acquires the output, and the other nodes learn its attempt through the rendezvous.
        if rendezvous and node_rank > 0:
            attempt = rendezvous.join_attempt(output)
        else:
            attempt = acquire_output(output, assignment)
            on_superseded = partial(watchdog.kill_ranks, describe(superseded(), "training"))
            stack.enter_context(heartbeating(attempt, mailbox.stop_requested, on_superseded))
            # The previous owner may have trained on, or finished the run, while this attempt waited for the output.
            latest = check_output_and_read_record(output, assignment.spec)
            if latest != record and (finished := _check_existing_run_before_training(output, latest, assignment)):
                return finished
            if rendezvous:
                rendezvous.announce_attempt(attempt)
        kept_log = stack.enter_context(KeptLog(mailbox.log_spool, attempt, node_rank).copying())
        if rendezvous:
            rendezvous.wait_for_all_nodes()
            stack.enter_context(rendezvous.sharing_activity(watchdog))
        outcome = run_ranks(assignment, plan, attempt, node_rank, mailbox, watchdog)
        if outcome.failure:
            kept_log.add(outcome.failure)
        if outcome.result == "exported" and node_rank == 0:
            _remove_evaluated_copy(assignment, output)
        return _clean_up_after(outcome, attempt, node_rank)


def _publish(assignment: Assignment) -> Outcome:
    asked, wanted = assignment.publication, assignment.spec.output
    assert asked is not None
    output = resolve(wanted.uri, assignment)
    # An output outlives its job, so another run may have been trained there since.
    record = check_output_and_read_record(output, assignment.spec)
    if record and record.began_after(asked.job_ended, asked.final):
        message = f"the output holds a run of {record.name} that began after this job had ended; publish that job"
        raise JobError(Reason.OUTPUT_CONFLICT, message, "spec.output.uri")
    overwrite = assignment.may_overwrite(asked.uri)
    published = publish(output, asked.uri, overwrite=overwrite, if_worse=wanted.publish_if_worse)
    return Outcome(result="published", published=published)


def _remove_evaluated_copy(assignment: Assignment, output: UPath) -> None:
    """Frees the space of a finished evaluation's copy of a checkpoint or an adapter, which may be a whole model."""
    if assignment.spec.training.only_evaluates:
        try:
            remove_folder(output / CACHE_FOLDER)
        except Exception as error:  # The evaluation is complete, and must not fail for this.
            log.warning("could not remove %s from the output: %s", CACHE_FOLDER, error)


def _clean_up_after(outcome: Outcome, attempt: OutputAttempt, node_rank: int) -> Outcome:
    if outcome.result == "exported":
        return outcome
    try:
        if node_rank == 0:
            remove_unfinished(attempt)
        current = attempt.is_current()
    except Exception as error:  # Raising would hide the ranks' outcome, which matters more.
        log.warning("could not remove unfinished checkpoints: %s", error)
        return outcome
    if not current:
        # Whatever error the ranks saw, its cause is that a newer attempt removed this one's files.
        raise superseded()
    return outcome


def _check_existing_run_before_training(
    output: UPath, record: RunRecord | None, assignment: Assignment
) -> Outcome | None:
    try:
        prepared = prepare_again_if_needed(assignment, record)
    except JobError as error:
        if assignment.spec.registry_secret and not runs_on_users_machine(assignment):
            error.message = error.message.replace(LOGIN_ADVICE, _NO_LOGIN_IN_TRAINING)
        raise
    return _check_existing_run(output, record, assignment, prepared)


def _check_existing_run(
    output: UPath, record: RunRecord | None, assignment: Assignment, prepared: PreparationResult
) -> Outcome | None:
    """Refuses an output that holds a run on other inputs. Returns the outcome if the run is finished already."""
    if record is None:
        return None
    check_same_inputs(output, record, assignment.spec, prepared)
    return _finished(record) if is_finished(output, record, assignment.spec) else None


def _finished(record: RunRecord) -> Outcome:
    log.info("the output is already finished, so nothing is trained")
    return Outcome(result="exported", facts=record.facts, progress=record.final)


def _as_outcome(doing: str, stage: Callable[[], Outcome]) -> Outcome:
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
