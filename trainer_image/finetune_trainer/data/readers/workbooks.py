"""Reads one sheet of an Excel workbook as a table of text."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, time
from itertools import islice
from typing import IO, Any
from xml.etree.ElementTree import ParseError

import openpyxl
from openpyxl.utils.escape import unescape

from finetune_trainer.data.readers.rows import BadFile, FileWarning, Row
from finetune_trainer.data.readers.tables import MAX_TITLE_LINES, IsHeader, checked_header, named_cells
from finetune_trainer.data.row_warnings import FileOmission, ImagesInFile, listed
from finetune_trainer.data.sources.splits import held_out_words

MAX_SHARED_TEXT_BYTES = 256 * 2**20
"""The limit on a workbook's text. Excel keeps all of it in one shared string table, which has to be held in memory."""
_PLAIN_FORMATS = ("General", "@", "0")
_APPLIED_FORMATS = re.compile(r"(00+)|0(?:\.(0+))?%")
"""The number formats that are applied: leading zeros and percentages.

As answers, 7 and 0.15 differ from 007 and 15%.
"""
_LINE_END = re.compile("\r\n?")


def read_workbook(stream: IO[bytes], is_header: IsHeader, sheet_name: str | None) -> Iterator[Row | FileWarning]:
    try:
        _check_size(stream)
        with zipfile.ZipFile(stream) as archive:
            if any(name.startswith("xl/media/") for name in archive.namelist()):
                yield FileWarning(
                    "its pictures are not read; save them as files, and name those in a column", ImagesInFile
                )
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # These are about styles and charts.
            workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        with closing(workbook):
            for sheet in workbook.worksheets:
                sheet.reset_dimensions()  # Some programs record a wrong size, at which reading would stop.
            sheets = {sheet.title: sheet for sheet in workbook.worksheets if _header_line(sheet, is_header)}
            if not sheets:
                return
            chosen = _chosen_sheet(sheets, is_header, sheet_name)
            if sheet_name is None and (others := [name for name in sheets if name != chosen]):
                yield _other_sheets(chosen, others, [name for name in others if _has_rows(sheets[name], is_header)])
            yield from _rows(sheets[chosen], is_header)
    except (zipfile.BadZipFile, KeyError, ValueError, ParseError) as error:
        raise BadFile(f"not a readable Excel workbook ({error!s:.100}); save it again as .xlsx or CSV") from error


def _check_size(stream: IO[bytes]) -> None:
    with zipfile.ZipFile(stream) as archive:
        parts = [part for part in archive.infolist() if part.filename.endswith(".xml")]
    held = sum(part.file_size for part in parts if "worksheets/" not in part.filename)
    if held > MAX_SHARED_TEXT_BYTES:
        raise BadFile(f"the workbook holds more than {MAX_SHARED_TEXT_BYTES >> 20} MiB of text; save it as CSV")


def _chosen_sheet(sheets: dict[str, Any], is_header: IsHeader, name: str | None) -> str:
    if name is not None:
        if name not in sheets:
            raise BadFile(f"it has no sheet {name:.40}; set subset to one of {listed(sheets)}")
        return name
    fitting = [title for title, sheet in sheets.items() if _has_rows(sheet, is_header)] or list(sheets)
    return next((title for title in fitting if title.strip().lower().startswith("train")), fitting[0])


def _has_rows(sheet: Any, is_header: IsHeader) -> bool:
    return any(map(is_header, _first_lines(sheet)))


def _other_sheets(chosen: str, others: list[str], with_rows: list[str]) -> FileWarning:
    """Reports the sheets that are not read.

    If one holds rows and is not named like held-out data, the user may have meant to train on it, so the job is
    refused.
    """
    if lost := [name for name in with_rows if not held_out_words(name)]:
        problem = f"the sheets {listed([chosen, *lost])} all hold rows"
        return FileWarning(f"{problem}; name one in subset, or each as a source of a mix", FileOmission)
    return FileWarning(f"the sheet {chosen:.40} is read, and not {listed(others)}; set subset to read another")


def _first_lines(sheet: Any) -> list[list[str]]:
    return [[_text(cell) or "" for cell in cells] for cells in islice(sheet.iter_rows(), MAX_TITLE_LINES)]


def _header_line(sheet: Any, is_header: IsHeader) -> int | None:
    """Returns the header's line number, counted from 1, or None for an empty sheet."""
    filled = {number: names for number, names in enumerate(_first_lines(sheet), start=1) if any(names)}
    return max(filled, key=lambda number: (is_header(filled[number]), sum(map(bool, filled[number]))), default=None)


def _rows(sheet: Any, is_header: IsHeader) -> Iterator[Row | FileWarning]:
    header_line = _header_line(sheet, is_header)
    assert header_line is not None
    *titles, names = _first_lines(sheet)[:header_line]
    if any(map(any, titles)):
        yield FileWarning(f"the header is on line {header_line}; the lines above it are not read")
    header = checked_header(names, header_line)
    formatted: set[str] = set()
    for number, cells in enumerate(sheet.iter_rows(min_row=header_line + 1), start=header_line + 1):
        texts = list(map(_text, cells))
        if not any(text is None or text.strip() for text in texts):
            continue
        for name, cell in zip(header, cells, strict=False):
            if name not in formatted and _has_unapplied_format(cell):
                formatted.add(name)
                yield FileWarning(f"column {name:.40} is read as stored, not in its display format; make it text")
        texts += [""] * (len(header) - len(texts))
        yield Row(number, named_cells(header, texts, len(texts)))


def _has_unapplied_format(cell: Any) -> bool:
    is_applied = cell.number_format in _PLAIN_FORMATS or _APPLIED_FORMATS.fullmatch(cell.number_format)
    return cell.value is not None and not isinstance(cell.value, str) and not is_applied


def _text(cell: Any) -> str | None:
    """Returns the cell's text, or None for an error such as #N/A, which counts as a missing value."""
    value = cell.value
    if cell.data_type == "e":
        return None
    if isinstance(value, str):
        return _LINE_END.sub("\n", unescape(value))
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, int | float) and (shown := _APPLIED_FORMATS.fullmatch(cell.number_format)):
        digits, decimals = shown.groups()
        return f"{value:0{len(digits)}.0f}" if digits else f"{value:.{len(decimals or '')}%}"
    if isinstance(value, float):
        return f"{value:.15g}"  # Excel shows 15 digits, so 0.1 + 0.2 is 0.3.
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return "" if value is None else str(value)
