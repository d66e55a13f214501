"""Values that replace a manifest's own, as `--set` and `--sweep` give them."""

import copy
import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from finetune_api.crd.schema import Schema, plain_schema
from finetune_api.manifest_errors import invalid, unknown_field
from finetune_api.manifest_files import read_value
from finetune_api.spec.job import FineTuneJobSpec

MAX_JOBS = 256
"""The most jobs that one sweep may make."""
_REMOVE = "null"


class Override(NamedTuple):
    path: tuple[str | int, ...]
    value: Any
    """The new value, or None to remove the field."""
    text: str
    """The value as it was typed."""

    @property
    def field(self) -> str:
        return _field(self.path)


def override(name: str, value: Any) -> Override:
    return Override(_find(name)[0], value, str(value))


def parse_override(setting: str) -> Override:
    return _typed(*_split(setting, "training.learningRate=1e-4"))


def parse_sweep(setting: str) -> list[Override]:
    name, texts = _split(setting, "training.learningRate=1e-4,3e-4")
    pieces = _split_at_commas(texts)
    check_sweep_size(len(pieces))  # Reading and comparing thousands of values would take many seconds.
    values = [_typed(name, text.strip()) for text in pieces]
    for index, value in enumerate(values):
        if any(value.value == earlier.value for earlier in values[:index]):
            raise invalid(f"the sweep has {value.text!r:.80} twice", value.field)
    return values


def check_sweep_size(count: int) -> None:
    if count > MAX_JOBS:
        raise invalid(f"the sweep would make {count:,} jobs, and at most {MAX_JOBS} are submitted at once")


def overridden(document: dict[str, Any], overrides: Sequence[Override]) -> dict[str, Any]:
    """Returns a copy of a FineTuneJob with the overrides applied. Missing sections are created."""
    document = copy.deepcopy(document)
    for change in overrides:
        _set(document, ("spec", *change.path), change)
    return document


def _set(holder: Any, path: Sequence[str | int], change: Override) -> None:
    key, *rest = path
    container: type[Any] = list if isinstance(key, int) else dict
    if not isinstance(holder, container):
        raise invalid(
            "cannot be set, because one of its parent fields has the wrong type in the manifest", change.field
        )
    if isinstance(key, int) and key >= len(holder):
        raise invalid(f"the list has {len(holder)} item(s), counted from 0; set the whole list instead", change.field)
    is_absent = isinstance(key, str) and holder.get(key) is None
    if is_absent and change.value is None:
        if not rest:
            holder.pop(key, None)
    elif rest:
        if is_absent:
            holder[key] = [] if isinstance(rest[0], int) else {}
        _set(holder[key], rest, change)
    elif change.value is None:
        del holder[key]
    else:
        holder[key] = copy.deepcopy(change.value)


def _split(setting: str, example: str) -> tuple[str, str]:
    name, equals, text = setting.partition("=")
    if not (name.strip() and equals):
        raise invalid(f"{setting!r:.80} is not path=value, such as {example}")
    return name.strip(), text


def _typed(name: str, text: str) -> Override:
    path, schema = _find(name)
    if not text.strip():
        raise invalid(f"has an empty value; to remove the field, write {_REMOVE}", _field(path))
    # String fields are not parsed as YAML, which would turn a revision of digits into a number, and a prompt with a
    # colon into a mapping.
    is_text = schema.get("type") == "string" and text != _REMOVE
    return Override(path, text if is_text else read_value(text, _field(path)), text)


def _split_at_commas(text: str) -> list[str]:
    """Splits a sweep's values at commas, except at those inside brackets or braces."""
    pieces, start, depth = [], 0, 0
    for index, character in enumerate(text):
        if character in "[{":
            depth += 1
        elif character in "]}":
            depth -= 1
        if character == "," and depth == 0:
            pieces.append(text[start:index])
            start = index + 1
    return [*pieces, text[start:]]


def _find(name: str) -> tuple[tuple[str | int, ...], Schema]:
    parts = re.sub(r"\[(\d+)\]", r".\1", name).removeprefix(".").removeprefix("spec.").split(".")
    path: list[str | int] = []
    schema = _spec_schema()
    for depth, part in enumerate(parts):
        if isinstance(schema.get("additionalProperties"), dict):  # The key of a label may hold dots.
            return (*path, ".".join(parts[depth:])), schema["additionalProperties"]
        if "items" in schema and part.isdecimal():
            path.append(int(part))
            schema = schema["items"]
        elif part in schema.get("properties", ()):
            path.append(part)
            schema = schema["properties"][part]
        elif "properties" in schema:
            raise invalid(unknown_field(part, list(schema["properties"])), _field([*path, part]))
        else:
            raise invalid("is a list; name an item as [0]" if "items" in schema else "has no fields", _field(path))
    return tuple(path), schema


def _field(path: Sequence[str | int]) -> str:
    return "spec" + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)


@cache
def _spec_schema() -> Schema:
    return plain_schema(FineTuneJobSpec)
