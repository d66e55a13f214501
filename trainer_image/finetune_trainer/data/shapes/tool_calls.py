"""Converts tool definitions and tool calls from any provider's format to OpenAI's."""

from typing import Any

from finetune_trainer.data.readers.json_values import parse_json
from finetune_trainer.data.readers.rows import BadRow
from finetune_trainer.data.row_warnings import RowNotes, RowWarning
from finetune_trainer.data.shapes.fields import as_list, as_text, from_cell, is_set

_ARGUMENT_NAMES = ("arguments", "parameters", "args", "input")
"""The names that OpenAI, Llama, LangChain and Anthropic give to a call's arguments."""
_ID_NAMES = ("call_id", "toolUseId", "id")
_CALL_METADATA = ("name", *_ID_NAMES, "type", "index", "status")
_SCHEMA_NAMES = ("input_schema", "inputSchema", "parametersJsonSchema")
"""The names that Anthropic, Bedrock and Vertex give to a tool's parameters."""


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """Returns the tools, or None if there are none. Some templates write tool instructions even for an empty list."""
    value = from_cell(value, "tools")
    if isinstance(value, dict) and "tools" in value:  # Bedrock's toolConfig.
        value = value["tools"]
    tools = []
    for index, given in enumerate([] if value is None else as_list(value, "tools")):
        field = f"tools[{index}]"
        for tool in _declarations(from_cell(given, field), field):
            function = _function(tool, field)
            tools.append(tool if "function" in tool else {"type": "function", "function": _in_openai_form(function)})
    return tools or None


def read_tool_calls(value: Any, field: str, notes: RowNotes) -> list[dict[str, Any]]:
    """Returns the calls in OpenAI's format.

    Arguments stay a string or an object, and are converted per template later.
    """
    value = from_cell(value, field)
    calls = []
    for index, call in enumerate([value] if isinstance(value, dict) else as_list(value, field)):
        function = _function(call, f"{field}[{index}]")
        source = next((name for name in _ARGUMENT_NAMES if function.get(name)), None)
        unused = [
            name
            for name, item in (call | function).items()
            if is_set(item) and name not in (source, "function", *_CALL_METADATA)
        ]
        if unused and unused != ["description"] and not function.keys() & _ARGUMENT_NAMES:
            raise BadRow(
                f"field {field}[{index}] has {unused[0]!r:.40} but no arguments; put the call's values in arguments"
            )
        if unused:
            notes.add(RowWarning.FIELDS_UNUSED, *unused)
        arguments = _checked_arguments(function[source], f"{field}[{index}].arguments") if source else {}
        call_id = next((call[name] for name in _ID_NAMES if call.get(name)), None)
        identity = {"id": as_text(call_id, f"{field}[{index}].id")} if call_id else {}
        calls.append({**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def _declarations(tool: Any, field: str) -> list[Any]:
    """Unwraps the function declarations in a tool entry. Vertex groups its tools, and Bedrock wraps each one."""
    if not isinstance(tool, dict):
        return [tool]
    if group := tool.get("functionDeclarations") or tool.get("function_declarations"):
        return as_list(group, field)
    return [tool.get("toolSpec", tool)]


def _in_openai_form(function: dict[str, Any]) -> dict[str, Any]:
    renamed = {"parameters" if name in _SCHEMA_NAMES else name: value for name, value in function.items()}
    if renamed.get("type") in ("function", "custom"):
        del renamed["type"]
    schema = renamed.get("parameters")
    if isinstance(schema, dict) and schema.keys() == {"json"}:
        renamed["parameters"] = from_cell(schema["json"], "inputSchema.json")
    return renamed


def _function(item: Any, field: str) -> dict[str, Any]:
    function = item.get("function", item) if isinstance(item, dict) else None
    if not isinstance(function, dict):
        raise BadRow(f"field {field} must be an object that names a function")
    return function | {"name": as_text(function.get("name"), f"{field}.name")}


def _checked_arguments(arguments: Any, field: str) -> Any:
    try:
        parsed = parse_json(arguments) if isinstance(arguments, str) else arguments
    except BadRow as error:
        raise BadRow(f"field {field}: {error}") from error
    if not isinstance(parsed, dict):
        raise BadRow(f"field {field} must be a JSON object")
    return arguments
