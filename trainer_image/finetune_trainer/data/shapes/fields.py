"""Converts the values of a row's fields to the text or list that a shape needs."""

from collections.abc import Collection
from functools import lru_cache
from typing import Any

from finetune_trainer.data.readers.json_values import Number, parse_json
from finetune_trainer.data.readers.python_values import parse_python
from finetune_trainer.data.readers.rows import BadRow, Row, normal_name
from finetune_trainer.data.row_warnings import RowNotes, RowWarning

RowFields = dict[str, Any]

MEDIA_REFUSAL = "audio, video and other files are not trained; only text and images are"


class UnsupportedData(Exception):
    """The data is of a kind that the objective cannot use."""

    field: str | None = None
    """The setting to change, unless that is the data's address."""


class WrongObjective(UnsupportedData):
    field = "spec.training.objective"


class WrongColumns(UnsupportedData):
    field = "spec.dataset.columns"


class TrackedFields:
    """The fields of a message or of one of its parts. It tracks which are read, so that a warning can name the rest."""

    def __init__(self, given: dict[str, Any], place: str, notes: RowNotes) -> None:
        self._values = with_normal_names(given)
        self._original_names = dict(zip(self._values, given, strict=True))
        self._taken: set[str] = set()
        self.place = place
        self.notes = notes

    def __contains__(self, name: str) -> bool:
        return self._values.get(name) is not None

    def path(self, name: str) -> str:
        return f"{self.place}.{name}"

    def peek(self, name: str) -> Any:
        return self._values.get(name)

    def take(self, *names: str) -> Any:
        """Returns the value of the first of `names` that is present, or None, and marks that field as read."""
        name = next((name for name in names if name in self), names[0])
        self._taken.add(name)
        return self._values.get(name)

    def take_first_set(self, *names: str) -> Any:
        """Works like `take`, but skips empty values, and also marks as read the other names with the same value."""
        value = next((self._values[name] for name in names if is_set(self.peek(name))), None)
        self._taken.update(name for name in names if self.peek(name) == value)
        return value

    def text(self, *names: str) -> str:
        return as_text(self.take(*names), self.path(names[0]))

    def labels(self, **sources: str) -> dict[str, str]:
        """Reads each named field that is set as text, and returns it under the keyword that named it."""
        return {key: self.text(name) for key, name in sources.items() if self.peek(name)}

    def inner(self, *names: str) -> "TrackedFields | None":
        value = self.take(*names)
        if value is not None and not isinstance(value, dict):
            raise BadRow(f"field {self.path(names[0])} must be an object, not {kind_of(value)}")
        return None if value is None else TrackedFields(value, self.path(names[0]), self.notes)

    def unused(self) -> list[str]:
        return [name for name, value in self._values.items() if name not in self._taken and is_set(value)]

    def note(self, name: str) -> None:
        self.notes.add(RowWarning.FIELDS_UNUSED, name)

    def note_unused(self, harmless: Collection[str] = ()) -> None:
        for name in self.unused():
            # `is_error: false` is the default for a tool result, so dropping it loses nothing.
            if name not in harmless and (name, self._values[name]) != ("is_error", False):
                self.note(self._original_names[name])


def is_set(value: Any) -> bool:
    return value not in (None, "", [], {})


def fields_of(row: Row) -> RowFields:
    """Returns the row's fields, with their names passed through `normal_name`."""
    return with_normal_names(fields_as_named(row))


def fields_as_named(row: Row) -> dict[str, Any]:
    """Returns the row's fields under the names that the file gives them."""
    if isinstance(row.value, BadRow):
        raise row.value
    value = parse_json(row.value) if isinstance(row.value, str) else row.value
    if isinstance(value, list) and value and isinstance(value[0], dict) and value[0].keys() & {"role", "from"}:
        return {"messages": value}
    if not isinstance(value, dict):
        raise BadRow(f"a row must be an object with named fields, not {kind_of(value)}")
    return value


def with_normal_names(value: dict[str, Any]) -> RowFields:
    names = tuple(value)
    normal = _normal_names(names)
    return value if normal == names else dict(zip(normal, value.values(), strict=True))


@lru_cache(maxsize=256)
def _normal_names(names: tuple[str, ...]) -> tuple[str, ...]:
    normal = tuple(map(normal_name, names))
    if len(set(normal)) < len(normal):
        raise BadRow(f"two fields differ only in case or spacing, among {', '.join(names):.120}")
    return normal


def as_text(value: Any, field: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Number):
        return value.text
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float):
        return str(value)
    if value is None:
        raise BadRow(f"field {field} is missing or null")
    raise BadRow(f"field {field} must be text, not {kind_of(value)}; to train on JSON, store it as a string")


def optional_text(value: Any, field: str) -> str:
    return "" if value is None else as_text(value, field)


def from_cell(value: Any, field: str) -> Any:
    """Parses a string that holds a list or an object, as JSON or as Python's repr. Other values are unchanged."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return parse_json(value)
    except BadRow as error:
        if (literal := parse_python(value)) is None:
            raise BadRow(f"field {field}: {error}") from error
        return literal


def as_list(value: Any, field: str) -> list[Any]:
    value = from_cell(value, field)
    if value is None:
        raise BadRow(f"field {field} is missing or null")
    if not isinstance(value, list):
        raise BadRow(f"field {field} must be a list, not {kind_of(value)}")
    return value


def kind_of(value: Any) -> str:
    kinds = {
        dict: "an object",
        list: "a list",
        str: "text",
        bytes: "binary data",
        type(None): "null",
        bool: "a boolean",
    }
    return kinds.get(type(value), "a number")
