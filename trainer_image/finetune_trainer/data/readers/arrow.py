"""Reads Parquet and Arrow files, without the nulls that a shared schema adds to nested values."""

import json
from collections.abc import Iterable, Iterator
from datetime import date, time, timedelta
from decimal import Decimal
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from finetune_trainer.data.readers.json_values import NumberText
from finetune_trainer.data.readers.rows import (
    ARROW_FILE,
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    BadFile,
    BadRow,
    ClassNames,
    Row,
)

_BATCH_ROWS = 256


def read_parquet(stream: IO[bytes]) -> Iterator[Row | ClassNames]:
    try:
        file = pq.ParquetFile(stream)
        yield _class_names(file.schema_arrow)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
        yield from _rows(file.iter_batches(_rows_in_a_batch(row_bytes), use_threads=False))
    except pa.ArrowException as error:
        raise BadFile(f"not a readable Parquet file: {error}") from error


def read_arrow(stream: IO[bytes]) -> Iterator[Row | ClassNames]:
    """Reads both of Arrow's formats: `save_to_disk` writes the streaming format, and pandas the file format."""
    is_file_format = stream.read(len(ARROW_FILE)) == ARROW_FILE
    stream.seek(0)
    try:
        reader = pa.ipc.open_file(stream) if is_file_format else pa.ipc.open_stream(stream)
        yield _class_names(reader.schema)
        stored = map(reader.get_batch, range(reader.num_record_batches)) if is_file_format else reader
        yield from _rows(part for batch in stored for part in _in_parts(batch))
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise  # The storage failed. The OSError that Arrow raises for a truncated file has no errno.
        raise BadFile(f"not a readable Arrow file: {error}") from error


def _rows_in_a_batch(row_bytes: int) -> int:
    return max(1, min(_BATCH_ROWS, MAX_ROW_CHARACTERS // max(row_bytes, 1)))


def _in_parts(batch: Any) -> Iterator[Any]:
    size = _rows_in_a_batch(batch.nbytes // max(batch.num_rows, 1))
    return (batch.slice(start, size) for start in range(0, batch.num_rows, size))


def _class_names(schema: Any) -> ClassNames:
    """The `datasets` library stores a ClassLabel as a number, and its names in the schema."""
    try:
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
        return ClassNames.of(features)
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise BadFile("the description of its columns is damaged; write the file again") from error


def _rows(batches: Iterable[Any]) -> Iterator[Row]:
    number = 0
    for batch in batches:
        columns = [_values(column) for column in batch.columns]
        large = batch.nbytes > MAX_ROW_CHARACTERS
        size = batch.nbytes // max(batch.num_rows, 1)
        for index, values in enumerate(zip(*columns, strict=True)):
            number += 1
            too_large = large and batch.slice(index, 1).nbytes > MAX_ROW_CHARACTERS
            fields = dict(zip(batch.schema.names, values, strict=True))
            yield Row(number, BadRow(TOO_LARGE) if too_large else fields, size=size)


def _values(column: Any) -> list[Any]:
    kind = column.type
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return [None if text in (None, "nan") else NumberText(text) for text in column.cast(pa.string()).to_pylist()]
    if pa.types.is_date(kind) or pa.types.is_time(kind) or pa.types.is_timestamp(kind):
        return list(column.cast(pa.string()).to_pylist())
    try:
        values = list(column.to_pylist(maps_as_pydicts="strict"))
    except KeyError as error:
        raise BadFile("one of its maps holds a key twice; write the file again with distinct keys") from error
    return [_without_null_fields(value) for value in values] if "struct" in str(kind) else values


def _without_null_fields(value: Any) -> Any:
    """Removes null fields from nested values.

    All rows have one schema, so each tool call would otherwise carry every other tool's arguments, as nulls.
    """
    if isinstance(value, dict):
        return {key: _without_null_fields(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_null_fields(item) for item in value]
    # A chat template is given only JSON's types, and would get a placeholder for any other.
    return str(value) if isinstance(value, date | time | timedelta | Decimal) else value
