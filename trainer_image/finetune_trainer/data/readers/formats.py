"""Chooses the reader for a file."""

import re
from collections.abc import Generator, Iterator
from pathlib import PurePosixPath

from upath import UPath

from finetune_api.text_encoding import WINDOWS_1252
from finetune_trainer.data.readers import decoding, json_rows, plain, tables
from finetune_trainer.data.readers.rows import ARROW_FILE, ARROW_STREAM, BadFile, ClassNames, FileWarning, Row

FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "table",
    ".tsv": "table",
    ".xlsx": "workbook",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".txt": "text",
    ".md": "text",
    ".fasta": "fasta",
    ".faa": "fasta",
    ".fa": "fasta",
}
_COMPRESSED = re.compile(r"\.(gz|zst|zstd)$")

FileItem = Row | FileWarning | ClassNames


def format_of(name: str) -> str | None:
    return FORMATS.get(PurePosixPath(_COMPRESSED.sub("", name.lower())).suffix)


def read_rows(path: UPath, is_header: tables.IsHeader, *, text_by_line: bool, sheet: str | None) -> Generator[FileItem]:
    kind = format_of(path.name)
    # pyarrow and openpyxl take a while to import, and most files need neither.
    with decoding.open_bytes(path) as stream:
        head = stream.read(8)
        stream.seek(0)
        if head.startswith(b"PAR1") or kind == "parquet":
            from finetune_trainer.data.readers.arrow import read_parquet

            yield from read_parquet(stream)
            return
        if head.startswith((ARROW_FILE, ARROW_STREAM)) or kind == "arrow":
            from finetune_trainer.data.readers.arrow import read_arrow

            yield from read_arrow(stream)
            return
        if head.startswith(b"PK") and kind == "workbook":
            from finetune_trainer.data.readers.workbooks import read_workbook

            yield from read_workbook(stream, is_header, sheet)
            return
    try:
        # Some programs export a CSV file under the name of a workbook.
        yield from _read_text(path, "table" if kind == "workbook" else kind, is_header, text_by_line)
    except UnicodeError as error:
        raise BadFile(f"its encoding is damaged ({error}); save it as UTF-8") from error


def _read_text(path: UPath, kind: str | None, is_header: tables.IsHeader, text_by_line: bool) -> Iterator[FileItem]:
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
    """Detects the format of a text file, or of a file with no known extension, from its content.

    Excel saves tables as .txt, JSON Lines often gets that extension too, and a ConfigMap's key may have none.
    """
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
