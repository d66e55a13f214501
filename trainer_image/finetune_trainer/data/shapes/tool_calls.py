"""Tools and calls to them, in OpenAI's form whichever way they were written."""

from typing import Any

from finetune_trainer.data.readers.json_values import parse_json
from finetune_trainer.data.readers.rows import BadRow
from finetune_trainer.data.shapes.fields import as_list, as_text, from_cell

_ARGUMENT_NAMES = ("arguments", "parameters", "args", "input")
"""The names that OpenAI, Llama, LangChain and Anthropic give to a call's arguments."""
_CALL_METADATA = ("name", "id", "call_id", "type", "index", "status", "description")


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """None if there are no tools, because some templates write instructions about tools even for an empty list."""
    tools = []
    for index, tool in enumerate([] if value is None else as_list(value, "tools")):
        function = _function(tool, f"tools[{index}]")
        tools.append(tool if "function" in tool else {"type": "function", "function": function})
    return tools or None


def read_tool_calls(value: Any, field: str) -> list[dict[str, Any]]:
    """Arguments stay a string or an object, as given; the template decides which it gets."""
    value = from_cell(value, field)
    calls = []
    for index, call in enumerate([value] if isinstance(value, dict) else as_list(value, field)):
        function = _function(call, f"{field}[{index}]")
        arguments = _arguments(function, f"{field}[{index}]")
        identity = {"id": call["id"]} if call.get("id") else {}
        calls.append({**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def _function(item: Any, field: str) -> dict[str, Any]:
    function = item.get("function", item) if isinstance(item, dict) else None
    if not isinstance(function, dict):
        raise BadRow(f"field {field} must be an object that names a function")
    return function | {"name": as_text(function.get("name"), f"{field}.name")}


def _arguments(function: dict[str, Any], field: str) -> Any:
    arguments: Any = next((function[name] for name in _ARGUMENT_NAMES if function.get(name)), {})
    if not function.keys() & _ARGUMENT_NAMES:
        for name, value in function.items():
            if value and name not in _CALL_METADATA:
                raise BadRow(f"field {field} has {name!r:.40} but no arguments; put the call's values in arguments")
    try:
        parsed = parse_json(arguments) if isinstance(arguments, str) else arguments
    except BadRow as error:
        raise BadRow(f"field {field}.arguments: {error}") from error
    if not isinstance(parsed, dict):
        raise BadRow(f"field {field}.arguments must be a JSON object")
    return arguments
