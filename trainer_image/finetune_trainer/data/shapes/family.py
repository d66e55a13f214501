"""Defines which row shapes an objective accepts, and how it refuses the others."""

from collections.abc import Collection
from typing import Self

from finetune_api.spec.sources import Columns, DataSource
from finetune_api.spec.training import ADVICE_FOR_PAIRS
from finetune_trainer.data.shapes.detect import RowShape, detect_shape, mapped_shape
from finetune_trainer.data.shapes.fields import RowFields, WrongObjective
from finetune_trainer.data.shapes.other_tasks import refuse_other_tasks


class ShapeFamily:
    """The default family: chats, texts and token ids, in which each row has one correct answer."""

    example_columns = "{prompt: COLUMN, completion: COLUMN}"
    has_answers = True
    """Whether every row needs an answer of its own."""

    def for_source(self, source: DataSource) -> Self:
        """Returns the family with the settings of one source, for a family that needs more of them than `columns`."""
        return self

    def needed_columns(self, columns: Columns | None) -> tuple[str, ...]:
        """Returns the columns that the user has named, and that a file must therefore have."""
        return mapped_shape(columns).columns if columns else ()

    def is_header(self, names: Collection[str], columns: Columns | None) -> bool:
        """Returns whether the names form a table's header.

        A header for another objective counts too, so that its table is refused with the right reason.
        """
        if columns is None:
            return detect_shape(names, None, lists=names) is not None
        return all(name in names for name in mapped_shape(columns).columns)

    def detect(self, names: Collection[str], columns: Columns | None, lists: Collection[str]) -> RowShape | None:
        """Detects the shape as `detect_shape` does. Raises UnsupportedData for rows that need another objective."""
        if columns and columns.chosen:
            raise WrongObjective(f"its columns name preference pairs; {ADVICE_FOR_PAIRS}")
        return detect_shape(names, columns, lists)

    def adapted(self, fields: RowFields, shape: RowShape) -> RowFields:
        """Returns a row's fields in the form in which its shape reads them."""
        return fields

    def check_row(self, fields: RowFields) -> None:
        """Refuses a row that was made for another task.

        It is not called when `columns` is set, because the user has then chosen which fields to train on.
        """
        refuse_other_tasks(fields)
