"""Keeps the text of a chat template that was given by its address, so that the run outlives that address."""

import logging

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.uris import parse_uri
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.output.record import RunRecord
from finetune_trainer.output.template_address import FetchedTemplate, fetch_template
from finetune_trainer.preparation.records import preparation_path, read_preparation

logger = logging.getLogger(__name__)

_IS_GONE = (Reason.MODEL_NOT_FOUND, Reason.DATASET_NOT_FOUND, Reason.CLAIM_NOT_FOUND, Reason.STORAGE_UNAVAILABLE)


def template_of_run(assignment: Assignment, stored_run: RunRecord | None) -> FetchedTemplate | None:
    """Works like `fetch_template`, but may return the text that this run has read before.

    A branch of the hub is read only once, like a model's. A file is read again while it exists, so that an edited
    template is noticed and is not taken for the run's own.
    """
    address = assignment.spec.model.template_address
    if address is None:
        return None
    kept = _kept_text(assignment, stored_run)
    if kept and parse_uri(address).scheme == "hf":
        return FetchedTemplate(kept)
    try:
        return fetch_template(assignment)
    except JobError as error:
        if not (kept and error.reason in _IS_GONE):
            raise
        logger.warning("The run keeps its own copy of the chat template: %s", error.message)
        return FetchedTemplate(kept)


def _kept_text(assignment: Assignment, run: RunRecord | None) -> str | None:
    if run is None:
        with named_storage_errors("spec.output.uri", writing=True):
            was_prepared = preparation_path(assignment).exists()
        return read_preparation(assignment).chat_template if was_prepared else None
    spec = assignment.spec
    is_same = run.is_same_address(run.spec["model"].get("chatTemplate"), str(spec.model.chat_template), spec.output.uri)
    return run.chat_template if is_same else None
