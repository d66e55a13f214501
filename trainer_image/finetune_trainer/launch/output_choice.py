"""Finds the output in which a job can train, for --new-output and --replace.

`finetune run` calls this directly, and `submit` runs it in a pod. The comparison runs the job's own preparation, so it
agrees with what the job would find. It leaves no files behind in the output of another run.
"""

import itertools
import logging
import sys
from functools import partial
from pathlib import Path

from upath import UPath

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.named_models import MODEL_FIELD, awaited_jobs, other_models
from finetune_api.output_choice import OutputAnswer, OutputQuestion, number_in_series, numbered
from finetune_api.process import prepare_process
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.sources import ModelSpec
from finetune_api.uris import DOWNLOADED, parse_uri
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.locations import resolve, work_folder
from finetune_trainer.data.prepared import PreparationResult
from finetune_trainer.data.sources.model_identity import first_difference
from finetune_trainer.launch.failures import describe
from finetune_trainer.monitoring.logs import configure_logs
from finetune_trainer.output.contents import child_names, children, marker_of
from finetune_trainer.output.files import remove_folder
from finetune_trainer.output.identity import (
    another_run,
    changed_other_model,
    check_output_and_read_record,
    check_same_inputs,
    is_finished,
)
from finetune_trainer.output.ownership import wait_for_output
from finetune_trainer.output.record import RunRecord
from finetune_trainer.preparation.prepare import prepare
from finetune_trainer.preparation.records import preparation_path, read_preparation

log = logging.getLogger(__name__)

_FIELD = "spec.output.uri"
_LONGEST_MESSAGE = 1500
"""The limit in bytes on a failure's message. With the URI, it fits in a 4,096-byte termination message."""


def choose_output(assignment: Assignment, question: OutputQuestion) -> OutputAnswer:
    # Use a separate owner, so that the comparison cannot overwrite the preparation record of a running job.
    assignment = assignment.model_copy(update={"owner": f"{assignment.owner}-comparison"})
    try:
        with named_storage_errors(_FIELD):
            if question.may_move:
                return _first_usable(assignment, question.taken)
            record = _own_run(assignment)
            if record is None and question.prepared_by and _differs_from_preparation(assignment, question.prepared_by):
                return OutputAnswer(uri=assignment.spec.output.uri, is_prepared_otherwise=True)
            return _answer(assignment, record)
    except Exception as error:
        failure = describe(error, "comparing the job with its output")
        if failure.reason == Reason.CRASHED:
            log.exception("crashed while comparing the job with its output")
        return OutputAnswer(uri=assignment.spec.output.uri, failure=failure)


def _first_usable(assignment: Assignment, taken: list[str]) -> OutputAnswer:
    """Returns the first numbered output that the job can use.

    An output that holds the job's own run is preferred, even if one with a lower number has been deleted since.
    """
    uri = assignment.spec.output.uri
    refused = {number_in_series(uri, other) for other in taken}
    for number in _later_numbers(assignment):
        candidate = assignment.with_output(numbered(uri, number))
        if number not in refused and _may_hold_own_run(candidate):
            if answer := _try(candidate, is_first=False):
                return answer
            refused.add(number)
    for number in itertools.count(1):
        if number == 2 and not _has_siblings(uri):
            message = (
                f"{uri} holds another run, and no folder can be made next to it; use a subfolder of the claim or bucket"
            )
            raise JobError(Reason.OUTPUT_CONFLICT, message, _FIELD)
        candidate = assignment.with_output(numbered(uri, number))
        if number not in refused and (answer := _try(candidate, is_first=number == 1)):
            return answer
    raise AssertionError("itertools.count does not end")


def _has_siblings(uri: str) -> bool:
    return Path(parse_uri(uri).path).name not in ("", "..")


def _later_numbers(assignment: Assignment) -> list[int]:
    if not _has_siblings(assignment.spec.output.uri):
        return []
    output = _output_of(assignment)
    numbers = (number_in_series(output.name, name) for name in child_names(output.parent))
    return sorted((number for number in numbers if number and number > 1), reverse=True)


def _may_hold_own_run(assignment: Assignment) -> bool:
    try:
        return check_output_and_read_record(_output_of(assignment), assignment.spec) is not None
    except JobError as error:
        if error.reason != Reason.OUTPUT_CONFLICT:
            raise
        return False


def _try(assignment: Assignment, *, is_first: bool) -> OutputAnswer | None:
    """Returns the answer for this output, or None if the job cannot use it."""
    output = _output_of(assignment)
    if not is_first and output.is_file():
        return None
    try:
        record = _own_run(assignment)
        if record is None:
            # The user named only the first folder. A numbered one may hold unrelated files of theirs.
            if not is_first and child_names(output) and not marker_of(output):
                return None
            wait_for_output(output, assignment)  # A job that has not finished its first step holds only the lease.
        return _answer(assignment, record)
    except JobError as error:
        if error.reason != Reason.OUTPUT_CONFLICT or error.field not in (_FIELD, None):
            raise
        return None


def _answer(assignment: Assignment, record: RunRecord | None) -> OutputAnswer:
    is_done = record is not None and is_finished(_output_of(assignment), record, assignment.spec)
    return OutputAnswer(uri=assignment.spec.output.uri, is_finished=is_done)


def _own_run(assignment: Assignment) -> RunRecord | None:
    """Returns the record of this job's earlier work in its output, or None if the output is unused.

    Raises HoldsAnotherRun if the work is another run's.
    """
    output, spec = _output_of(assignment), assignment.spec
    record = check_output_and_read_record(output, spec)
    if record is None:
        return None
    if _names_another_model(spec.model, record):
        raise another_run(spec, record, f"on another model ({record.spec['model']['uri']})")
    if field := next(filter(partial(_names_another_other_model, spec, record), other_models(spec)), None):
        raise another_run(spec, record, f"with another model in {field}")
    cached = _cache_entries(assignment)
    try:
        check_same_inputs(output, record, spec, _preparation(assignment, record))
    except JobError:
        # Remove the model and examples that this comparison has cached in the other run's output.
        for entry in _cache_entries(assignment) - cached:
            remove_folder(entry)
        raise
    return record


def _differs_from_preparation(assignment: Assignment, owner: str) -> bool:
    """Returns whether this job's inputs differ from those that `owner`, a job that has not trained yet, prepared.

    If `owner` has no preparation record its inputs are unknown, and they count as different.
    """
    theirs = assignment.model_copy(update={"owner": owner})
    if awaited_jobs(assignment.spec).keys() - {MODEL_FIELD} or not preparation_path(theirs).exists():
        return True
    before, now = read_preparation(theirs), _preparation(assignment, None)
    changed_file = first_difference(before.model_files or {}, now.model_files or {})
    old, new = (
        (each.data_hash, each.graded_rows_hash, each.adapter, each.code_hash, each.chat_template)
        for each in (before, now)
    )
    other_model = changed_other_model({field: own.identity for field, own in before.other_models.items()}, now)
    return changed_file is not None or other_model is not None or old != new


def _names_another_model(model: ModelSpec, record: RunRecord) -> bool:
    """Returns whether the model's URI alone shows that the run used another model.

    A job:// URI is still unresolved only if that job has no result yet, so the run cannot have started from it. A
    different model on the Hub or in a registry is not compared by content, because it would have to be downloaded into
    the other run's output.
    """
    stored = record.spec["model"]
    if model.uri.startswith(DOWNLOADED) and stored["uri"].startswith(DOWNLOADED):
        is_same_repository = model.uri.rstrip("/") == stored["uri"].rstrip("/")
        return not (is_same_repository and model.revision in (stored["revision"], record.model_commit))
    return model.parent_job is not None


def _names_another_other_model(spec: FineTuneJobSpec, record: RunRecord, field: str) -> bool:
    """Works like `_names_another_model`, for the teacher or a reward model."""
    model, stored = other_models(spec)[field], record.other_models.get(field)
    if stored and stored.uri.startswith(DOWNLOADED) and model.uri.startswith(DOWNLOADED):
        is_same_repository = model.uri.rstrip("/") == stored.uri.rstrip("/")
        return not (is_same_repository and model.revision in (stored.revision, stored.commits.get(stored.uri)))
    return model.parent_job is not None


def _preparation(assignment: Assignment, record: RunRecord | None) -> PreparationResult:
    prepare(assignment, record)
    preparation = read_preparation(assignment)
    preparation_path(assignment).unlink(missing_ok=True)
    return preparation


def _cache_entries(assignment: Assignment) -> set[UPath]:
    work = work_folder(assignment)
    kinds = (work / kind for kind in child_names(work))
    return {kind / item.path for kind in kinds for item in children(kind) if item.kind == "folder"}


def _output_of(assignment: Assignment) -> UPath:
    return resolve(assignment.spec.output.uri, assignment)


def main() -> None:
    """Runs in a pod. It takes the question as its only argument, and writes the answer as the termination message."""
    configure_logs()
    prepare_process()
    try:
        assignment = Assignment.from_environment()
    except JobError as error:
        sys.exit(error.message)  # The kubelet puts the end of the log into the termination message.
    answer = choose_output(assignment, OutputQuestion.model_validate_json(sys.argv[1]))
    if answer.failure:
        message = answer.failure.message.encode()[:_LONGEST_MESSAGE].decode(errors="ignore")
        answer = answer.model_copy(update={"failure": answer.failure.model_copy(update={"message": message})})
    Path(assignment.outcome_path).write_text(answer.model_dump_json(exclude_none=True), encoding="utf-8")


if __name__ == "__main__":
    main()
