"""Refuses chains of jobs, linked through job://name, that could never start."""

from collections.abc import Callable, Mapping

from finetune_api.errors import JobError
from finetune_api.named_models import MODEL_FIELD, TEACHER_FIELD
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec


def refuse_parent_without_model(name: str, parent: FineTuneJobSpec, field: str = MODEL_FIELD) -> None:
    """Refuses a job whose result will not be the kind of model that `field` needs."""
    training = parent.training
    if training.only_evaluates:
        message = (
            f"The job {name} only evaluates, so it has no model. The model that it evaluates is {parent.model.uri}."
        )
        raise JobError(Reason.MODEL_NOT_FOUND, message, field)
    if field == MODEL_FIELD:
        return
    is_teacher = field == TEACHER_FIELD
    if not (training.can_generate if is_teacher else training.scores_sequences and not training.reads_labels):
        needed = "a causal language model" if is_teacher else "a reward model"
        message = f"The job {name} has the objective {training.objective}, so its result is not {needed}."
        raise JobError(Reason.MODEL_UNSUPPORTED, message, field)


def refuse_loop(name: str, awaited_by: Callable[[str], Mapping[str, str]]) -> None:
    """Raises JobError if the job waits for itself, directly or through other jobs.

    `awaited_by` gives the jobs for which a job waits, each under the field that names it.
    """
    seen: set[str] = set()
    chains = [(field, [name, awaited]) for field, awaited in awaited_by(name).items()]
    while chains:
        field, chain = chains.pop()
        if chain[-1] == name:
            loop = " -> ".join(chain)
            message = f"The jobs wait for each other in a loop: {loop:.800}. Let one of them start from a model."
            raise JobError(Reason.INVALID_SPEC, message, field)
        if chain[-1] not in seen:
            seen.add(chain[-1])
            chains += [(field, [*chain, awaited]) for awaited in awaited_by(chain[-1]).values()]
