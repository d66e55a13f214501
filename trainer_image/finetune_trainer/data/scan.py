"""Reads files into batches of rows, and detects each file's shape from its first rows."""

import difflib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.sources import Columns
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.data.readers.formats import format_of, read_rows
from finetune_trainer.data.readers.rows import BadFile, BadRow, FileWarning, Row, normal_name
from finetune_trainer.data.shapes.detect import RowShape, detect_shape, mapped_shape, refuse_other_tasks
from finetune_trainer.data.shapes.fields import UnsupportedData, fields_of
from finetune_trainer.data.sources.dataset import DataFile

_BATCH_ROWS = 500
_BATCH_CHARACTERS = 2**19
_ROWS_TO_FIND_A_SHAPE = 100
_COLUMNS_FIELD = "spec.dataset.columns"
_METADATA_COLUMNS = frozenset({"id", "idx", "index", "uuid", "source", "unnamed:_0", "parallel_tool_calls"})
"""Columns that are left unused without a warning."""


@dataclass(frozen=True)
class RowBatch:
    file: str
    field: str
    shape: RowShape
    rows: list[Row]

    def place(self, row: Row) -> str:
        return _place(self.file, row.line)

    def refusal(self, row: Row, problem: str) -> JobError:
        return JobError(Reason.DATASET_INVALID, f"{self.place(row)}: {problem}", self.field)


@dataclass(frozen=True)
class Scanner:
    columns: Columns | None
    text_by_line: bool

    def batches(self, file: DataFile, warn: Callable[[str], object]) -> Iterator[RowBatch]:
        shape = None
        for rows in _grouped(self._rows(file, warn)):
            shape = shape or self._find_shape(file, rows[:_ROWS_TO_FIND_A_SHAPE], warn)
            yield RowBatch(file.name, file.field, shape, rows)
        if shape is None:
            warn(f"{file.name}: it has no rows")

    def _rows(self, file: DataFile, warn: Callable[[str], object]) -> Iterator[Row]:
        def is_header(names: list[str]) -> bool:
            return detect_shape([normal_name(name) for name in names], self.columns) is not None

        try:
            with named_storage_errors(file.field):
                for item in read_rows(file.path, is_header, text_by_line=self.text_by_line):
                    if isinstance(item, FileWarning):
                        warn(f"{file.name}: {item.text}")
                    else:
                        yield item
        except BadFile as error:
            raise JobError(Reason.DATASET_INVALID, f"{_place(file.name, error.line)}: {error}", file.field) from error

    def _find_shape(self, file: DataFile, rows: list[Row], warn: Callable[[str], object]) -> RowShape:
        """Uses the fields of all these rows, so that a field that the first row lacks does not mislead."""
        names: dict[str, None] = {}
        problem = None
        for row in rows:
            try:
                fields = fields_of(row)
                if self.columns is None:
                    refuse_other_tasks(fields)
                names |= dict.fromkeys(fields)
            except BadRow as error:
                problem = problem or f"{_place(file.name, row.line)}: {error}"
            except UnsupportedData as error:
                raise JobError(Reason.DATASET_INVALID, f"{file.name}: {error}", file.field) from error
        if problem and not names:
            raise JobError(Reason.DATASET_INVALID, problem, file.field)
        if (shape := detect_shape(names, self.columns)) is None:
            raise JobError(Reason.DATASET_INVALID, f"{file.name}: {self._no_shape(list(names))}", _COLUMNS_FIELD)
        unused = [name for name in names if name not in (*shape.columns, *shape.extras, *_METADATA_COLUMNS)]
        if unused and self.columns is None:
            choice = f"trains on {' and '.join(shape.columns)}, and does not use {_listed(unused)}"
            warn(f"{file.name}: {choice}; to choose otherwise, set {_COLUMNS_FIELD}")
        return shape

    def _no_shape(self, names: list[str]) -> str:
        found = f"its columns are {_listed(names) or 'unnamed'}"
        if self.columns is None:
            return f"{found}, which fit no known shape; name them, as in {{prompt: COLUMN, completion: COLUMN}}"
        wanted = mapped_shape(self.columns).columns
        missing = next((name for name in wanted if name not in names), wanted[0])
        nearest = difflib.get_close_matches(missing, names, n=1)
        return f"it has no column {missing}; {found}" + (f". Did you mean {nearest[0]}?" if nearest else "")


def _grouped(rows: Iterator[Row]) -> Iterator[list[Row]]:
    group: list[Row] = []
    size = 0
    for row in rows:
        group.append(row)
        size += _size(row)
        if len(group) == _BATCH_ROWS or size >= _BATCH_CHARACTERS:
            yield group
            group, size = [], 0
    if group:
        yield group


def _listed(names: list[str]) -> str:
    return ", ".join(f"{name:.40}" for name in names[:12]) + (" and more" if len(names) > 12 else "")


def _size(row: Row) -> int:
    if isinstance(row.value, dict):
        return sum(len(value) for value in row.value.values() if isinstance(value, str | list))
    return len(row.value) if isinstance(row.value, str) else 0


def _place(file: str, line: int | None) -> str:
    if line is None:
        return file
    unit = "row" if format_of(file) == "parquet" else "line"
    return f"{file}, {unit} {line}"
