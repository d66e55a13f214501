"""A FineTuneJob manifest file, read for the command line."""

import difflib
import json
import re
import sys
from collections.abc import Hashable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from finetune_api import API_VERSION, KIND
from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec

MAX_MANIFEST_BYTES = 4 * 2**20

_STANDARD_INPUT = Path("-")
_TOP_LEVEL_FIELDS = ("apiVersion", "kind", "metadata", "spec", "status")
_PATH_FIELDS = {"model": ("uri", "cacheUri"), "dataset": ("uri", "evalUri"), "output": ("uri",)}


@dataclass(frozen=True)
class Manifest:
    name: str
    namespace: str | None
    spec: FineTuneJobSpec
    """With plain paths made absolute, from the manifest's folder."""
    document: dict[str, Any]
    """As written, for the API server."""
    other_objects: tuple[str, ...] = ()
    """The kinds of the file's other objects."""


def load_manifest(path: Path) -> Manifest:
    """Read the one FineTuneJob in a YAML or JSON file, or with - on standard input. Other objects are passed over."""
    documents = _documents(path)
    document = _only_job(path, documents)
    for key in document:
        if key not in _TOP_LEVEL_FIELDS:
            raise _invalid(_unknown_field(str(key), list(_TOP_LEVEL_FIELDS)), str(key))
    if document.get("apiVersion") != API_VERSION:
        raise _invalid(f"must be {API_VERSION}", "apiVersion")
    metadata = document.get("metadata") or {}
    if not isinstance(metadata, dict):
        raise _invalid("must be a mapping, such as {name: my-job}", "metadata")
    spec = _with_absolute_paths(_validated(_without_nulls(document.get("spec") or {})), path.absolute().parent)
    name = metadata.get("name") or ("job" if path == _STANDARD_INPUT else path.stem)
    others = tuple(str(other.get("kind")) for other in documents if isinstance(other, dict) and other is not document)
    return Manifest(str(name), metadata.get("namespace"), spec, document, others)


class _Loader(yaml.SafeLoader):
    """Reads scalars as kubectl does, and refuses a key that is given twice."""

    def construct_number(self, node: yaml.ScalarNode) -> float:
        """1e6 will do for a count."""
        number = self.construct_yaml_float(node)
        return int(number) if number.is_integer() else number

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen: set[str] = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# PyYAML wants a dot and a signed exponent in a float, so it would read 2e-5 as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _documents(path: Path) -> list[Any]:
    try:
        with nullcontext(sys.stdin.buffer) if path == _STANDARD_INPUT else path.open("rb") as file:
            content = file.read(MAX_MANIFEST_BYTES + 1)
    except OSError as error:
        raise _invalid(f"cannot read {path}: {error.strerror}") from error
    if len(content) > MAX_MANIFEST_BYTES:
        raise _invalid(f"{path} is larger than {MAX_MANIFEST_BYTES >> 20} MiB, so it is not a manifest")
    try:
        text = _decode(content)
        # JSON may be indented with tabs, and has none inside its strings.
        return list(yaml.load_all(text.replace("\t", " ") if text.lstrip().startswith("{") else text, _Loader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        raise _invalid(f"{path}, line {line}: {error.problem}{advice}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise _invalid(f"{path} is not YAML: {error}") from error


def _decode(content: bytes) -> str:
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        return content.decode("utf-16")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252")


def _only_job(path: Path, documents: list[Any]) -> dict[str, Any]:
    jobs = [document for document in documents if isinstance(document, dict) and document.get("kind") == KIND]
    if not jobs:
        raise _invalid(f"{path} holds no object with 'kind: {KIND}'")
    if len(jobs) > 1:
        raise _invalid(f"{path} holds {len(jobs)} {KIND} objects; give each its own file")
    return jobs[0]


def _without_nulls(spec: Any) -> Any:
    """The API server treats a field with no value as absent."""
    if not isinstance(spec, dict):
        return spec
    # Dropping this one would quietly train all weights.
    if spec.get("lora", {}) is None:
        raise _invalid("is empty; write lora: {} for the defaults, or remove the line", "spec.lora")
    return {
        name: {k: v for k, v in section.items() if v is not None} if isinstance(section, dict) else section
        for name, section in spec.items()
        if section is not None
    }


def _validated(spec: Any) -> FineTuneJobSpec:
    try:
        # Strict, as the API server is: `epochs: yes` is not 1.
        return FineTuneJobSpec.model_validate_json(json.dumps(spec, default=str), strict=True, by_name=False)
    except ValidationError as error:
        # A misspelt field also shows as a missing one, and is the better clue.
        first, *_ = problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        field = _field_path(first)
        advice: dict[str, list[str]] = {}
        for problem in problems:
            advice.setdefault(_field_path(problem), []).append(_explain(problem))
        lines = ["; or ".join(advice.pop(field))]
        lines += [f"{other}: {'; or '.join(texts)}" for other, texts in advice.items()]
        raise _invalid("\n".join(lines), field) from error


def _field_path(problem: ErrorDetails) -> str:
    """pydantic also names the member of a union that it tried, which is no part of the manifest."""
    location = problem["loc"]
    parts = [
        f"[{part}]" if isinstance(part, int) else f".{part}"
        for depth, part in enumerate(location)
        if isinstance(part, int) or _fields_at(location[:depth])
    ]
    return "spec" + "".join(parts)


def _explain(problem: ErrorDetails) -> str:
    *parents, name = problem["loc"] or ("spec",)
    if problem["type"] == "extra_forbidden":
        return _unknown_field(str(name), list(_fields_at(tuple(parents))))
    if problem["type"] == "missing":
        return "is required"
    if problem["type"] == "model_type":
        return f"must be a mapping with fields such as {', '.join(list(_fields_at(problem['loc']))[:3])}"
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
    quotable = problem["type"] != "value_error" and not isinstance(problem["input"], dict | list)
    # The pod section can hold credentials.
    return f"{message}, not {problem['input']!r:.80}" if quotable and "pod" not in parents else message


def _unknown_field(name: str, known: list[str]) -> str:
    lowered = {field.lower(): field for field in known}
    if nearest := difflib.get_close_matches(name.lower().replace("_", ""), lowered, n=1, cutoff=0.7):
        return f"unknown field; did you mean {lowered[nearest[0]]}?"
    homes = {path.rpartition(".")[2].lower(): path for path in reversed(list(_all_fields((), depth=2)))}
    if nearest := difflib.get_close_matches(name.lower().replace("_", ""), homes, n=1, cutoff=0.8):
        return f"unknown field; did you mean spec.{homes[nearest[0]]}?"
    return f"unknown field; the fields here are {', '.join(known)}"


def _all_fields(location: tuple[str, ...], depth: int) -> Iterator[str]:
    for name in _fields_at(location):
        yield ".".join((*location, name))
        if depth > 1:
            yield from _all_fields((*location, name), depth - 1)


def _fields_at(location: tuple[int | str, ...]) -> dict[str, Any]:
    """The names and types of the fields under a place in the spec."""
    fields = _fields_of(FineTuneJobSpec)
    for part in location:
        if isinstance(part, str):
            fields = _fields_of(fields.get(part))
    return fields


def _fields_of(annotation: Any) -> dict[str, Any]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return {field.alias or name: field.annotation for name, field in annotation.model_fields.items()}
    return next(filter(None, map(_fields_of, get_args(annotation))), {})


def _with_absolute_paths(spec: FineTuneJobSpec, folder: Path) -> FineTuneJobSpec:
    wire = spec.model_dump(exclude_unset=True)
    for section, fields in _PATH_FIELDS.items():
        for field in fields:
            if (uri := wire[section].get(field)) and "://" not in uri:
                wire[section][field] = str(folder / (Path(uri).expanduser() if uri.startswith("~/") else uri))
    return _validated(wire)


def _invalid(message: str, field: str | None = None) -> JobError:
    return JobError(Reason.INVALID_SPEC, message, field)
