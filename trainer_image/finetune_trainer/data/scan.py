"""Reads files into batches of rows, and detects each file's shape from its first rows."""

import difflib
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.sources import DataSource
from finetune_api.splits import split_field
from finetune_trainer.base.liveness import report_alive
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.data.answer_column import NEEDS_AN_ANSWER, AnswerUse, answer_text
from finetune_trainer.data.readers.formats import format_of, read_rows
from finetune_trainer.data.readers.rows import BadFile, BadRow, ClassNames, FileWarning, Row, normal_name
from finetune_trainer.data.row_warnings import listed
from finetune_trainer.data.shapes.bookkeeping import is_prose
from finetune_trainer.data.shapes.detect import PARTS_OF_AN_INSTRUCTION, RowShape
from finetune_trainer.data.shapes.family import ShapeFamily
from finetune_trainer.data.shapes.fields import RowFields, UnsupportedData, fields_of, is_set
from finetune_trainer.data.shapes.other_tasks import advice_for_labels, rating_columns, rating_in, refuse_ratings
from finetune_trainer.data.shapes.text_columns import MessageFormat, message_columns, with_messages
from finetune_trainer.data.sources.dataset import DataFile

_BATCH_ROWS = 500
_BATCH_CHARACTERS = 2**19
_ROWS_TO_FIND_A_SHAPE = 100
_METADATA_COLUMNS = frozenset(
    {"id", "idx", "index", "uuid", "source", "unnamed:_0", "parallel_tool_calls", "schemaversion"}
)
"""Columns that are left unused without a warning."""
_PARTS_OF_A_PROMPT = ("instruction", *PARTS_OF_AN_INSTRUCTION, "passage", "choices", "options")


@dataclass(frozen=True)
class FileReading:
    """How the rows of one file are to be understood."""

    file: str
    field: str
    shape: RowShape
    source: DataSource
    rating_columns: tuple[str, ...]
    class_names: ClassNames
    """The class names of the columns that are trained."""
    family: ShapeFamily
    message_formats: dict[str, MessageFormat]
    """The columns whose strings encode messages, each with the format that it uses."""
    ignored: frozenset[str]
    """The columns that are not read."""
    is_table: bool
    """Whether the file's format stores every cell as text."""
    answers: AnswerUse
    has_answer_column: bool
    """Whether the first rows have an answer column that is not one of the shape's own columns."""
    answer_class_names: ClassNames


@dataclass(frozen=True)
class RowBatch:
    reading: FileReading
    rows: list[Row]
    first: int
    """The number of rows that were read before these from their file, or from its slice."""
    file_number: int = 0
    """The file's index among those of its source. A name would not do, since two slices may read one file."""

    @property
    def shape(self) -> RowShape:
        return self.reading.shape

    def place(self, row: Row) -> str:
        return _place(self.reading.file, row.line)

    def fields(self, row: Row) -> RowFields:
        """Raises BadRow for a row that cannot be read, and UnsupportedData for one that is made for another task."""
        reading = self.reading
        fields = _without(fields_of(row), reading.ignored)
        if reading.source.shape_columns is None:
            reading.family.check_row(fields)
            refuse_ratings(fields, reading.rating_columns, reading.shape)
        if reading.message_formats:
            fields = with_messages(fields, reading.message_formats)
        if reading.class_names:
            fields = reading.class_names.applied_to(fields)
        return reading.family.adapted(fields, reading.shape)

    def answer_cell(self, row: Row) -> Any:
        """Returns the value of the answer column, or None if the job reads none or if the shape reads it already.

        Listing the column in spec.dataset.ignore only keeps it out of the examples, so it is still read here.
        """
        column = self.reading.answers.column
        if column is None or column in self.shape.columns:
            return None
        value = fields_of(row).get(column)
        return self.reading.answer_class_names.applied_to({column: value})[column]

    def answer(self, row: Row) -> str | None:
        return answer_text(self.answer_cell(row))

    def refusal(self, row: Row, problem: UnsupportedData) -> JobError:
        return JobError(Reason.DATASET_INVALID, f"{self.place(row)}: {problem}", problem.field or self.reading.field)


@dataclass(frozen=True)
class Scanner:
    source: DataSource
    field: str
    text_by_line: bool
    sheet: str | None
    card_class_names: ClassNames
    family: ShapeFamily = ShapeFamily()  # noqa: RUF009
    ignored: frozenset[str] = frozenset()
    answers: AnswerUse = AnswerUse()  # noqa: RUF009

    def batches(self, file: DataFile, warn: Callable[[str], object], max_rows: int | None) -> Iterator[RowBatch]:
        reading, count = None, 0
        class_names = ClassNames(self.card_class_names)
        for rows in _grouped(self._rows(file, warn, class_names, max_rows)):
            reading = reading or self._reading(file, rows[:_ROWS_TO_FIND_A_SHAPE], class_names, warn)
            yield RowBatch(reading, rows, count)
            count += len(rows)
        if reading is None:
            warn(f"{file.name}: it has no rows")

    def count_rows(self, file: DataFile, limit: int | None) -> int:
        """Counts a file's rows for a slice, up to `limit`. Bad rows count too, so that mending one moves no other."""
        count, may_be_document = 0, format_of(file.path.name) == "text" and not self.text_by_line
        for count, row in enumerate(self._rows(file, lambda _: None, ClassNames(), limit), start=1):
            if may_be_document and isinstance(row.value, dict) and row.value.keys() == {"text"}:
                problem = f"{file.name} is one document of plain text, which has no rows to slice"
                field = split_field(self.field)
                raise JobError(Reason.DATASET_INVALID, f"{problem}; remove the slice, or save it as JSON Lines", field)
            if count % _BATCH_ROWS == 0:
                report_alive()
        return count

    @property
    def _columns_field(self) -> str:
        return f"{self.field.rpartition('.')[0]}.columns"

    def _rows(
        self, file: DataFile, warn: Callable[[str], object], class_names: ClassNames, max_rows: int | None
    ) -> Iterator[Row]:
        """Adds the file's own class names to `class_names` before the first row."""

        def is_header(names: list[str]) -> bool:
            return self.family.is_header([normal_name(name) for name in names], self.source.shape_columns)

        items = read_rows(file.path, is_header, text_by_line=self.text_by_line, sheet=self.sheet)
        count, to_skip = 0, file.rows.start if file.rows else 0
        if file.rows:
            max_rows = len(file.rows[:max_rows])
        try:
            with named_storage_errors(file.field), closing(items):
                for item in items:
                    if isinstance(item, FileWarning):
                        warn(item.kind(f"{file.name}: {item.text}"))
                    elif isinstance(item, ClassNames):
                        class_names.update(item)
                    elif to_skip:
                        to_skip -= 1
                    else:
                        yield item
                        count += 0 if item.continues else 1
                        if count == max_rows:
                            return
        except BadFile as error:
            raise JobError(Reason.DATASET_INVALID, f"{_place(file.name, error.line)}: {error}", file.field) from error

    def _reading(
        self, file: DataFile, rows: list[Row], class_names: ClassNames, warn: Callable[[str], object]
    ) -> FileReading:
        """Detects how to read a file. It uses all of `rows`, because the first row alone may lack a field."""
        columns = self.source.shape_columns
        try:
            # If the rows have no shape without the ignored columns, those are read after all. Listing them in
            # spec.dataset.ignore then only allows parts of them to be lost.
            for unread in (self._unread, frozenset[str]()):
                first_rows = self._readable(file, rows, unread)
                names = list(dict.fromkeys(name for fields in first_rows for name in fields))
                lists = {name for fields in first_rows for name, value in fields.items() if _is_list(value)}
                if shape := self.family.detect(names, columns, lists) or self.answers.question_shape(names, columns):
                    break
            else:
                self._check_answer_column(file, names)
                raise JobError(Reason.DATASET_INVALID, f"{file.name}: {self._no_shape(names)}", self._columns_field)
            shape = self._with_image_columns(shape, file, names)
            all_names = _column_names(rows) if unread else names
            if shape.name != "text":
                self._check_answer_column(file, all_names)
            ratings = tuple(name for name in rating_columns(first_rows, shape) if not self._reads_as_answer(name))
            for fields in first_rows if columns is None else ():
                refuse_ratings(fields, ratings, shape)
        except UnsupportedData as error:
            raise JobError(Reason.DATASET_INVALID, f"{file.name}: {error}", error.field or file.field) from error
        for warning in self._unused_columns(first_rows, names, shape, ratings):
            warn(f"{file.name}: {warning}")
        trained = ClassNames({name: class_names[name] for name in shape.named_columns if name in class_names})
        # Text formats that give parsed fields are tables, unlike JSON. Arrow gives fields too, but has native lists.
        is_table = format_of(file.path.name) not in ("parquet", "arrow") and not isinstance(rows[0].value, str)
        message_formats = message_columns(first_rows, shape, is_table=is_table)
        answer = self.answers.column
        return FileReading(
            file.name,
            file.field,
            shape,
            self.source,
            ratings,
            trained,
            self.family,
            message_formats,
            unread,
            is_table and not any(isinstance(row.value, str) for row in rows),  # A JSON file's first row may be bad.
            self.answers,
            has_answer_column=answer in all_names and answer not in shape.columns,
            answer_class_names=ClassNames({name: own for name, own in class_names.items() if name == answer}),
        )

    def _check_answer_column(self, file: DataFile, names: list[str]) -> None:
        if self.answers.is_required and self.answers.column not in names:
            message = f"{file.name}: {_no_column(str(self.answers.column), names)}"
            raise JobError(Reason.DATASET_INVALID, message, f"{self._columns_field}.answer")

    def _reads_as_answer(self, column: str) -> bool:
        return column == self.answers.column and (self.answers.has_graders or self.answers.is_only_evaluated)

    @property
    def _unread(self) -> frozenset[str]:
        """The ignored columns that are not read. A column that `columns` names for the examples is read anyway."""
        columns = self.source.columns
        named = columns.model_dump(exclude_none=True, exclude={"answer"}).values() if columns else ()
        return self.ignored - set(map(normal_name, named))

    def _with_image_columns(self, shape: RowShape, file: DataFile, names: list[str]) -> RowShape:
        if self.source.columns and self.source.columns.images:
            chosen = normal_name(self.source.columns.images)
            if chosen not in names:
                raise JobError(Reason.DATASET_INVALID, f"{file.name}: {_no_column(chosen, names)}", self._columns_field)
            return replace(shape, images=(chosen,))
        if PurePosixPath(file.path.name).stem == "metadata":
            # This is the `imagefolder` layout of the datasets library.
            paths = [name for name in names if name.removesuffix("s").endswith("file_name")]
            return replace(shape, images=(*shape.images, *paths))
        return shape

    def _readable(self, file: DataFile, rows: list[Row], unread: frozenset[str]) -> list[RowFields]:
        readable, problems = [], []
        for row in rows:
            try:
                readable.append(_without(fields_of(row), unread))
            except BadRow as error:
                problems.append(f"{_place(file.name, row.line)}: {error}")
        if problems and not any(readable):
            raise JobError(Reason.DATASET_INVALID, problems[0], file.field)
        for fields in readable if self.source.shape_columns is None else ():
            self.family.check_row(fields)
        return readable

    def _unused_columns(
        self, first_rows: list[RowFields], names: list[str], shape: RowShape, ratings: tuple[str, ...]
    ) -> Iterator[str]:
        quiet = [name for name in _METADATA_COLUMNS if not any(is_prose(str(row.get(name))) for row in first_rows)]
        unused = [name for name in names if name not in (*shape.named_columns, *shape.extras, *quiet)]
        unused = [name for name in unused if name not in shape.images and not self._reads_as_answer(name)]
        action = "evaluates" if self.answers.is_only_evaluated else "trains on"
        unread = [name for name in unused if not self.answers.graders_read(name, shape)]
        if self.source.shape_columns is None and unread:
            choice = f"{action} {' and '.join(shape.named_columns)}, and does not use {listed(unread)}"
            advice = advice_for_labels(unread) if shape.name == "text" and not shape.label else ""
            yield f"{choice}; to choose otherwise, set {self._columns_field}{advice}"
            return
        # The user has chosen the columns, or a grader function gets the others. So warn only about those whose omission
        # would change what an example means.
        if rating := next(filter(None, (rating_in(fields, ratings) for fields in first_rows)), None):
            yield f"every row is trained, whatever its {rating}; if that rates the answer, keep only the good rows"
        parts = [name for name in _PARTS_OF_A_PROMPT if any(is_set(row.get(name)) for row in first_rows)]
        if lost := [name for name in parts if name in unused and shape.name != "text"]:
            yield f"the prompt does not include {listed(lost)}; if the answer needs it, put both in one column"
        elif shape.label and (lost := [name for name in unused if _holds_prose(name, first_rows)]):
            yield f"the model does not read {listed(lost)}; if the label depends on it, put both in one column"

    def _no_shape(self, names: list[str]) -> str:
        needed = self.family.needed_columns(self.source.shape_columns)
        if missing := [name for name in needed if name not in names]:
            return _no_column(missing[0], names)
        found = f"its columns are {listed(names) or 'unnamed'}"
        problem = f"{found}, which fit no known shape; name them, as in {self.family.example_columns}"
        if not self.family.has_answers:
            return problem
        is_evaluated = self.answers.has_graders or self.answers.is_only_evaluated
        return f"{problem}. Note that {NEEDS_AN_ANSWER}" if is_evaluated else problem + advice_for_labels(names)


def _holds_prose(column: str, rows: list[RowFields]) -> bool:
    return any(isinstance(text := row.get(column), str) and is_prose(text) for row in rows)


def _column_names(rows: list[Row]) -> list[str]:
    """Returns the names of all columns, including the ignored ones."""
    names: dict[str, Any] = {}
    for row in rows:
        with suppress(BadRow):  # The encoder reports such a row.
            names |= fields_of(row)
    return list(names)


def _is_list(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and "".join(value[:40].split()).startswith("[{"))


def _no_column(missing: str, names: list[str]) -> str:
    nearest = difflib.get_close_matches(missing, names, n=1)
    found = f"its columns are {listed(names) or 'unnamed'}"
    return f"it has no column {missing}; {found}" + (f". Did you mean {nearest[0]}?" if nearest else "")


def _without(fields: RowFields, columns: frozenset[str]) -> RowFields:
    return {name: value for name, value in fields.items() if name not in columns} if columns else fields


def _grouped(rows: Iterator[Row]) -> Iterator[list[Row]]:
    group: list[Row] = []
    size = 0
    for row in rows:
        group.append(row)
        size += row.size or _size(row)
        if len(group) == _BATCH_ROWS or size >= _BATCH_CHARACTERS:
            yield group
            group, size = [], 0
    if group:
        yield group


def _size(row: Row) -> int:
    if isinstance(row.value, dict):
        return sum(len(value) for value in row.value.values() if isinstance(value, str))
    return len(row.value) if isinstance(row.value, str) else 0


def _place(file: str, line: int | None) -> str:
    if line is None:
        return file
    unit = "row" if format_of(file) in ("parquet", "arrow", "workbook") else "line"
    return f"{file}, {unit} {line}"
