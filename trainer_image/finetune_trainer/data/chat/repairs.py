"""Changes that make a chat fit a template. Each is reported with a warning."""

import hashlib
from collections.abc import Callable, Iterator
from itertools import combinations, takewhile

from finetune_trainer.data.chat.template import ChatTemplate
from finetune_trainer.data.readers.json_values import parse_json, to_json
from finetune_trainer.data.row_warnings import RowNotes, RowWarning
from finetune_trainer.data.shapes.messages import MARKED, TEXT_FIELDS, Message

_ID_LENGTH = 9
"""Mistral's templates demand nine letters or digits, and others take any id."""


def fit_to_template(messages: list[Message], template: ChatTemplate, notes: RowNotes) -> list[Message]:
    """Repairs what the template would render incorrectly without raising an error."""
    messages = [_without_stop_tokens(m, template, notes) if m["role"] == "assistant" else m for m in messages]
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    if len(calls) > 1 and template.takes_one_call_a_turn and (split := _split_calls(messages)) != messages:
        messages = split
        notes.add(RowWarning.CALLS_SPLIT)
    lacks_ids = any("id" not in call for call in calls)
    lacks_ids |= any(message["role"] == "tool" and "tool_call_id" not in message for message in messages)
    if calls and lacks_ids and template.reads_call_ids:
        messages = _write_call_ids(messages)
        notes.add(RowWarning.CALL_IDS_WRITTEN)
    return messages


def repaired_versions(messages: list[Message]) -> Iterator[tuple[list[Message], tuple[RowWarning, ...]]]:
    """Yields the chat as given, and then versions with more and more repairs, for a template that refuses it."""
    yield messages, ()
    for count in range(1, len(_AFTER_REFUSAL) + 1):
        for warnings in combinations(_AFTER_REFUSAL, count):
            versions = [messages]
            for warning in warnings:
                versions.append(_AFTER_REFUSAL[warning](versions[-1]))
                if versions[-1] == versions[-2]:
                    break  # This repair changes nothing, so the same version has been tried already.
            else:
                yield versions[-1], warnings


def _without_stop_tokens(answer: Message, template: ChatTemplate, notes: RowNotes) -> Message:
    def cleaned(text: str) -> str:
        if first := template.stops.search(text):
            text_after = template.stops.sub("", text[first.end() :]).strip()
            warning = RowWarning.STOP_TOKEN_INSIDE if text_after else RowWarning.STOP_TOKEN_DOUBLED
            notes.add(warning, *template.stops.findall(text))
        return template.stops.sub("", text)

    def cleaned_call(call: Message) -> Message:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else to_json(arguments)
        if not template.stops.search(text):
            return call
        return call | {"function": call["function"] | {"arguments": parse_json(cleaned(text))}}

    if answer.get("weight") == 0:
        return answer
    answer = answer | {name: cleaned(answer[name]) for name in TEXT_FIELDS if name in answer}
    if MARKED in answer:
        answer[MARKED] = {name: cleaned(text) for name, text in answer[MARKED].items()}
    if "tool_calls" in answer:
        answer["tool_calls"] = list(map(cleaned_call, answer["tool_calls"]))
    return answer


def _results_of(messages: list[Message], index: int) -> list[Message]:
    return list(takewhile(lambda message: message["role"] == "tool", messages[index + 1 :]))


def _call_of_each_result(calls: list[Message], results: list[Message]) -> list[int | None]:
    """Returns the index of the call that each tool result answers, or None if no call is left for it.

    Results are matched by id first, and the rest by name and order.
    """
    ids = [call.get("id") for call in calls]
    if len(set(ids)) < len(ids):
        ids = []  # Some data gives every call the same id, or none.
    matches = [ids.index(r["tool_call_id"]) if r.get("tool_call_id", "") in ids else None for r in results]
    waiting = [number for number in range(len(calls)) if number not in matches]
    for place, result in enumerate(results):
        if matches[place] is None and waiting:
            named = (number for number in waiting if calls[number]["function"]["name"] == result.get("name"))
            matches[place] = number = next(named, waiting[0])
            waiting.remove(number)
    return matches


def _split_calls(messages: list[Message]) -> list[Message]:
    """Gives each of several calls a turn of its own, if each has a result to put after it."""
    split: list[Message] = []
    index = 0
    while index < len(messages):
        message = messages[index]
        calls = message.get("tool_calls", [])
        results = _results_of(messages, index) if len(calls) > 1 else []
        result_of = dict(zip(_call_of_each_result(calls, results), results, strict=True))
        if not results or len(results) != len(calls) or result_of.keys() != set(range(len(calls))):
            split.append(message)
            index += 1
            continue
        later = {"role": "assistant", "content": ""} | {key: message[key] for key in ("weight",) if key in message}
        for number, call in enumerate(calls):
            split += [(later if number else message) | {"tool_calls": [call]}, result_of[number]]
        index += 1 + len(results)
    return split


def _write_call_ids(messages: list[Message]) -> list[Message]:
    """Gives new ids to tool calls and their results.

    The ids are hashes of the calls, so they are deterministic but vary too much for a model to memorize one.
    """
    written = list(messages)
    for index, message in enumerate(messages):
        if not (calls := message.get("tool_calls")):
            continue
        seeds = (to_json([index, number, call]).encode(errors="replace") for number, call in enumerate(calls))
        ids = [hashlib.sha256(seed).hexdigest()[:_ID_LENGTH] for seed in seeds]
        written[index] = message | {"tool_calls": [call | {"id": new} for call, new in zip(calls, ids, strict=True)]}
        for place, number in enumerate(_call_of_each_result(calls, _results_of(messages, index)), start=index + 1):
            if number is not None:
                written[place] = messages[place] | {"tool_call_id": ids[number]}
    return written


def _join_repeated_roles(messages: list[Message]) -> list[Message]:
    joined: list[Message] = []
    for message in messages:
        is_plain = message["role"] != "tool" and not message.keys() & {MARKED, "tool_calls"}
        if joined and is_plain and _all_but_content(joined[-1]) == _all_but_content(message):
            joined[-1] = message | {"content": f"{joined[-1]['content']}\n\n{message['content']}"}
        else:
            joined.append(message)
    return joined


def _all_but_content(message: Message) -> Message:
    return message | {"content": None}


def _drop_opening_answer(messages: list[Message]) -> list[Message]:
    first = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
    return [message for message in messages[:first] if message["role"] == "system"] + messages[first:]


def _fold_system_into_user(messages: list[Message]) -> list[Message]:
    if not any(message["role"] == "system" for message in messages):
        return messages
    return _join_repeated_roles([m | {"role": "user"} if m["role"] == "system" else m for m in messages])


_AFTER_REFUSAL: dict[RowWarning, Callable[[list[Message]], list[Message]]] = {
    RowWarning.CALL_IDS_WRITTEN: _write_call_ids,
    RowWarning.ROLES_JOINED: _join_repeated_roles,
    RowWarning.OPENING_DROPPED: _drop_opening_answer,
    RowWarning.SYSTEM_FOLDED: _fold_system_into_user,
}
