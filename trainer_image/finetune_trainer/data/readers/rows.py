"""What every reader yields, and the limits that they all enforce."""

from typing import Any, NamedTuple, Self

MAX_ROW_CHARACTERS = 16 * 2**20
MAX_NESTING = 64
ARROW_FILE, ARROW_STREAM = b"ARROW1", b"\xff\xff\xff\xff"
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
    """The line on which the row starts or, in Parquet and Arrow, the row's number."""
    value: dict[str, Any] | str | BadRow
    """The row's fields, or JSON text that a worker will parse, or the reason why it cannot be read."""
    continues: bool = False
    """Whether this is a piece of a long text that continues in the next row."""
    size: int = 0
    """The size in bytes, or 0 if the reader does not know it."""


class FileWarning(NamedTuple):
    """A warning about a whole file, which a reader yields between its rows."""

    text: str
    kind: type[str] = str
    """The class that wraps the text. With `FileOmission`, the job is refused and not just warned."""


class ClassNames(dict[str, list[str]]):
    """For each column that stores a class as a number, or a list of such, the names of the classes."""

    @classmethod
    def of(cls, features: dict[str, Any]) -> Self:
        """`features` describes the columns as the `datasets` library does."""
        kinds = {name: _item_kind(kind) for name, kind in features.items()}
        labels = {name: kind for name, kind in kinds.items() if isinstance(kind, dict)}
        return cls(
            {normal_name(n): list(kind["names"]) for n, kind in labels.items() if kind.get("_type") == "ClassLabel"}
        )

    def applied_to(self, fields: dict[str, Any]) -> dict[str, Any]:
        named = dict(fields)
        for column, names in self.items():
            value = fields.get(column)
            if isinstance(value, list):
                named[column] = [_class_name(item, names, column) for item in value]
            elif value is not None:
                named[column] = _class_name(value, names, column)
        return named


def _item_kind(kind: Any) -> Any:
    """Returns the description of a list's items, in any of the forms that versions of the library write."""
    if isinstance(kind, list) and len(kind) == 1:
        return kind[0]
    return kind.get("feature", kind) if isinstance(kind, dict) and "_type" in kind else kind


def _class_name(value: Any, names: list[str], column: str) -> Any:
    if value in names:
        return value
    if not (str(value).isascii() and str(value).isdigit() and int(value) < len(names)):
        raise BadRow(f"field {column} is {value!s:.40}, which is not one of its {len(names)} classes")
    return names[int(value)]


def normal_name(name: str) -> str:
    """Normalizes a column name, so that names match whatever their case and spacing."""
    return "_".join(name.replace("\ufeff", "").casefold().split())
