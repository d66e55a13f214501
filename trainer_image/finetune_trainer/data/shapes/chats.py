"""Converts every conversational shape of row to one form: OpenAI's messages."""

from dataclasses import dataclass
from typing import Any

from finetune_trainer.data.readers.json_values import parse_json, to_json
from finetune_trainer.data.readers.rows import BadRow
from finetune_trainer.data.shapes.detect import MEDIA_REFUSAL, RowShape
from finetune_trainer.data.shapes.fields import (
    RowFields,
    UnsupportedData,
    as_list,
    as_text,
    from_cell,
    kind_of,
    optional_text,
    with_normal_names,
)
from finetune_trainer.data.shapes.tool_calls import read_tool_calls, read_tools

MAX_MESSAGES = 2000

Message = dict[str, Any]
"""role and content; where given, also reasoning_content, tool_calls, tool_call_id, name, and weight 0."""

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bing", "bard"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_LOSS_FLAGS = ("train", "training", "loss")
"""Data made for other trainers sets one of these to false where OpenAI's sets `weight` to 0."""


@dataclass(slots=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    options: dict[str, Any]
    """Variables for the template, such as enable_thinking."""


def read_chat(fields: RowFields, shape: RowShape) -> Chat:
    extras = {name: fields[name] for name in shape.extras if fields.get(name) not in (None, "")}
    if len(shape.columns) == 1:
        messages = _messages(fields.get(shape.columns[0]), shape.columns[0])
    else:
        messages = _history(extras.get("history", [])) + _prompt_and_answer(fields, shape, extras)
    system = optional_text(extras.get("system", extras.get("system_prompt")), "system")
    if system.strip() and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": system})
    if len(messages) > MAX_MESSAGES:
        raise BadRow(f"the chat has more than {MAX_MESSAGES} messages; split it")
    options = from_cell(extras.get("chat_template_kwargs", {}), "chat_template_kwargs")
    if not isinstance(options, dict):
        raise BadRow("field chat_template_kwargs must be an object of the template's own variables")
    return Chat(messages, read_tools(extras.get("tools", extras.get("functions"))), options)


def split_reasoning(content: str) -> tuple[str, str]:
    """The reasoning that an answer holds in <think> tags, and the rest of the answer."""
    reasoning, tag, answer = content.partition("</think>")
    if not tag:
        return "", content
    return reasoning.lstrip().removeprefix("<think>").strip("\n"), answer.lstrip("\n")


def _prompt_and_answer(fields: RowFields, shape: RowShape, extras: RowFields) -> list[Message]:
    prompt_column, answer_column = shape.columns
    prompt, completion = fields.get(prompt_column), fields.get(answer_column)
    context: list[Message]
    if _is_chat(prompt):
        context = [message | {"weight": 0} for message in _messages(prompt, prompt_column)]
    else:
        parts = [
            as_text(prompt, prompt_column),
            *(optional_text(extras.get(name), name) for name in ("input", "context")),
        ]
        context = [{"role": "user", "content": "\n\n".join(part for part in parts if part.strip())}]
    if not _is_chat(completion):
        return [*context, {"role": "assistant", "content": as_text(completion, answer_column)}]
    answer = _messages(completion, answer_column)
    if answer[0]["role"] in ("system", "user"):
        # Some datasets repeat the prompt, or a part of it, at the start of the answer.
        repeated = {"", *(message["content"].strip() for message in answer)}
        context = [message for message in context if message["content"].strip() not in repeated]
    return context + answer


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _history(history: Any) -> list[Message]:
    messages = []
    for index, pair in enumerate(as_list(history, "history")):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadRow(f"field history[{index}] must be a pair of question and answer")
        for role, content in zip(("user", "assistant"), pair, strict=True):
            messages.append({"role": role, "content": as_text(content, f"history[{index}]")})
    return messages


def _messages(value: Any, field: str) -> list[Message]:
    return [_message(turn, f"{field}[{index}]") for index, turn in enumerate(as_list(value, field))]


def _message(turn: Any, field: str) -> Message:
    if not isinstance(turn, dict):
        raise BadRow(f"field {field} must be an object with role and content, not {kind_of(turn)}")
    turn = with_normal_names(turn)
    speaker = as_text(turn.get("role", turn.get("from")), f"{field}.role").strip().lower()
    content = turn.get("content", turn.get("value"))
    if speaker == "function_call":  # ShareGPT gives a tool call a role of its own, with the call as its text.
        speaker = "assistant"
        turn = {"tool_calls": parse_json(as_text(content, f"{field}.value"))}
        content = None
    if speaker not in _ROLES:
        raise BadRow(f"field {field}.role is {speaker!r:.40}; use system, user, assistant or tool")
    message: Message = {"role": _ROLES[speaker]}
    if message["role"] == "assistant":
        message |= _assistant_fields(turn, field)
    if content is None and message.keys() & {"tool_calls", "reasoning_content"}:
        content = ""
    message["content"] = _content(content, f"{field}.content", message)
    for key in ("name", "tool_call_id"):
        if turn.get(key):
            message[key] = as_text(turn[key], f"{field}.{key}")
    return message


def _assistant_fields(turn: RowFields, field: str) -> Message:
    found: Message = {}
    if calls := read_tool_calls(turn.get("tool_calls") or turn.get("function_call") or [], f"{field}.tool_calls"):
        found["tool_calls"] = calls
    if reasoning := turn.get("reasoning_content") or turn.get("reasoning") or turn.get("thinking"):
        found["reasoning_content"] = as_text(reasoning, f"{field}.reasoning_content")
    weight = turn.get("weight")
    if weight in (0, "0") or any(turn.get(flag) is False for flag in _LOSS_FLAGS):
        found["weight"] = 0
    elif weight not in (None, 1, "1"):
        raise BadRow(f"field {field}.weight must be 0 or 1")
    return found


def _content(content: Any, field: str, message: Message) -> str:
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else []
    is_parts = bool(parts) and all(isinstance(part, dict) and "type" in part for part in parts)
    if message["role"] == "tool" and isinstance(content, dict | list) and not is_parts:
        return to_json(content)
    if not isinstance(content, list):
        return as_text(content, field)
    return "".join(_part(part, f"{field}[{index}]") for index, part in enumerate(parts))


def _part(part: Any, field: str) -> str:
    if not isinstance(part, dict):
        return as_text(part, field)
    kind = str(part.get("type", "text"))
    if kind in _TEXT_PARTS:
        return as_text(part.get("text"), f"{field}.text")
    if any(medium in kind for medium in ("image", "audio", "video", "file")):
        raise UnsupportedData(f"field {field} is of type {kind:.40}: {MEDIA_REFUSAL}")
    raise BadRow(f"field {field} is of type {kind!r:.40}; only text parts are read")
