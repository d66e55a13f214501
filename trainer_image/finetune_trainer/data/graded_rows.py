"""Writes the rows that graders get: the held-out ones and, if answers are sampled, the training rows.

Which rows are held out is known only after all of them are tokenized. So this is a second pass over the files, which
spares the first pass from keeping every row's prompt.
"""

import hashlib
import json
import pickle
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.grading import GenerationSpec
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.training import LONGEST_EXAMPLE
from finetune_trainer.data.dataset import Source, nothing_to_grade
from finetune_trainer.data.encoder import RowEncoder
from finetune_trainer.data.grader_columns import ColumnTypes, json_value, without_images
from finetune_trainer.data.prompt_rows import PromptRow
from finetune_trainer.data.questions import question_of
from finetune_trainer.data.readers.rows import BadRow, Row
from finetune_trainer.data.row_warnings import LONG_ROWS, Finding, RowWarning, RowWarnings
from finetune_trainer.data.scan import RowBatch
from finetune_trainer.data.shapes.fields import fields_as_named
from finetune_trainer.data.workers import map_in_order

_TOO_LONG_TO_GRADE = (RowWarning.NO_ROOM_TO_ANSWER, RowWarning.PROMPT_IMAGES_TRUNCATED)
_COMPARE_WITH_TEXT = frozenset({"exact-match", "contains", "number", "math"})


class RowOrigins(NamedTuple):
    """For each example of a split, in the order of the files, the row that it came from."""

    files: NDArray[np.int64]
    """The index of the row's file among those of all sources."""
    rows: NDArray[np.int64]
    """The index of the row in its file."""
    images: NDArray[np.int64]
    """The number of images that are stored with the example."""


@dataclass(frozen=True)
class GradedRows:
    offsets: list[int]
    """The byte at which each row starts in the file."""
    longest_prompt: int
    warnings: list[str]
    hash: str
    """A hash of all that graders get from the rows, which does not depend on how the files were saved."""


class _Task(NamedTuple):
    batch: RowBatch
    chosen: list[tuple[Row, int]]
    """The batch's rows that are in the split, each with the index of its last example."""


@dataclass
class _Result:
    is_table: bool
    rows: list[PromptRow] = field(default_factory=list)
    """The rows, each with only those columns that it has itself."""
    columns: ColumnTypes = field(default_factory=ColumnTypes)
    notes: RowWarnings = field(default_factory=RowWarnings)


def write_graded_rows(
    sources: Sequence[Source],
    origins: RowOrigins,
    encoder: RowEncoder,
    spec: FineTuneJobSpec,
    context_length: int | None,
    path: Path,
) -> GradedRows:
    """`sources` are all of the job's, because `origins` numbers the files of all."""
    context = max(context_length or LONGEST_EXAMPLE, encoder.max_length)
    reader = _RowReader(replace(encoder, max_length=context), origins.images, spec)
    columns, notes = ColumnTypes(), RowWarnings()
    offsets, longest = [], 0
    digest, has_function = hashlib.sha256(), any(grader.function for grader in spec.graders or ())
    # A row can be completed only when all columns are known, so the rows wait in a temporary file.
    with TemporaryFile(dir=path.parent) as waiting:
        batches = 0
        with closing(map_in_order(reader.read, chosen_rows(sources, origins, spec))) as results:
            for result in results:
                columns.include(result.columns)
                for warning, finding in result.notes.items():
                    notes.add(warning, finding)
                pickle.dump((result.rows, result.is_table), waiting)
                batches += 1
        waiting.seek(0)
        with path.open("wb") as file:
            for rows, is_table in (pickle.load(waiting) for _ in range(batches)):
                for row in rows:
                    whole = row.model_copy(update={"columns": columns.completed(row.columns, is_table=is_table)})
                    offsets.append(file.tell())
                    file.write(whole.model_dump_json().encode() + b"\n")
                    seen = whole.prompt, whole.expected, whole.columns if has_function else None
                    digest.update(json.dumps(seen, sort_keys=True).encode())
                    longest = max(longest, len(row.prompt_ids))
    too_long, causes = notes.total(_TOO_LONG_TO_GRADE)
    if too_long and not encoder.ignore_list.allows(LONG_ROWS):
        raise encoder.ignore_list.refusal_for(causes, LONG_ROWS)
    if not offsets:
        raise nothing_to_grade("; ".join(notes.sentences()), sources[-1].field)
    return GradedRows(offsets, longest, list(notes.sentences()), digest.hexdigest())


def chosen_rows(sources: Sequence[Source], origins: RowOrigins, spec: FineTuneJobSpec) -> Iterator[_Task]:
    """Yields every batch of the sources that the split is taken from, since any row may bring a column of its own."""
    is_last_of_row = np.append((np.diff(origins.files) != 0) | (np.diff(origins.rows) != 0), True)
    examples = np.flatnonzero(is_last_of_row)
    files, rows = origins.files[examples], origins.rows[examples]
    first_file = 0
    is_of_eval_uri = files[0] >= sum(len(source.files) for source in sources[:-1])
    for source in sources:
        own_first, first_file = first_file, first_file + len(source.files)
        if spec.dataset.eval_uri and (source is sources[-1]) != is_of_eval_uri:
            continue
        for batch in source.batches(lambda _: None):
            number = own_first + batch.file_number
            start, end = np.searchsorted(files, [number, number + 1])
            first, last = start + np.searchsorted(rows[start:end], [batch.first, batch.first + len(batch.rows)])
            yield _Task(batch, [(batch.rows[rows[i] - batch.first], int(examples[i])) for i in range(first, last)])


@dataclass(frozen=True)
class _RowReader:
    encoder: RowEncoder
    """The job's encoder, with the model's context length in place of maxLength."""
    images: NDArray[np.int64]
    spec: FineTuneJobSpec

    def read(self, task: _Task) -> _Result:
        batch = task.batch
        result = _Result(batch.reading.is_table)
        for row in batch.rows if batch.shape.name != "text" else ():
            try:
                result.columns.add(fields_as_named(row), is_table=result.is_table)
            except BadRow:
                continue  # The first pass has counted it against maxBadRows.
        for row, example in task.chosen:
            try:
                graded, warnings = self._graded(row, example, batch)
            except BadRow as error:  # The problem lies in turns that training did not reach, because of maxLength.
                message = f"{batch.place(row)}: {error}; fix the row, since graders need its whole prompt"
                raise JobError(Reason.DATASET_INVALID, message, batch.reading.field) from error
            result.rows += [graded] if graded else []
            for warning in warnings:
                result.notes.add(warning, Finding(batch.place(row), ""))
        return result

    def _graded(self, row: Row, example: int, batch: RowBatch) -> tuple[PromptRow | None, list[RowWarning]]:
        if batch.shape.name == "text":
            return None, [RowWarning.NO_PROMPT_TO_ANSWER]
        parsed = self.encoder.parse(row, batch)
        parsed.given_answer = batch.answer(row)
        question = question_of(parsed, self.encoder)
        if question is None:
            return None, [RowWarning.NO_PROMPT_TO_ANSWER]
        if len(question.prompt_ids) >= self.encoder.max_length:
            return None, [RowWarning.NO_ROOM_TO_ANSWER]
        if question.images != self.images[example]:
            return None, [RowWarning.PROMPT_IMAGES_TRUNCATED]
        graded = PromptRow(
            file=json_value(batch.reading.file),
            line=row.line,
            place=json_value(batch.place(row)),
            example=example,
            prompt_ids=question.prompt_ids,
            prompt=json_value(question.prompt),
            # Without str, json_value would turn the text of a Parquet file's float back into a number.
            expected=json_value(str(parsed.given_answer or question.own_answer)) or None,
            columns={name: without_images(json_value(value)) for name, value in fields_as_named(row).items()},
        )
        return graded, list(self._warnings(graded, row, batch))

    def _warnings(self, graded: PromptRow, row: Row, batch: RowBatch) -> Iterator[RowWarning]:
        assert self.encoder.tokenizer is not None
        builtins = {grader.builtin for grader in self.spec.graders or ()}
        max_new_tokens = (self.spec.generation or GenerationSpec()).max_new_tokens
        if len(graded.prompt_ids) + max_new_tokens > self.encoder.max_length:
            yield RowWarning.LITTLE_ROOM_TO_ANSWER
        expected = (graded.expected or "").strip()
        if "exact-match" in builtins and len(self.encoder.tokenizer.encode_long(expected)) > max_new_tokens:
            yield RowWarning.EXPECTED_TOO_LONG
        if batch.reading.has_answer_column and builtins & _COMPARE_WITH_TEXT:
            if batch.answer(row) is None and graded.expected:
                yield RowWarning.ANSWER_CELL_EMPTY
            elif isinstance(batch.answer_cell(row), dict | list):
                yield RowWarning.ANSWER_CELL_NOT_TEXT
