"""Checks that every part of a chat is in what the template wrote, and names those that are not."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from finetune_trainer.data.chat.template import ChatTemplate, split_reasoning
from finetune_trainer.data.images.extraction import IMAGE_MARK
from finetune_trainer.data.readers.json_values import parse_json, to_json
from finetune_trainer.data.row_warnings import RowNotes, RowWarning
from finetune_trainer.data.shapes.chats import Chat
from finetune_trainer.data.shapes.messages import TEXT_FIELDS, Message

_LOST_BY_ROLE = {"system": RowWarning.SYSTEM_LOST, "user": RowWarning.TEXT_LOST, "tool": RowWarning.TOOL_RESULTS_LOST}
_TEXT_CHANGED = {RowWarning.TEXT_LOST, RowWarning.STOP_TOKEN_INSIDE}
_CALLS_CHANGED = {RowWarning.TOOL_CALLS_LOST, RowWarning.ARGUMENTS_LOST, RowWarning.STOP_TOKEN_INSIDE}
_WORD = re.compile("[A-Za-z0-9]+")
_ANY_WORD = re.compile(r"\w+")
_MARKUP = re.compile(rf"<[^<>\s]{{1,40}}>|\[/?[A-Z_]+\]|/(no_?)?think\b|{IMAGE_MARK}\d*{IMAGE_MARK}")


def lost_from_answer(answer: Message, written: str) -> set[RowWarning]:
    lost = set()
    inline_reasoning, text = split_reasoning(answer["content"] or "")
    if not is_written(text, written):
        lost.add(RowWarning.TEXT_LOST)
    if not (is_written(inline_reasoning, written) and is_written(answer.get("reasoning_content", ""), written)):
        lost.add(RowWarning.REASONING_LOST)
    for function in (call["function"] for call in answer.get("tool_calls", ())):
        if not is_written(function["name"], written):
            lost.add(RowWarning.TOOL_CALLS_LOST)
        elif not _has_arguments(function["arguments"], written):
            lost.add(RowWarning.ARGUMENTS_LOST)
    return lost


def has_several_parts(answer: Message) -> bool:
    return bool(answer.keys() & {"tool_calls", "reasoning_content"}) or "</think>" in answer["content"]


def with_distinct_parts(answer: Message) -> Message:
    """Returns the answer with each part replaced by a unique word.

    This way, no part can be found by accident inside another part or in a header.
    """
    distinct = dict(answer)
    inline_reasoning, text = split_reasoning(answer["content"] or "")
    if text.strip():
        distinct["content"] = "Zq7text"
    if inline_reasoning.strip():
        distinct["content"] = "<think>Zq7thought</think>" + ("Zq7text" if text.strip() else "")
    if "reasoning_content" in answer:
        distinct["reasoning_content"] = "Zq7reasoning"
    if "tool_calls" in answer:
        distinct["tool_calls"] = [_distinct_call(call, number) for number, call in enumerate(answer["tool_calls"])]
    return distinct


def note_lost_context(history: list[Message], chat: Chat, text: str, template: ChatTemplate, notes: RowNotes) -> None:
    """Adds a warning for each earlier message or tool definition that is missing from the rendered `text`.

    The results of probing the template count too, because a short text or a tool's name may occur elsewhere in the
    chat.
    """
    for message in history:
        role = message["role"]
        if message.get("weight") == 0 and role == "assistant":
            # Templates deliberately drop the reasoning of earlier turns, including any text beside a tool call.
            lost = lost_from_answer(message, text) - {RowWarning.REASONING_LOST}
            if "tool_calls" in message:
                lost = {RowWarning.TOOL_CALLS_LOST} if template.drops_calls else lost - {RowWarning.TEXT_LOST}
            for warning in lost:
                notes.add(warning)
        elif role != "assistant" and message["content"].strip():
            is_dropped = role != "user" and role in template.dropped_roles
            if is_dropped or not is_written(message["content"], text):
                notes.add(_LOST_BY_ROLE[role])
    # Some datasets list the tools in the system prompt as well, so that any template shows them.
    system = "".join(message["content"] for message in history if message["role"] == "system") if chat.tools else ""
    for function in (tool["function"] for tool in chat.tools or ()):
        is_listed = template.writes_tools and str(function["name"]) in text
        if not (is_listed or all(is_written(part, system) for part in texts_of(function))):
            notes.add(RowWarning.TOOLS_LOST)


def known_omissions(messages: list[Message], notes: RowNotes) -> Iterator[str]:
    """Yields the texts that the template may have left out, either by design or as reported in `notes`."""
    has_question = False
    for message in messages:
        role, content = message["role"], message["content"]
        has_question |= role == "user"
        if RowWarning.OPENING_DROPPED in notes and not has_question:
            yield from texts_of(message)
        elif role != "assistant":
            if _LOST_BY_ROLE[role] in notes:
                yield content
        else:
            is_context = message.get("weight") == 0
            if is_context or RowWarning.REASONING_LOST in notes:
                yield from (split_reasoning(content)[0], message.get("reasoning_content", ""))
            if (is_context and "tool_calls" in message) or notes.keys() & _TEXT_CHANGED:
                yield content
            if notes.keys() & _CALLS_CHANGED:
                yield from texts_of(message.get("tool_calls"))


def texts_of(value: Any) -> Iterator[str]:
    """Yields every string in a message, or in any other nested value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_of(item)


def note_unwritten_names(messages: list[Message], template: ChatTemplate, notes: RowNotes) -> None:
    if (
        any("name" in message and message["role"] != "tool" for message in messages)
        and not template.writes_speaker_names
    ):
        notes.add(RowWarning.FIELDS_UNUSED, "name")


def note_control_tokens(messages: list[Message], chat: Chat, template: ChatTemplate, notes: RowNotes) -> None:
    texts = [message[name] for message in messages for name in (*TEXT_FIELDS, "input") if message.get(name)]
    texts += [to_json(message["tool_calls"]) for message in messages if "tool_calls" in message]
    if chat.tools:
        texts.append(to_json(chat.tools))
    for text in texts:
        if found := template.control_tokens.findall(text):
            notes.add(RowWarning.CONTROL_TOKENS, *found)


def _distinct_call(call: Message, number: int) -> Message:
    given = call["function"]["arguments"]
    names = parse_json(given) if isinstance(given, str) else given
    arguments = {name: f"Zq7value{number}x{place}x" for place, name in enumerate(names)}
    function = {"name": f"Zq7call{number}x", "arguments": to_json(arguments) if isinstance(given, str) else arguments}
    return call | {"function": function}


def is_written(text: str, written: str) -> bool:
    """Returns whether `text` appears in the template's output `written`.

    Templates trim text, quote it as JSON and act on tags in it, so without an exact match only its words are looked
    for.
    """
    if text.strip() in written:
        return True
    words = set(_ANY_WORD.findall(without_markup(text)))
    return all(word in written for word in words - _words_of(written))


def without_markup(text: str) -> str:
    """Removes the tags that a template or a tokenizer may act on, and the image marks."""
    return _MARKUP.sub(" ", text)


@lru_cache(maxsize=1)
def _words_of(written: str) -> set[str]:
    return set(_ANY_WORD.findall(written))


def _has_arguments(arguments: Any, written: str) -> bool:
    """Templates write arguments as JSON, XML or Python, with their own escapes, so only the words are compared."""
    if (arguments if isinstance(arguments, str) else to_json(arguments)) in written:
        return True
    values = _keys_and_values(parse_json(arguments) if isinstance(arguments, str) else arguments)
    return all(_has_words_in_order(value, written) for value in values)


def _keys_and_values(value: Any) -> Iterator[str]:
    """Booleans and nulls are left out, since each language spells them in its own way."""
    if isinstance(value, dict):
        yield from value
        yield from _keys_and_values(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _keys_and_values(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _has_words_in_order(value: str, written: str) -> bool:
    at = 0
    for word in _WORD.finditer(value):
        at = written.find(word[0], at)
        if at < 0:
            return False
        at += len(word[0])
    return True
