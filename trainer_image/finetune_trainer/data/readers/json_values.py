"""Parses one row of JSON without losing anything: numbers keep their spelling, and a repeated key is refused."""

import json
from typing import Any, Self

from finetune_trainer.data.readers.rows import MAX_NESTING, BadRow

TOO_DEEP = f"values are nested more than {MAX_NESTING} deep"


class Number(float):
    """A float that keeps its source text, so that the answer 1.50 is not trained as 1.5."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


class NumberText(str):
    """A number that a reader gives as the text to train on, although the file stores it as a number."""


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        seen: set[str] = set()
        for key, value in pairs:
            if key in seen or fields[key] != value:
                raise BadRow(f"field {key!r:.60} is given twice")
            seen.add(key)
    return fields


# pandas writes NaN for a missing value. `strict=False` accepts raw tabs and newlines in strings.
_DECODER = json.JSONDecoder(
    parse_float=Number, parse_constant=lambda _: None, object_pairs_hook=_unique_keys, strict=False
)


def parse_json(text: str) -> Any:
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise BadRow(f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}") from error
    except RecursionError as error:
        raise BadRow(TOO_DEEP) from error
    except ValueError as error:
        raise BadRow("a number has too many digits; put it in quotes") from error
    if text.count("{") + text.count("[") > MAX_NESTING and _too_deep(value):
        raise BadRow(TOO_DEEP)
    return value


def _too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True


def to_json(value: Any) -> str:
    """Serializes a value as JSON, in the form that chat templates and servers write."""
    return json.dumps(value, ensure_ascii=False, default=str)
