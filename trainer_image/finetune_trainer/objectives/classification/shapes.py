"""Which columns of a file hold the text or chat to classify, and which holds its label."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

from finetune_api.spec.sources import Columns, DataSource
from finetune_trainer.data.readers.rows import normal_name
from finetune_trainer.data.row_warnings import listed
from finetune_trainer.data.shapes.detect import CHAT_EXTRAS, QUESTION_COLUMNS, RowShape, detect_shape
from finetune_trainer.data.shapes.family import ShapeFamily
from finetune_trainer.data.shapes.fields import RowFields, WrongColumns
from finetune_trainer.data.shapes.other_tasks import LABEL_COLUMNS, refuse_media

_TEXT_COLUMNS = (
    *("text", "sentence", "sequence", "content", "body", "document", "review", "comment", "message", "utterance"),
    *("tweet", *QUESTION_COLUMNS),
)


@dataclass(frozen=True)
class LabelledShapes(ShapeFamily):
    example_columns = "{text: COLUMN, label: COLUMN}"
    has_answers = False

    label: str | None = None
    """The normal name of the label column, if the user has named it."""

    def for_source(self, source: DataSource) -> Self:
        named = source.columns.label if source.columns else None
        return replace(self, label=normal_name(named) if named else None)

    def is_header(self, names: Collection[str], columns: Columns | None) -> bool:
        return bool(self._label_columns(names) and self._inputs(names, columns, ()))

    def detect(self, names: Collection[str], columns: Columns | None, lists: Collection[str]) -> RowShape | None:
        if columns and columns.chosen:
            raise WrongColumns(f"a classifier needs labels, and not pairs; set the columns to {self.example_columns}")
        inputs = self._inputs(names, columns, lists)
        if len(inputs) > 1:
            found = listed(" with ".join(shape.columns) for shape in inputs)
            advice = f"Name one, as in {self.example_columns}, or join them in one column"
            raise WrongColumns(f"the text to classify could be in any of the columns {found}. {advice}")
        if not inputs:
            return None
        (shape,) = inputs
        if self.label in shape.columns:
            raise WrongColumns(f"the column {self.label} cannot be both the text and its label")
        labels = [name for name in self._label_columns(names) if name not in shape.columns]
        if len(labels) > 1:
            advice = f"name one, as in {{label: {labels[0]}}}"
            raise WrongColumns(f"the label could be in any of the columns {listed(labels)}; {advice}")
        if not labels:
            return None
        return replace(shape, extras=tuple(name for name in shape.extras if name != labels[0]), label=labels[0])

    def needed_columns(self, columns: Columns | None) -> tuple[str, ...]:
        return (*super().needed_columns(columns), *filter(None, [self.label]))

    def check_row(self, fields: RowFields) -> None:
        refuse_media(fields)

    def _label_columns(self, names: Collection[str]) -> list[str]:
        return [name for name in ([self.label] if self.label else LABEL_COLUMNS) if name in names]

    def _inputs(self, names: Collection[str], columns: Columns | None, lists: Collection[str]) -> list[RowShape]:
        """Returns every way to read the text or chat. More than one means that the user has to choose."""
        if columns:
            return list(filter(None, [detect_shape(names, columns)]))
        others = [name for name in names if name not in (self.label, "input_ids")]
        chat = detect_shape(others, None, lists)
        chats = [chat] if chat and chat.is_chat else []
        taken = [name for shape in chats for name in (*shape.columns, *shape.extras)]
        return chats + [
            RowShape("messages", (name,), CHAT_EXTRAS) if name in lists else RowShape("text", (name,))
            for name in _TEXT_COLUMNS
            if name in others and name not in taken
        ]
