"""Which columns of a file hold its prompts, for a job that samples the answers."""

from collections.abc import Collection
from typing import Any

from finetune_api.spec.sources import Columns
from finetune_trainer.data.answer_column import answer_text
from finetune_trainer.data.shapes.detect import (
    CHAT_EXTRAS,
    PARTS_OF_AN_INSTRUCTION,
    QUESTION_COLUMNS,
    RowShape,
    detect_shape,
)
from finetune_trainer.data.shapes.family import ShapeFamily
from finetune_trainer.data.shapes.fields import RowFields, WrongObjective
from finetune_trainer.data.shapes.other_tasks import refuse_media


class PromptShapes(ShapeFamily):
    """Rows that have a prompt. A row's own answer is optional, and is only what the graders expect."""

    example_columns = "{prompt: COLUMN}"
    has_answers = False

    def is_header(self, names: Collection[str], columns: Columns | None) -> bool:
        return super().is_header(names, columns) or (columns is None and _prompt_shape(names) is not None)

    def detect(self, names: Collection[str], columns: Columns | None, lists: Collection[str]) -> RowShape | None:
        if columns:
            if columns.chosen or columns.text:
                raise WrongObjective(f"this job needs prompts; set spec.dataset.columns to {self.example_columns}")
            return detect_shape(names, columns)
        with_answer = detect_shape(names, None, lists)
        # A column named `prompt` wins over a whole chat, as in TRL. The answer column need not be text, so it is left
        # to the graders and not read as a turn.
        if with_answer is None or not with_answer.is_chat or "answer" in with_answer.columns:
            return _prompt_shape(names)
        return with_answer if "prompt" in with_answer.columns or "prompt" not in names else _prompt_shape(names)

    def adapted(self, fields: RowFields, shape: RowShape) -> RowFields:
        """The row's own answer is not trained, so it may be missing, or be a list or an object for the graders."""
        if len(shape.columns) == 1 or _holds_messages(answer := fields.get(shape.columns[1])):
            return fields
        return fields | {shape.columns[1]: answer_text(answer) or ""}

    def check_row(self, fields: RowFields) -> None:
        refuse_media(fields)


def _holds_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and bool(first.keys() & {"role", "from", "messages"})


def _prompt_shape(names: Collection[str]) -> RowShape | None:
    column = next((name for name in QUESTION_COLUMNS if name in names), None)
    parts = PARTS_OF_AN_INSTRUCTION if column == "instruction" else ()
    return RowShape("prompt", (column,), (*parts, *CHAT_EXTRAS)) if column else None
