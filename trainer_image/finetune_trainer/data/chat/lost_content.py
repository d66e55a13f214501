"""Checks that what a row supplies is still there after the template has rendered it."""

from typing import Any

from finetune_trainer.data.notes import Note
from finetune_trainer.data.readers.json_values import to_json
from finetune_trainer.data.shapes.chats import Message, split_reasoning

_CONTEXT = {"system": Note.SYSTEM_LOST, "user": Note.TEXT_LOST, "tool": Note.TOOL_RESULTS_LOST}


def in_answer(message: Message, rendered: str) -> set[Note]:
    lost = set()
    reasoning, answer = split_reasoning(message["content"] or "")
    if not _survives(answer, rendered):
        lost.add(Note.TEXT_LOST)
    if not _survives(message.get("reasoning_content", reasoning), rendered):
        lost.add(Note.REASONING_LOST)
    if any(call["function"]["name"] not in rendered for call in message.get("tool_calls", ())):
        lost.add(Note.TOOL_CALLS_LOST)
    return lost


def in_context(messages: list[Message], tools: list[dict[str, Any]] | None, rendered: str) -> set[Note]:
    lost = {_CONTEXT[m["role"]] for m in messages if m["role"] in _CONTEXT and not _survives(m["content"], rendered)}
    if any(str(tool["function"]["name"]) not in rendered for tool in tools or ()):
        lost.add(Note.TOOLS_LOST)
    return lost


def _survives(text: str, rendered: str) -> bool:
    """Templates may trim text, or quote it as JSON."""
    text = text.strip()
    return text in rendered or to_json(text)[1:-1] in rendered
