"""Validates a written spec, and turns pydantic's errors into a field path and advice."""

import difflib
import json
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec


def validated(spec: Any) -> FineTuneJobSpec:
    try:
        # Validate strictly, as the API server does, so that `epochs: yes` is not read as 1.
        return FineTuneJobSpec.model_validate_json(json.dumps(spec, default=str), strict=True, by_name=False)
    except ValidationError as error:
        # A misspelt field is reported both as unknown and as missing. The unknown one is the better clue.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        field = field_path(problems[0]["loc"])
        advice: dict[str, list[str]] = {}
        for problem in problems:
            advice.setdefault(field_path(problem["loc"]), []).append(_explain(problem))
        lines = ["; or ".join(advice.pop(field))]
        lines += [f"{other}: {'; or '.join(texts)}" for other, texts in advice.items()]
        raise invalid("\n".join(lines), field) from error


def field_path(location: tuple[int | str, ...]) -> str:
    """Returns the manifest path for a pydantic error location, without the names of the union members it tried."""
    parts = [
        f"[{part}]" if isinstance(part, int) else f".{part}"
        for depth, part in enumerate(location)
        if isinstance(part, int) or _fields_at(location[:depth])
    ]
    return "spec" + "".join(parts)


def _explain(problem: ErrorDetails) -> str:
    *parents, name = problem["loc"] or ("spec",)
    if problem["type"] == "extra_forbidden":
        return unknown_field(str(name), list(_fields_at(tuple(parents))))
    if problem["type"] == "missing":
        return "is required"
    if problem["type"] == "model_type":
        return f"must be a mapping with fields such as {', '.join(list(_fields_at(problem['loc']))[:3])}"
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
    quotable = problem["type"] != "value_error" and not isinstance(problem["input"], dict | list)
    if quotable and "pod" not in parents:  # The pod section can hold credentials, so its values are never quoted.
        return f"{message}, not {problem['input']!r:.80}"
    return message


def unknown_field(name: str, known: list[str]) -> str:
    lowered = {field.lower(): field for field in known}
    if nearest := difflib.get_close_matches(name.lower().replace("_", ""), lowered, n=1, cutoff=0.7):
        return f"unknown field; did you mean {lowered[nearest[0]]}?"
    paths_by_name = {path.rpartition(".")[2].lower(): path for path in reversed(list(_all_fields((), depth=2)))}
    if nearest := difflib.get_close_matches(name.lower().replace("_", ""), paths_by_name, n=1, cutoff=0.8):
        return f"unknown field; did you mean spec.{paths_by_name[nearest[0]]}?"
    return f"unknown field; the fields here are {', '.join(known)}"


def _all_fields(location: tuple[str, ...], depth: int) -> Iterator[str]:
    for name in _fields_at(location):
        yield ".".join((*location, name))
        if depth > 1:
            yield from _all_fields((*location, name), depth - 1)


def _fields_at(location: tuple[int | str, ...]) -> dict[str, Any]:
    """Returns the names and types of the fields under a place in the spec."""
    fields = _fields_of(FineTuneJobSpec)
    for part in location:
        if isinstance(part, str):
            fields = _fields_of(fields.get(part))
    return fields


def _fields_of(annotation: Any) -> dict[str, Any]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return {field.alias or name: field.annotation for name, field in annotation.model_fields.items()}
    return next(filter(None, map(_fields_of, get_args(annotation))), {})


def invalid(message: str, field: str | None = None) -> JobError:
    return JobError(Reason.INVALID_SPEC, message, field)
