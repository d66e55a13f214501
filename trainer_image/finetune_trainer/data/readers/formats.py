"""Chooses the reader for a file."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import PurePosixPath

from upath import UPath

from finetune_api.text_encoding import WINDOWS_1252
from finetune_trainer.data.readers import decoding, json_rows, plain, tables
from finetune_trainer.data.readers.rows import BadFile, FileWarning, Row

FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "table",
    ".tsv": "table",
    ".parquet": "parquet",
    ".txt": "text",
    ".md": "text",
    ".fasta": "fasta",
    ".faa": "fasta",
    ".fa": "fasta",
}


def format_of(name: str) -> str | None:
    return FORMATS.get(PurePosixPath(name.lower().removesuffix(".gz")).suffix)


def read_rows(path: UPath, is_header: tables.IsHeader, *, text_by_line: bool) -> Iterator[Row | FileWarning]:
    try:
        yield from _read(path, is_header, text_by_line)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadFile(f"the gzip data is damaged or cut short ({error})") from error
    except UnicodeError as error:
        raise BadFile(f"its encoding is damaged ({error}); save it as UTF-8") from error


def _read(path: UPath, is_header: tables.IsHeader, text_by_line: bool) -> Iterator[Row | FileWarning]:
    kind = format_of(path.name)
    with decoding.open_bytes(path) as stream:
        if stream.read(4) == b"PAR1" or kind == "parquet":
            # pyarrow takes a while to import, and most files do not need it.
            from finetune_trainer.data.readers.parquet import read_parquet

            stream.seek(0)
            yield from read_parquet(stream)
            return
    encoding = decoding.text_encoding(path)
    if encoding == WINDOWS_1252:
        yield FileWarning("it is not UTF-8, and was read as Windows-1252")
    with decoding.open_text(path, encoding) as text:
        kind = _format_by_content(text.read(4096), kind, is_header)
        text.seek(0)
        if kind == "json":
            yield from json_rows.read_json(text)
        elif kind == "table":
            yield from tables.read_table(text, is_header)
        elif kind == "fasta":
            yield from plain.read_fasta(text)
        elif kind != "text":
            raise NotImplementedError(f"FORMATS names the kind {kind}, which has no reader")
        elif text_by_line:
            yield from plain.read_lines(text)
        else:
            yield from plain.read_document(text)


def _format_by_content(head: str, kind: str | None, is_header: tables.IsHeader) -> str:
    """Excel saves tables as .txt, JSON Lines gets that ending too, and a ConfigMap's key may have none."""
    if kind not in (None, "text"):
        return kind
    if "".join(head.split()).startswith(('{"', '[{"')):
        return "json"
    first_line = head.lstrip().partition("\n")[0].replace('"', "")
    # Prose has commas, so a .txt file counts as a table only if it has tabs.
    delimiters = "\t" if kind == "text" else "\t,;"
    if any(delimiter in first_line and is_header(first_line.split(delimiter)) for delimiter in delimiters):
        return "table"
    if kind is None:
        raise BadFile(f"its format is not known; give it one of the endings {', '.join(FORMATS)}")
    return kind
