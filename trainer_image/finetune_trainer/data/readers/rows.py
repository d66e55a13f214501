"""What every reader yields, and the limits that they all enforce."""

from typing import Any, NamedTuple

MAX_ROW_CHARACTERS = 16 * 2**20
MAX_NESTING = 64
TOO_LARGE = f"the row is larger than {MAX_ROW_CHARACTERS >> 20} MiB; split it"


class BadRow(Exception):
    """One row cannot be used. It counts against maxBadRows."""


class BadFile(Exception):
    """The rest of a file cannot be read, so the number of lost rows is unknown. It stops the job."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line


class Row(NamedTuple):
    line: int
    """Where the row starts; in Parquet, its number."""
    value: dict[str, Any] | str | BadRow
    """Its fields, or JSON that a worker will parse, or why it cannot be read."""
    continues: bool = False
    """Whether this is a piece of a long text that goes on in the next row."""


class FileWarning(NamedTuple):
    """A warning about a whole file, which a reader yields between its rows."""

    text: str


def normal_name(name: str) -> str:
    """Column names match whatever their case and spacing."""
    return "_".join(name.replace("\ufeff", "").casefold().split())
