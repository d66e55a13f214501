"""Writes a converted recipe as a commented manifest, and as a report on its keys."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

import yaml

from finetune_api import API_VERSION, KIND
from finetune_api.manifest_errors import validated
from finetune_api.passwords import without_passwords
from finetune_api.printable import shortened
from finetune_api.spec.job import FineTuneJobSpec
from finetune_cli.recipes.convert import Converted
from finetune_cli.recipes.sorting import Entry, Kind, Setting

_CREDENTIAL = re.compile(r"(api|hub|auth|access|hf)_?(key|token)|secret|password|webhook", re.IGNORECASE)
_VALUE_WIDTH = 60
_KEY_COLUMN = 48


class _Dumper(yaml.SafeDumper):
    """Keeps each value on one line. Text that is not a plain word or address gets quotes."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        is_plain = re.fullmatch(r"([A-Za-z/]|\./)[\w./@-]*", text, re.ASCII)
        style = None if is_plain else "'" if text.isprintable() and "\\" in text else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_text)


def manifest_text(converted: Converted, name: str, output_uri: str | None) -> str:
    conversion = converted.conversion
    spec, settings = conversion.spec(), dict(conversion.settings)
    if output_uri:
        spec.setdefault("output", {})["uri"] = output_uri
        settings.pop("output.uri", None)
    validated(spec)
    lines = [f"# Converted from the {converted.tool} recipe {one_line(conversion.recipe.name)}."]
    lines.append("# In a cluster, replace each local path with a pvc:// or s3:// address.")
    if left := converted.of_kind(Kind.NOT_EXPRESSIBLE):
        lines.append("# This job differs from the recipe, because these settings could not be expressed:")
        lines += [f"#   {_described(entry)}: {one_line(entry.explanation)}" for entry in left]
    lines += [f"apiVersion: {API_VERSION}", f"kind: {KIND}", "metadata:", f"  name: {_flow(name)}", "spec:"]
    order = [field.alias or own for own, field in FineTuneJobSpec.model_fields.items()]
    lines += _block({section: spec[section] for section in order if section in spec}, "", settings, "  ")
    return "\n".join(lines) + "\n"


def report_lines(converted: Converted) -> Iterator[str]:
    for kind in Kind:
        if entries := converted.of_kind(kind):
            yield f"{kind.value}:"
            yield from (f"  {_described(entry):{_KEY_COLUMN}}  # {one_line(entry.explanation)}" for entry in entries)


def _block(values: dict[str, Any], parent: str, settings: dict[str, Setting], indent: str) -> Iterator[str]:
    for name, value in values.items():
        path = parent + name
        if path == "dataset.mix":
            yield f"{indent}mix:"
            for index, source in enumerate(value):
                first, *rest = _block(source, f"{path}[{index}].", settings, f"{indent}    ")
                yield from (f"{indent}  - {first.lstrip()}", *rest)
        elif any(other.startswith(f"{path}.") for other in settings):
            yield f"{indent}{name}:"
            yield from _block(value, f"{path}.", settings, f"{indent}  ")
        else:
            yield f"{indent}{name}: {_flow(value)}{_comment(settings[path]) if path in settings else ''}"


def _comment(setting: Setting) -> str:
    keys = ", ".join(setting.keys)
    origin = keys if setting.section.has(setting.keys[0]) else f"the default of {keys}"
    return f"  # {one_line('; '.join(filter(None, [origin, setting.note])))}"


def _flow(value: Any) -> str:
    text = yaml.dump([value], Dumper=_Dumper, default_flow_style=True, width=math.inf, sort_keys=False)
    return text.strip()[1:-1]


def _described(entry: Entry) -> str:
    if entry.is_default:
        return f"{one_line(entry.key)} (by default)"
    if entry.value is None or _CREDENTIAL.search(entry.key):
        return one_line(entry.key)
    value = entry.value if isinstance(entry.value, str) else json.dumps(entry.value, default=str, skipkeys=True)
    return one_line(f"{entry.key}: {shortened(without_passwords(value), _VALUE_WIDTH)}")


def one_line(text: str) -> str:
    """Escapes line breaks and control characters, which would end a YAML comment or act on a terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
