"""Finds the trained text of a chat: for each answer, what the template adds to the prompt that a server would build."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from finetune_trainer.data.chat.template import MARK, ChatTemplate, TemplateRefusal
from finetune_trainer.data.chat.token_spans import shared_length
from finetune_trainer.data.readers.json_values import to_json
from finetune_trainer.data.row_warnings import RowWarning
from finetune_trainer.data.shapes.chats import Chat, Message, split_reasoning

_LOST_BY_ROLE = {"system": RowWarning.SYSTEM_LOST, "user": RowWarning.TEXT_LOST, "tool": RowWarning.TOOL_RESULTS_LOST}


@dataclass(slots=True)
class Passage:
    """The text of one example."""

    text: str
    spans: list[tuple[int, int]]
    """The trained characters, each range including its end token."""


@dataclass(slots=True)
class RenderedChat:
    passages: list[Passage] = field(default_factory=list)
    notes: set[RowWarning] = field(default_factory=set)
    end_tokens: set[str] = field(default_factory=set)


def render_chat(chat: Chat, template: ChatTemplate) -> RenderedChat:
    """The chat as given or, where the template refuses that, with the fewest repairs that it accepts."""
    remaining_repairs = iter(_REPAIRS)
    messages = chat.messages
    applied: set[RowWarning] = set()
    while True:
        try:
            rendered = _render([template.adapt(message) for message in messages], chat, template)
        except TemplateRefusal:
            for repair, warning in remaining_repairs:
                repaired = repair(messages)
                if repaired != messages:
                    messages = repaired
                    applied.add(warning)
                    break
            else:
                raise  # No repair is left that changes anything.
        else:
            rendered.notes |= applied
            return rendered


def _render(messages: list[Message], chat: Chat, template: ChatTemplate) -> RenderedChat:
    result = RenderedChat()
    last_answer = None
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or message.get("weight") == 0:
            continue
        if not _has_content(message):
            result.notes.add(RowWarning.EMPTY_ANSWER)
            continue
        text, start = _render_turn(messages[: index + 1], chat, template, result.notes)
        lost = _lost_from_answer(message, text[start:])
        result.notes |= lost
        if RowWarning.TOOL_CALLS_LOST in lost and not (message["content"] or "").strip():
            continue
        text, end, token = _end_turn(text, start, "tool_calls" in message, template, result.notes)
        result.end_tokens.add(token)
        _add_turn(result.passages, text, start, end)
        last_answer = index
    if last_answer is not None:
        result.notes |= _lost_from_context(messages[:last_answer], chat.tools, result.passages[-1].text)
        if any(message["role"] == "user" and not message["content"].strip() for message in messages[:last_answer]):
            result.notes.add(RowWarning.EMPTY_PROMPT)
        if messages[-1]["role"] != "assistant":
            result.notes.add(RowWarning.TRAILING_TURNS)
        if len(result.passages) > 1:
            result.notes.add(RowWarning.CHAT_SPLIT)
    return result


def _has_content(message: Message) -> bool:
    return bool((message["content"] or "").strip() or message.keys() & {"tool_calls", "reasoning_content"})


def _render_turn(
    messages: list[Message], chat: Chat, template: ChatTemplate, notes: set[RowWarning]
) -> tuple[str, int]:
    """The text up to and including the last message, and the position at which the model would start to generate."""
    before = messages[:-1]
    text = template.render(messages, chat)
    prompt = template.render(before, chat, prompt=True) if before else None
    if prompt is not None and text.startswith(prompt):
        return text, len(prompt)
    # The prompt is no prefix of the text, so a marker in place of the answer shows where the answer starts.
    marked = template.render([*before, {"role": "assistant", "content": MARK}], chat)
    start = shared_length(marked.rpartition(MARK)[0], text)
    if prompt is None:
        return text, start
    if prompt.startswith(text[:start].rstrip()):
        notes.add(RowWarning.PROMPT_DIFFERS)
        return text, start
    # The template rewrites earlier turns once an answer follows: Mistral's drops the system prompt, for example.
    # The answer is then trained after the prompt that a server would send.
    if prompt == prompt.rstrip():
        start = len(text[:start].rstrip())
    return prompt + text[start:], len(prompt)


def _end_turn(
    text: str, start: int, has_calls: bool, template: ChatTemplate, notes: set[RowWarning]
) -> tuple[str, int, str]:
    """Adds an end token if the template wrote none. Returns the text, the position after that token, and the token."""
    turn_end = template.turn_end
    if turn_end.after is not None:
        body = text.removesuffix(turn_end.after)
        if body.endswith(turn_end.token):
            if text.count(turn_end.token, start) > 1:
                notes.add(RowWarning.END_TOKEN_IN_ANSWER)
            return text, len(body), turn_end.token
        # A tool call can have an end token of its own.
        added = template.tokenizer.added_in(text[start:])
        if added and text.rstrip().endswith(added[-1]):
            return text, text.rindex(added[-1]) + len(added[-1]), added[-1]
    token = template.call_end_token if has_calls else turn_end.token
    if token == template.tokenizer.stock.eos_token:
        notes.add(RowWarning.END_TOKEN_ADDED)
    return text + token, len(text) + len(token), token


def _add_turn(passages: list[Passage], text: str, start: int, end: int) -> None:
    """Turns share an example as long as the template leaves the earlier ones as the model wrote them."""
    if passages:
        previous = passages[-1]
        trained_end = previous.spans[-1][1]
        if start >= trained_end and text.startswith(previous.text[:trained_end]):
            passages[-1] = Passage(text, [*previous.spans, (start, end)])
            return
    passages.append(Passage(text, [(start, end)]))


def _lost_from_answer(message: Message, rendered: str) -> set[RowWarning]:
    """Which parts of an answer the template left out."""
    lost = set()
    reasoning, answer = split_reasoning(message["content"] or "")
    if not _is_rendered(answer, rendered):
        lost.add(RowWarning.TEXT_LOST)
    if not _is_rendered(message.get("reasoning_content", reasoning), rendered):
        lost.add(RowWarning.REASONING_LOST)
    if any(call["function"]["name"] not in rendered for call in message.get("tool_calls", ())):
        lost.add(RowWarning.TOOL_CALLS_LOST)
    return lost


def _lost_from_context(messages: list[Message], tools: list[dict[str, Any]] | None, rendered: str) -> set[RowWarning]:
    """Which of the other messages, or the tools, the template left out."""
    lost = set()
    for message in messages:
        if message["role"] != "assistant" and not _is_rendered(message["content"], rendered):
            lost.add(_LOST_BY_ROLE[message["role"]])
    if any(str(tool["function"]["name"]) not in rendered for tool in tools or ()):
        lost.add(RowWarning.TOOLS_LOST)
    return lost


def _is_rendered(text: str, rendered: str) -> bool:
    """Templates may trim text, or quote it as JSON."""
    text = text.strip()
    return text in rendered or to_json(text)[1:-1] in rendered


def _join_repeated_roles(messages: list[Message]) -> list[Message]:
    joined: list[Message] = []
    for message in messages:
        if joined and message["role"] != "tool" and _all_but_content(joined[-1]) == _all_but_content(message):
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
    return _join_repeated_roles([m | {"role": "user"} if m["role"] == "system" else m for m in messages])


_REPAIRS: tuple[tuple[Callable[[list[Message]], list[Message]], RowWarning], ...] = (
    (_join_repeated_roles, RowWarning.ROLES_JOINED),
    (_drop_opening_answer, RowWarning.OPENING_DROPPED),
    (_fold_system_into_user, RowWarning.SYSTEM_FOLDED),
)
"""Changes that make a chat fit a strict template. They are tried in this order, and only after it has refused."""
