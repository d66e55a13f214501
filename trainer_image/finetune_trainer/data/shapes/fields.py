"""Values of a row's fields, as the text or list that a shape needs."""

from functools import lru_cache
from typing import Any

from finetune_trainer.data.readers.json_values import Number, parse_json
from finetune_trainer.data.readers.rows import BadRow, Row, normal_name

RowFields = dict[str, Any]


class UnsupportedData(Exception):
    """The data is of a kind that supervised fine-tuning on text cannot use."""


def fields_of(row: Row) -> RowFields:
    """The row's fields, with their names passed through `normal_name`."""
    if isinstance(row.value, BadRow):
        raise row.value
    value = parse_json(row.value) if isinstance(row.value, str) else row.value
    if isinstance(value, list) and value and isinstance(value[0], dict) and value[0].keys() & {"role", "from"}:
        return {"messages": value}
    if not isinstance(value, dict):
        raise BadRow(f"a row must be an object with named fields, not {kind_of(value)}")
    return with_normal_names(value)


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
    """A table's cell holds a list or an object as JSON."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return parse_json(value)
    except BadRow as error:
        raise BadRow(f"field {field}: {error}") from error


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
