"""Everything that a job does before it holds a GPU: fetch the model, tokenize the data, report the facts."""

import logging

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.facts import Facts
from finetune_api.literal_fields import check_literal_fields
from finetune_api.reasons import Reason
from finetune_trainer.base.storage.entries import is_complete
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.locations import resolve, runs_on_users_machine, work_folder
from finetune_trainer.data.dataset import Dataset, find_dataset
from finetune_trainer.data.prepared import PreparationResult
from finetune_trainer.data.sources.model_files import MODEL_FIELD
from finetune_trainer.data.sources.model_identity import KnownModel
from finetune_trainer.objectives.objective import find_objective
from finetune_trainer.output.migrations import work_format_1
from finetune_trainer.output.record import RunRecord
from finetune_trainer.preparation.chat_template import template_of_run
from finetune_trainer.preparation.code import code_entry, code_is_intact, read_code, store_code
from finetune_trainer.preparation.fetching import fetch_other_models, fetch_start
from finetune_trainer.preparation.records import model_folder, preparation_path, read_preparation
from finetune_trainer.preparation.result import prepare_from
from finetune_trainer.preparation.start_copies import copy_start_into_output
from finetune_trainer.preparation.verification import examples_are_intact
from finetune_trainer.publishing.result import PUBLISH_FIELD, unreachable_base

logger = logging.getLogger(__name__)


def prepare(assignment: Assignment, stored_run: RunRecord | None = None) -> Facts:
    """Prepares a job. `stored_run` is the record of the run that the output holds, if any.

    This writes only to the model cache and to the output's .work and base/, and reuses what is there. When everything
    is in place, it only hashes files and reads the weights' headers and a few embedding rows: it parses no row, loads
    no tokenizer and asks the hub for no model. Only a teacher, reward models and the address of a chat template are
    checked again each time.
    """
    return _prepare(assignment, stored_run).facts


def prepare_again_if_needed(assignment: Assignment, stored_run: RunRecord | None) -> PreparationResult:
    """Prepares the job again if files were deleted, damaged or replaced since. Each attempt calls this first."""
    if stored_run is not None and not preparation_path(assignment).exists():
        logger.warning(".work is gone, so the model and the data are prepared again")
        return _prepare(assignment, stored_run)
    preparation = read_preparation(assignment)
    with named_storage_errors("spec.output.uri"):
        has_examples = examples_are_intact(work_folder(assignment) / "examples" / preparation.examples)
        has_adapter = preparation.adapter is None or is_complete(resolve(preparation.adapter.folder, assignment))
        has_code = preparation.code_hash is None or code_is_intact(code_entry(assignment, preparation.code_hash))
    with named_storage_errors(MODEL_FIELD):
        base = KnownModel(model_folder(assignment, preparation).path, preparation.model_files or {})
        changed_file = base.changed_file()
    if changed_file:
        logger.warning("The model's %s has changed since it was prepared", changed_file)
    is_intact = has_examples and has_adapter and has_code and _other_models_are_intact(assignment, preparation)
    if changed_file or not is_intact or work_format_1.lacks_hashes(preparation, stored_run):
        return _prepare(assignment, stored_run)
    return preparation


def _other_models_are_intact(assignment: Assignment, preparation: PreparationResult) -> bool:
    for field, model in preparation.other_models.items():
        with named_storage_errors(field):
            if model.adapter_folder and not is_complete(resolve(model.adapter_folder, assignment)):
                return False
            if changed_file := KnownModel(resolve(model.folder, assignment), model.identity.files).changed_file():
                logger.warning("The file %s of %s has changed since it was prepared", changed_file, field)
                return False
    return True


def _prepare(assignment: Assignment, stored_run: RunRecord | None) -> PreparationResult:
    data = stored_run or _checked_dataset(assignment)
    template = template_of_run(assignment, stored_run)
    code_hash = store_code(read_code(assignment), assignment)
    if assignment.spec.training.only_evaluates:  # It leaves no result that depends on a copy in base/.
        start = fetch_start(assignment, stored_run)
    else:
        start = fetch_start(assignment, stored_run, is_new_run=stored_run is None)
        start = copy_start_into_output(start, assignment, stored_run)
    if stored_run is None:
        _refuse_unpublishable_adapter(assignment, start.base_uri)
    return prepare_from(start, data, assignment, code_hash, fetch_other_models(assignment, stored_run), template)


def _refuse_unpublishable_adapter(assignment: Assignment, base_uri: str) -> None:
    spec = assignment.spec
    problem = unreachable_base(base_uri, in_cluster=not runs_on_users_machine(assignment))
    if problem and spec.output.publish and spec.lora and not spec.output.merged:
        raise JobError(Reason.INVALID_SPEC, problem, PUBLISH_FIELD)


def _checked_dataset(assignment: Assignment) -> Dataset:
    """Most mistakes show in the first rows, so those are checked before the model is downloaded."""
    check_literal_fields(assignment.spec)
    dataset = find_dataset(assignment, find_objective(assignment.spec.training).encoder)
    with named_storage_errors("spec.output.uri", writing=True):
        first_time = not preparation_path(assignment).exists()
    if first_time:
        dataset.check_first_rows()
    return dataset
