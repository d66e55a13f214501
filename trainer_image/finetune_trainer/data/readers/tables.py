"""Reads CSV and TSV as spreadsheets save them. Every cell stays text.

`csv.Sniffer` is not used, because it fails on files with a title above the header, and on some plain ones.
"""

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from operator import itemgetter
from typing import Literal, NamedTuple, TextIO

from finetune_trainer.data.readers.decoding import lines, undecodable
from finetune_trainer.data.readers.rows import MAX_ROW_CHARACTERS, BadFile, BadRow, FileWarning, Row, normal_name

IsHeader = Callable[[list[str]], bool]

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 200
MAX_TITLE_LINES = 20
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_FENCE = "```"
_QUOTING_ADVICE = 'put a cell that holds quotes in quotes, and double each " inside it'


@dataclass(frozen=True)
class _TableFormat:
    delimiter: str
    header_line: int
    """The index of the header's line, counted from 0."""
    width: int
    """The usual number of cells in a row."""
    quoted: bool = True
    space_after_delimiter: bool = False

    def records(self, source: Iterable[str]) -> Iterator[list[str]]:
        quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        return csv.reader(
            source, delimiter=self.delimiter, quoting=quoting, skipinitialspace=self.space_after_delimiter, strict=True
        )


class _HeaderScore(NamedTuple):
    """How much a line looks like the header. Scores compare field by field."""

    has_wanted_names: bool
    as_wide_as_rows: bool
    named_columns: int


def read_table(text: TextIO, is_header: IsHeader) -> Iterator[Row | FileWarning]:
    """Reads a table.

    `is_header` says whether column names fit a known shape, and guides the search for the format. That search finds
    both the delimiter and the header's line.
    """
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    sample = list(islice(_CountedLines(text), _SAMPLE_LINES))
    if not any(line.strip() for line in sample):
        return
    table = _find_format(sample, is_header)
    if table.delimiter == "\t" and _quotes_are_text(text, table):
        table = replace(table, quoted=False)
    titles = [line for line in sample[: table.header_line] if line.strip(f'{_DELIMITERS}" \n')]
    if any(not _EXCEL_HINT.fullmatch(line) for line in titles):
        yield FileWarning(f"the header is on line {table.header_line + 1}; the lines above it are not read")
    text.seek(0)
    # A table that was copied from Markdown may still be inside its code fence.
    is_fenced = any(line.startswith(_FENCE) for line in titles)
    yield from _rows(_CountedLines(text), table, is_fenced=is_fenced)


class _CountedLines(Iterator[str]):
    def __init__(self, text: TextIO) -> None:
        self._lines = lines(text)
        self.read = 0

    def __next__(self) -> str:
        line = next(self._lines)
        self.read += 1
        if isinstance(line, BadRow):
            raise BadFile(str(line), self.read)
        return line


def _find_format(sample: list[str], is_header: IsHeader) -> _TableFormat:
    hint = _EXCEL_HINT.fullmatch(sample[0])
    delimiters = hint.group(1) if hint else _DELIMITERS
    candidates: list[tuple[_HeaderScore, _TableFormat]] = []
    for number, line in enumerate(sample[:MAX_TITLE_LINES]):
        for delimiter in delimiters:
            spaced = 0 < line.count(delimiter) == line.count(f"{delimiter} ")
            records = csv.reader(sample[number:], delimiter=delimiter, skipinitialspace=spaced)
            names = next(records)
            widths = Counter(len(cells) for cells in records if any(cells))
            width = widths.most_common(1)[0][0] if widths else len(names)
            named_columns = len([name for name in names if name.strip()])
            score = _HeaderScore(is_header(names), width == len(names), named_columns)
            candidates.append((score, _TableFormat(delimiter, number, width, space_after_delimiter=spaced)))
        best_score, best = max(candidates, key=itemgetter(0))
        # The search stops at a convincing header, because a row of data further down could score even higher.
        if best_score.has_wanted_names and best_score.as_wide_as_rows and best_score.named_columns > 1:
            break
    return best


def _quotes_are_text(text: TextIO, table: _TableFormat) -> bool:
    """Returns whether the quotes in a TSV file are literal text.

    Many programs write TSV with no quoting, so a cell may open with a quote and never close it.
    """
    text.seek(0)
    tab_counts = {line.count("\t") for line in islice(_CountedLines(text), table.header_line, None) if line.strip()}
    if len(tab_counts) > 1:
        return False  # Without quoting, every line would have the same number of tabs.
    text.seek(0)
    source = _CountedLines(text)
    try:
        records = enumerate(table.records(islice(source, table.header_line, None)), table.header_line + 1)
        # This is the line of the first record that takes more than one line, if quotes are honoured.
        spanning = next((number for number, _ in records if source.read != number), None)
        deque(records, maxlen=0)  # Reads to the end, in case a later quote is malformed.
    except csv.Error:
        return True
    if spanning:
        problem = "a quote opens here and closes in a later line that also reads as a row of its own"
        raise BadFile(f"{problem}, which is ambiguous; save the table as CSV or JSON Lines", spanning)
    return False


def _rows(source: _CountedLines, table: _TableFormat, *, is_fenced: bool) -> Iterator[Row | FileWarning]:
    records = table.records(islice(source, table.header_line, None))
    header: list[str] | None = None
    while True:
        line = max(source.read, table.header_line) + 1
        try:
            cells = next(records, None)
        except csv.Error as error:
            if header is None or source.read > line:
                raise BadFile(f"a quote opens here and is not closed properly; {_QUOTING_ADVICE}", line) from error
            yield Row(line, BadRow(f"a quote is out of place; {_QUOTING_ADVICE}"))
            continue
        if cells is None:
            return
        if header is None:
            header = checked_header(cells, line)
        elif len(cells) > 1 and [cells[0].lstrip("\ufeff"), *cells[1:]] == header:
            yield FileWarning("the header is repeated further down, and skipped there")
        elif (content := "".join(cells).strip()) and not (is_fenced and content == _FENCE):
            yield Row(line, undecodable(content) or named_cells(header, cells, table.width))


def checked_header(names: list[str], line: int) -> list[str]:
    counts = Counter(normal_name(name) for name in names if name.strip())
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise BadFile(f"the header names the column {repeated[0]!r:.60} twice; rename one", line)
    return names


def named_cells(header: list[str], cells: Sequence[str | None], usual_width: int) -> dict[str, str | None] | BadRow:
    named = max((index + 1 for index, name in enumerate(header) if name.strip()), default=0)
    # An extra cell may be empty and still have pushed the others out of their columns.
    if len(cells) > max(len(header), usual_width) or any(cell and cell.strip() for cell in cells[named:]):
        return BadRow(f"it has {len(cells)} cells but the header has {named}; put cells with a delimiter in quotes")
    fields = {name: cells[index] if index < len(cells) else None for index, name in enumerate(header) if name.strip()}
    # An unnamed column is usually an index. It gets the name that pandas would give it, so that the audit sees it too.
    unnamed = enumerate(zip(header, cells, strict=False))
    return {f"Unnamed: {index}": cell for index, (name, cell) in unnamed if cell and not name.strip()} | fields
