"""Tries a job's graders on its rows, so that a mistake fails the job before it holds a GPU."""

import logging
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.named_models import TEACHER_FIELD
from finetune_api.printable import printable
from finetune_api.reasons import Reason
from finetune_api.spec.grading import Grader
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.base.liveness import report_alive
from finetune_trainer.data.prompt_rows import PromptRow, TrainingRows, open_training_rows, read_held_out_rows
from finetune_trainer.grading.graders import Graders
from finetune_trainer.grading.grades import Completion
from finetune_trainer.grading.reward_model_setup import RewardModelSetup, reward_model_setups
from finetune_trainer.preparation.code import read_code, write_code
from finetune_trainer.preparation.records import open_for_grading, open_other_models, read_preparation

log = logging.getLogger(__name__)

_TRIED_ROWS = 3
_MOST_TRIED_PARAMETERS = 200_000_000
_ROWS_AT_A_TIME = 4096
_STAND_IN_ANSWER = "This answer only tries the grader."
_FIX_THE_ROWS = "Correct the rows, name the right column in dataset.columns.answer, or choose another grader"


def try_prepared_graders(assignment: Assignment) -> None:
    if assignment.spec.graders:
        folder, code_dir = open_for_grading(assignment)
        _try_graders(
            assignment.spec,
            read_held_out_rows(folder),
            open_training_rows(folder),
            code_dir,
            _small_reward_models(assignment),
        )


def _small_reward_models(assignment: Assignment) -> dict[str, RewardModelSetup]:
    """Returns the reward models if they are small enough to try on the prepare pod's CPU, and otherwise none."""
    preparation = read_preparation(assignment)
    sizes = preparation.facts.reward_models
    if sizes is None or sizes.parameters > _MOST_TRIED_PARAMETERS:
        return {}
    stored = {field: model for field, model in preparation.other_models.items() if field != TEACHER_FIELD}
    return reward_model_setups(open_other_models(assignment, stored))


def try_unprepared_graders(
    assignment: Assignment, held_out: Sequence[PromptRow], training: TrainingRows | None
) -> None:
    """The same trial for `finetune check`, which writes nothing to the output and loads no reward model."""
    with tempfile.TemporaryDirectory(prefix="finetune-check-") as folder:
        write_code(read_code(assignment), Path(folder))
        _try_graders(assignment.spec, held_out, training, Path(folder), models={})


def _try_graders(
    spec: FineTuneJobSpec,
    held_out: Sequence[PromptRow],
    training: TrainingRows | None,
    code_dir: Path | None,
    models: Mapping[str, RewardModelSetup],
) -> None:
    total_steps = 1 if spec.training.max_steps is None else spec.training.max_steps
    graded_training = training if spec.training.takes_rewards else None
    splits: dict[str, Iterable[PromptRow]] = {"training": graded_training or (), "held-out": held_out}
    for index, grader in enumerate(spec.graders or ()):
        field = f"spec.graders[{index}]"
        if grader.model and grader.model not in models:
            continue
        with Graders([grader], code_dir, models) as graders:
            for split, rows in splits.items():
                tried = rows if grader.builtin else islice(rows, 1) if grader.model else _sample(rows)
                count, failures = _failures(graders, tried, partial(_trial_answer, grader), total_steps, field)
                if grader.builtin:
                    _check_expected_answers(grader, rows, failures, f"{count:,} {split} rows", field)
                elif failures and len(failures) == count:
                    raise JobError(Reason.INVALID_SPEC, f"the grader failed when it was tried on {failures[0]}", field)
                elif failures:  # The function works on other rows, and training counts the rows on which it fails.
                    log.warning("A grader failed when it was tried on %s", failures[0])


def _failures(
    graders: Graders, rows: Iterable[PromptRow], answer_to: Callable[[PromptRow], str], total_steps: int, field: str
) -> tuple[int, list[str]]:
    """Grades an answer to each row, and returns the number of rows and the failures."""
    count, failures, remaining = 0, [], iter(rows)
    while batch := list(islice(remaining, _ROWS_AT_A_TIME)):
        # No tokenizer is loaded here, so the prompt's last token stands in for the answer's tokens.
        completions = [Completion(row, answer_to(row), row.prompt_ids[-1:]) for row in batch]
        try:
            grades = graders.grade(completions, step=0, total_steps=total_steps)
        except JobError as error:
            raise JobError(Reason.INVALID_SPEC, error.message, field) from error
        pairs = zip(batch, grades, strict=True)
        failures += [printable(f"{row.place}: {grade.error}") for row, grade in pairs if grade.error]
        count += len(batch)
        report_alive()
    return count, failures


def _trial_answer(grader: Grader, row: PromptRow) -> str:
    """A row's own answer may be longer than any that is generated, and so too long for a reward model."""
    return "A" if grader.model else row.expected or _STAND_IN_ANSWER


def _sample(rows: Iterable[PromptRow]) -> list[PromptRow]:
    """Returns the first rows, and each later one that has a new column, so that a function gets all its keywords."""
    sample: list[PromptRow] = []
    columns: set[str] = set()
    for row in rows:
        if len(sample) < _TRIED_ROWS or not columns.issuperset(row.columns):
            sample.append(row)
            columns.update(row.columns)
    return sample


def _check_expected_answers(
    grader: Grader, rows: Iterable[PromptRow], failures: list[str], described_rows: str, field: str
) -> None:
    if grader.builtin == "json" and any(row.expected for row in rows):
        # Without an expected answer any valid JSON is right, and one mean must not mix those two measures.
        failures = failures + [f"{row.place}: the row has no expected answer" for row in rows if not row.expected]
    if failures:
        problem = f"{grader.name} cannot grade {len(failures):,} of the {described_rows}"
        raise JobError(Reason.DATASET_INVALID, f"{problem}, such as {failures[0]}. {_FIX_THE_ROWS}", field)
