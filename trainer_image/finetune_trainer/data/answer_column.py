"""What a job does with the column that holds each row's expected answer, and with the row's other columns."""

from dataclasses import dataclass
from typing import Any, Self

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.sources import Columns, DataSource
from finetune_trainer.data.readers.json_values import to_json
from finetune_trainer.data.readers.rows import normal_name
from finetune_trainer.data.shapes.detect import CHAT_EXTRAS, PARTS_OF_AN_INSTRUCTION, QUESTION_COLUMNS, RowShape
from finetune_trainer.data.shapes.fields import as_text, is_set

NEEDS_AN_ANSWER = "a row that is evaluated needs its expected answer, in a column named answer or in columns.answer"
ONLY_FOR_EVALUATION = (
    "add it as the assistant's last turn. The answer column replaces that turn only in evalUri, and in a job of no "
    "steps that evaluates all rows"
)
DEFAULT_ANSWER_COLUMN = "answer"


@dataclass(frozen=True)
class AnswerUse:
    """How the rows of one source are graded. The defaults are those of a job without graders."""

    column: str | None = None
    """The normal name of the answer column, which a file need not have."""
    is_required: bool = False
    """Whether the user has named the column for these rows, so that a file without it is a mistake."""
    has_graders: bool = False
    has_function: bool = False
    """Whether a grader is a function, which gets every column."""
    is_only_evaluated: bool = False
    """Whether no row is ever trained, so that the answer column may stand in for a row's own answer."""

    @classmethod
    def of(cls, spec: FineTuneJobSpec, source: DataSource, *, is_eval_uri: bool) -> Self:
        named = source.columns.answer if source.columns else None
        # Without graders, evalUri is read as it always has been, so that stored runs keep their examples.
        is_only_evaluated = spec.holds_out_all_rows or (is_eval_uri and bool(named or spec.graders))
        if spec.training.reads_labels:
            if named:
                message = f"a classifier's expected answer is its label; set columns.label to {named} instead"
                raise JobError(Reason.INVALID_SPEC, message, "spec.dataset.columns.answer")
            return cls(is_only_evaluated=is_only_evaluated)  # The label is the expected answer.
        if not (named or spec.graders or is_only_evaluated):
            return cls()
        # evalUri shares the dataset's columns, and the training rows beside it are graded only if they are prompts.
        is_for_eval_uri = spec.dataset.eval_uri and not is_eval_uri and source.columns == spec.dataset.columns
        return cls(
            column=normal_name(named or DEFAULT_ANSWER_COLUMN),
            is_required=bool(named) and (spec.training.takes_rewards or not is_for_eval_uri),
            has_graders=bool(spec.graders),
            has_function=any(grader.function for grader in spec.graders or ()),
            is_only_evaluated=is_only_evaluated,
        )

    def graders_read(self, column: str, shape: RowShape) -> bool:
        return self.has_graders and shape.name != "text" and (self.has_function or column == self.column)

    def question_shape(self, names: list[str], columns: Columns | None) -> RowShape | None:
        """Returns the shape of rows that have only a question and an expected answer, if such rows are allowed."""
        if not self.is_only_evaluated or self.column not in names or (columns and not columns.completion):
            return None
        candidates = [normal_name(columns.prompt or "")] if columns else QUESTION_COLUMNS
        question = next((name for name in candidates if name in names and name != self.column), None)
        if question is None:
            return None
        parts = PARTS_OF_AN_INSTRUCTION if question == "instruction" and not columns else ()
        return RowShape("prompt-completion", (question, self.column), (*parts, *CHAT_EXTRAS))


def answer_text(value: Any) -> str | None:
    """Returns a cell of the answer column as text, or None if it is empty. A list or an object is written as JSON."""
    if not is_set(value) or isinstance(value, bytes):
        return None
    text = to_json(value) if isinstance(value, dict | list) else as_text(value, "answer")
    return text if text.strip() else None
