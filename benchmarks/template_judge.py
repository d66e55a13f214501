"""Judges what `finetune check` would train of a chat, with transformers' renderer and none of the trainer's code.

Every part of a chat must hold a word of its own, such as `answerbZz`, by which the part is found again.
"""

import json
import re
from itertools import product

from transformers.utils.chat_template_utils import render_jinja_template

_WARNING_FOR = {
    "answer": "drops or changes the text",
    "thought": "drops the reasoning",
    "function": "drops tool calls",
    "argument": "drops tool calls|drops or changes arguments",
    "system": "drops the system prompt",
    "question": "drops or changes the text",
    "result": "drops tool results",
}
_WORD = re.compile(f"(?:{'|'.join(_WARNING_FOR)})[a-z]?Zz")


def words(value):
    return _WORD.findall(json.dumps(value))


def faults(tokenizer, stops, row, report):
    """What is wrong with the report's examples and is not named in its warnings."""
    warnings = "\n".join(report["warnings"])
    messages = _as_repaired(row["messages"], warnings)
    turns = [
        ("".join(earlier["text"] for earlier in sample[:place]), stretch["text"])
        for sample in report["samples"]
        for place, stretch in enumerate(sample)
        if stretch["trained"]
    ]
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    judged = set()
    for index in answers:
        # The answers of a chat may call the same function, so an answer is known by its other words.
        own = {word for word in words(messages[index]) if not word.startswith("function")}
        matching = [turn for turn in turns if own & set(words(turn[1]))]
        if len(matching) > 1:
            yield f"answer {index} is trained {len(matching)} times"
        before, span = matching[0] if matching else ("", "")
        yield from _unnamed_losses(words(messages[index]), words(span), warnings)
        if matching:
            judged.add(matching[0])
            context = [message for message in messages[:index] if message["role"] != "assistant"]
            yield from _unnamed_losses(words(context), words(before), warnings)
            yield from _misplaced_stops(span, stops)
            yield from _departures(tokenizer, stops, messages[: index + 1], row.get("tools"), before, span, warnings)
    for _, span in set(turns) - judged:
        yield f"a span belongs to no answer: {span!r}"


def _unnamed_losses(wanted, found, warnings):
    for word in set(wanted):
        kind = next(kind for kind in _WARNING_FOR if word.startswith(kind))
        if found.count(word) < wanted.count(word) and not re.search(_WARNING_FOR[kind], warnings):
            yield f"{word} is lost"


def _misplaced_stops(span, stops):
    inside = next((span.removesuffix(stop) for stop in stops if span.endswith(stop)), None)
    if inside is None:
        yield f"no stop token ends {span!r}"
    elif any(stop in inside for stop in stops):
        yield f"a stop token is inside {span!r}"


def _departures(tokenizer, stops, messages, tools, before, span, warnings):
    """The context must be a server's prompt, and from the last question or result on, the template's own turn."""
    last_words = [word for word in words(before) if word.startswith(("question", "result"))]
    ending = (before + span).rpartition(last_words[-1])[2] if last_words else before + span
    without_stop = re.sub(f"({'|'.join(map(re.escape, stops))})$", "", ending)
    for prompt, finished in _renderings(tokenizer, messages, tools):
        is_prompt = prompt.startswith(before)
        is_named = prompt.rstrip(" ") == before.rstrip(" ") or "generation prompt differs" in warnings
        if is_prompt and is_named and (ending in finished or finished.endswith(without_stop)):
            return
    yield f"not the template's own text: {before[-120:]!r} then {span!r}"


def _renderings(tokenizer, messages, tools):
    """A prompt and its finished turn, for each way of spelling the messages that the template accepts."""

    def render(chat, *, is_prompt):
        # `apply_chat_template` would drop a content of None, which some templates need before they write calls.
        options = {"chat_template": tokenizer.chat_template, "add_generation_prompt": is_prompt}
        return render_jinja_template([chat], tools, **options, **tokenizer.special_tokens_map)[0][0]

    for spelling in product((False, True), repeat=3):
        spelled = [_spelled(message, *spelling) for message in messages]
        try:
            yield render(spelled[:-1], is_prompt=True), render(spelled, is_prompt=False)
        except Exception:  # A template refuses a spelling with any kind of error.
            continue


def _spelled(message, arguments_as_text, content_as_null, content_as_parts):
    message = json.loads(json.dumps(message))
    for call in message.get("tool_calls", ()) if arguments_as_text else ():
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    if "reasoning_content" in message:
        message["thinking"] = message["reasoning"] = message["reasoning_content"]
    if content_as_parts:
        message["content"] = [{"type": "text", "text": message["content"]}]
    elif content_as_null:
        message["content"] = message["content"] or None
    return message


def _as_repaired(messages, warnings):
    """The chat with the changes that the warnings announce."""
    if "no system role" in warnings:
        system, question, *rest = messages
        return [question | {"content": f"{system['content']}\n\n{question['content']}"}, *rest]
    if "one tool call a turn" in warnings:
        question, calling, *results, answer = messages
        calls = [calling | {"tool_calls": [call]} for call in calling["tool_calls"]]
        return [question, *(message for pair in zip(calls, results, strict=True) for message in pair), answer]
    return messages
