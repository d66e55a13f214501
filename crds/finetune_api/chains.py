"""Refuses chains of jobs, linked through job://name, that could never start."""

from collections.abc import Callable

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec


def refuse_parent_without_model(name: str, parent: FineTuneJobSpec) -> None:
    if parent.training.only_evaluates:
        message = (
            f"The job {name} only evaluates, so it has no model. The model that it evaluates is {parent.model.uri}."
        )
        raise JobError(Reason.MODEL_NOT_FOUND, message, "spec.model.uri")


def refuse_loop(name: str, parent_of: Callable[[str], str | None]) -> None:
    """Raises JobError if the job waits for itself, directly or through other jobs."""
    chain = {name: None}
    parent = parent_of(name)
    while parent is not None and parent not in chain:
        chain[parent] = None
        parent = parent_of(parent)
    if parent == name:
        loop = " -> ".join([*chain, name])
        message = f"The jobs wait for each other in a loop: {loop:.800}. Let one of them start from a model."
        raise JobError(Reason.INVALID_SPEC, message, "spec.model.uri")
