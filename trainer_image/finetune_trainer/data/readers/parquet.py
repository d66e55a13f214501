"""Parquet, without the nulls that a shared schema adds to nested values."""

from collections.abc import Iterator
from datetime import date, time, timedelta
from decimal import Decimal
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from finetune_trainer.data.readers.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadFile, BadRow, Row

_BATCH_ROWS = 256


def read_parquet(stream: IO[bytes]) -> Iterator[Row]:
    number = 0
    try:
        for batch in pq.ParquetFile(stream).iter_batches(_BATCH_ROWS, use_threads=False):
            columns = [_values(column) for column in batch.columns]
            large = batch.nbytes > MAX_ROW_CHARACTERS
            for index, values in enumerate(zip(*columns, strict=True)):
                number += 1
                too_large = large and batch.slice(index, 1).nbytes > MAX_ROW_CHARACTERS
                fields = dict(zip(batch.schema.names, values, strict=True))
                yield Row(number, BadRow(TOO_LARGE) if too_large else fields)
    except pa.ArrowException as error:
        raise BadFile(f"not a readable Parquet file: {error}") from error


def _values(column: Any) -> list[Any]:
    kind = column.type
    if pa.types.is_floating(kind):
        return [None if text == "nan" else text for text in column.cast(pa.string()).to_pylist()]
    if pa.types.is_decimal(kind) or pa.types.is_date(kind) or pa.types.is_time(kind) or pa.types.is_timestamp(kind):
        return list(column.cast(pa.string()).to_pylist())
    values = list(column.to_pylist(maps_as_pydicts="strict"))
    return [_without_null_fields(value) for value in values] if "struct" in str(kind) else values


def _without_null_fields(value: Any) -> Any:
    """All rows share one schema, so each tool call would otherwise carry every other tool's arguments, as nulls."""
    if isinstance(value, dict):
        return {key: _without_null_fields(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_null_fields(item) for item in value]
    # A chat template is given only JSON's types, and would get a placeholder for any other.
    return str(value) if isinstance(value, date | time | timedelta | Decimal) else value
