"""The API reference in Markdown."""

import json
from collections.abc import Iterator

from finetune_api import API_VERSION, KIND
from finetune_api.crd.definition import FIXED, FIXED_WHILE_ACTIVE
from finetune_api.crd.schema import RULES, Schema, plain_schema
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.status import FineTuneJobStatus

_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_MAX_CHOICES = 10


def _code(names: tuple[str, ...]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _type(node: Schema) -> str:
    if "anyOf" in node:
        return " or ".join(_type(choice) for choice in node["anyOf"])
    if 0 < len(node.get("enum", ())) <= _MAX_CHOICES:
        return _code(tuple(word or '""' for word in node["enum"]))
    if "items" in node:
        return f"list of {_type(node['items'])}"
    if isinstance(node.get("additionalProperties"), dict):
        return f"map of {_type(node['additionalProperties'])}"
    bounds = ", ".join(f"{sign} {node[key]}" for key, sign in _BOUNDS.items() if key in node)
    return f"{node.get('type', 'any')} {bounds}".strip()


def _default(node: Schema) -> str:
    if "default" not in node or isinstance(node["default"], dict | list):
        return ""
    return f"`{json.dumps(node['default'])}`"


def _rows(node: Schema, prefix: str, *, nested: bool, defaults: bool) -> Iterator[str]:
    for name, child in node.get("properties", {}).items():
        cells = [f"`{prefix}{name}`", _type(child)]
        if defaults:
            cells.append("required" if name in node.get("required", ()) else _default(child))
        cells.append(child.get("description", ""))
        yield f"| {' | '.join(cell.replace('|', '&#124;') for cell in cells)} |"
        if nested:
            inner = f"{prefix}{name}{'[]' if 'items' in child else ''}."
            yield from _rows(child.get("items", child), inner, nested=True, defaults=defaults)


def _section(path: str, node: Schema, *, nested: bool, defaults: bool) -> list[str]:
    header = ["Field", "Type", "Default", "Meaning"] if defaults else ["Field", "Type", "Meaning"]
    rules = "".join(f" Rule: {rule['message']}." for rule in node.get(RULES, ()))
    return [
        f"\n## {path}\n",
        f"{node['description']}{rules}\n",
        f"| {' | '.join(header)} |",
        "|---" * len(header) + "|",
        *_rows(node, "", nested=nested, defaults=defaults),
    ]


def reference() -> str:
    lines = [
        "# API reference\n",
        f"`{KIND}` in `{API_VERSION}`, short name `ftj`. `make generate` writes this page from the models in",
        "`crds/finetune_api`; `kubectl explain ftj.spec` shows the same text.\n",
        f"{_code(FIXED)} never change. {_code(FIXED_WHILE_ACTIVE)} may change while the job is",
        "Pending or Suspended. The rest may always change.\n",
        "For completion and checks in an editor, start a manifest with this line:\n",
        "```yaml\n# yaml-language-server: $schema=PATH/TO/crds/finetunejob.schema.json\n```",
    ]
    for path, model in (("spec", FineTuneJobSpec), ("status", FineTuneJobStatus)):
        root = plain_schema(model)
        lines += _section(path, root, nested=False, defaults=path == "spec")
        for name, child in root["properties"].items():
            fields = child.get("items", {}) | child
            if "properties" in fields:
                lines += _section(f"{path}.{name}", fields, nested=True, defaults=path == "spec")
    return "\n".join(lines) + "\n"
