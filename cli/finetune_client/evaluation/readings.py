"""Chooses how the new rows are read: with which objective, columns and system prompt, and from which split."""

from collections.abc import Mapping
from typing import NamedTuple

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.sources import Columns
from finetune_api.spec.training import (
    OBJECTIVE_TO_EVALUATE_PROMPTS,
    ObjectiveName,
    objective_to_evaluate_head,
    objective_to_evaluate_pairs,
)
from finetune_client.evaluation.subject import Subject

_DATA_FIELD = "spec.dataset.uri"
_ROWS_TO_READ = 100
_HELD_OUT_SPLITS = ("test", "validation", "holdout")


class Reading(NamedTuple):
    objective: ObjectiveName
    columns: Columns | None
    has_answers: bool = True
    """Whether the rows have answers to grade. Plain text has none, and a classifier generates none."""


def possible_readings(subject: Subject, *, has_graders: bool) -> list[Reading]:
    """Returns the ways to read new rows that suit the model, starting with those of its own run."""
    run = subject.run
    own = _columns_of(run) if run else [None]
    if run and not run.training.can_generate:
        return [Reading(run.training.objective, columns, has_answers=False) for columns in dict.fromkeys([*own, None])]
    if subject.outputs:
        return [Reading(objective_to_evaluate_head(subject.outputs), None, has_answers=False)]
    earlier = [columns for stage in subject.earlier_runs for columns in _columns_of(stage)]
    if run and run.training.samples_answers and run.graders and has_graders:
        # Its rows need no answers, but may have them.
        return [Reading(OBJECTIVE_TO_EVALUATE_PROMPTS, columns) for columns in dict.fromkeys([*own, None, *earlier])]
    for_pairs, _ = objective_to_evaluate_pairs(run.training.objective if run else None)
    trained_on_pairs = run is not None and run.training.trains_on_pairs
    own, earlier = list(map(_with_completion, own)), list(map(_with_completion, earlier))
    readings = [Reading(for_pairs if trained_on_pairs else "causal-lm", columns) for columns in own]
    for columns in (*own, None, *earlier):
        readings += [Reading("causal-lm", columns), Reading(for_pairs, columns)]
        if columns and columns.chosen and columns.prompt:  # The questions of pairs may come with single answers.
            single = {"chosen": None, "rejected": None, "completion": columns.answer or "answer"}
            readings.append(Reading("causal-lm", columns.model_copy(update=single)))
    if subject.facts and "text" in subject.facts.data.format.split("+"):
        readings += [Reading("causal-lm", columns, has_answers=False) for columns in (*own, None)]
    return list(dict.fromkeys(readings))


def _with_completion(columns: Columns | None) -> Columns | None:
    """A loss needs an answer, so columns that name only a prompt take the expected answer for it."""
    if columns and columns.names_only_a_prompt:
        return columns.model_copy(update={"completion": columns.answer or "answer", "answer": None})
    return columns


def system_prompts(run: FineTuneJobSpec, reading: Reading) -> set[str | None]:
    """Returns the system prompts of the run's sources that have these columns, or else those of all its sources."""
    sources = run.dataset.training_sources().values()
    return {source.system for source in [own for own in sources if own.columns == reading.columns] or sources}


def _columns_of(run: FineTuneJobSpec) -> list[Columns | None]:
    """Returns the columns of each source. Named ones come first, because detection may accept the same rows."""
    sources = [*run.dataset.training_sources().values(), *run.dataset.eval_sources()]
    return sorted(dict.fromkeys(source.columns for source in sources), key=lambda columns: columns is None)


def held_out_split(spec: FineTuneJobSpec, claims: Mapping[str, str]) -> str | None:
    """Returns the held-out split of a folder that has one. Left to itself, the job would take the training split."""
    from finetune_trainer.data.sources.data_folders import list_data
    from finetune_trainer.data.sources.dataset import FileChoice

    source = spec.dataset.training_sources().get(_DATA_FIELD)
    if source is None or source.split:
        return None
    listing = list_data(source.uri, _DATA_FIELD, Assignment(name="evaluate", spec=spec, claims=dict(claims)))
    for split in () if listing.file or listing.pattern else _HELD_OUT_SPLITS:
        try:
            FileChoice(listing, source.model_copy(update={"split": split}), _DATA_FIELD, lambda _: None).names()
        except JobError as error:
            if error.field != "spec.dataset.split":
                raise
        else:
            return split
    return None


def why_rows_do_not_fit(spec: FineTuneJobSpec, claims: Mapping[str, str]) -> JobError | None:
    """Reads the first rows as the job would, and returns the error with which it would refuse them, if any."""
    from finetune_trainer.data.dataset import find_dataset
    from finetune_trainer.data.trained_prompts import NO_PROMPTS
    from finetune_trainer.objectives.objective import find_objective

    spec = spec.model_copy(update={"dataset": spec.dataset.model_copy(update={"max_rows": _ROWS_TO_READ})})
    assignment = Assignment(name="evaluate", spec=spec, claims=dict(claims))
    try:
        find_dataset(assignment, find_objective(spec.training).encoder, trained_before=NO_PROMPTS).check_first_rows()
    except JobError as error:
        if error.reason != Reason.DATASET_INVALID:
            raise
        return error
    return None
