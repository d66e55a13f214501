"""Turns pydantic's JSON Schema into the structural schema that the API server accepts."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel

Schema = dict[str, Any]

RULES = "x-kubernetes-validations"
INT_OR_STRING = "x-kubernetes-int-or-string"
_SHAPE = {"type", "format", "description", "properties", "items", "additionalProperties"}


def plain_schema(model: type[BaseModel]) -> Schema:
    """Returns the model's JSON Schema without references, titles and nulls."""
    schema = model.model_json_schema()
    return _flatten(schema, schema.pop("$defs", {}))


def _flatten(node: Schema, definitions: Schema) -> Schema:
    node = {key: value for key, value in node.items() if key != "title" and value is not None}
    if "anyOf" in node:
        choices = [_flatten(choice, definitions) for choice in node.pop("anyOf") if choice.get("type") != "null"]
        return (choices[0] if len(choices) == 1 else {"anyOf": choices}) | _flatten(node, definitions)
    if "$ref" in node:
        target = definitions[node.pop("$ref").rpartition("/")[2]]
        if isinstance(node.get("default"), dict):
            node["default"] = {key: value for key, value in node["default"].items() if value is not None}
        return _flatten(target | node, definitions)
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if node.get("description"):
        node["description"] = " ".join(node["description"].split())
    return _map_children(node, lambda child: _flatten(child, definitions))


def _map_children(node: Schema, change: Callable[[Schema], Schema]) -> Schema:
    node = dict(node)
    if "properties" in node:
        node["properties"] = {name: change(child) for name, child in node["properties"].items()}
    for key in ("items", "additionalProperties"):
        if isinstance(node.get(key), dict):
            node[key] = change(node[key])
    return node


def structural(node: Schema) -> Schema:
    """Rewrites what OpenAPI 3.0 and Kubernetes express differently: unions, exclusive bounds and open objects."""
    node = _map_children(node, structural)
    if "anyOf" in node:
        node = _int_or_string(node.pop("anyOf")) | node
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if exclusive in node:
            node[bound], node[exclusive] = node[exclusive], True
    if isinstance(node.get("additionalProperties"), bool):
        accepts_any_field = node.pop("additionalProperties")
        if accepts_any_field:
            node["x-kubernetes-preserve-unknown-fields"] = True
    if not node.keys() & {"type", INT_OR_STRING}:
        node["x-kubernetes-preserve-unknown-fields"] = True
    return node


def _int_or_string(choices: list[Schema]) -> Schema:
    by_type = {choice["type"]: choice for choice in choices}
    if by_type.keys() != {"integer", "string"}:
        raise ValueError(f"a CRD can hold no union but that of an integer and a string, not {choices}")
    node = {key: value for choice in choices for key, value in choice.items() if key not in ("type", "enum")}
    if words := by_type["string"].get("enum"):
        rule = f"type(self) == int || {' || '.join(f'self == {word!r}' for word in words)}"
        node[RULES] = [{"rule": rule, "message": f"must be {' or '.join(words)} or an integer"}]
    return {INT_OR_STRING: True} | node


def shape_only(node: Schema) -> Schema:
    """Returns the schema without validation limits and defaults.

    The status uses this form, because the job would stall if the API server refused the operator's write.
    """
    kept = {key: value for key, value in node.items() if key in _SHAPE or (key.startswith("x-") and key != RULES)}
    return _map_children(kept, shape_only)
