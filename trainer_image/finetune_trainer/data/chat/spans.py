"""Finds the trained text of a chat: for each answer, what the template adds to the prompt that a server would build."""

from dataclasses import dataclass, field

from finetune_trainer.data.chat import lost_content
from finetune_trainer.data.chat.repairs import REPAIRS
from finetune_trainer.data.chat.template import MARK, ChatTemplate, TemplateRefusal
from finetune_trainer.data.chat.token_spans import shared_length
from finetune_trainer.data.notes import Note
from finetune_trainer.data.shapes.chats import Chat, Message


@dataclass(slots=True)
class Passage:
    """The text of one example."""

    text: str
    spans: list[tuple[int, int]]
    """The trained characters, each up to and with its end token."""


@dataclass(slots=True)
class RenderedChat:
    passages: list[Passage] = field(default_factory=list)
    notes: set[Note] = field(default_factory=set)
    end_tokens: set[str] = field(default_factory=set)


def render_chat(chat: Chat, template: ChatTemplate) -> RenderedChat:
    """The chat as given or, where the template refuses that, with the fewest repairs that it accepts."""
    repairs = iter(REPAIRS)
    messages = chat.messages
    made: set[Note] = set()
    while True:
        try:
            rendered = _render([template.adapt(message) for message in messages], chat, template)
        except TemplateRefusal:
            for repair, note in repairs:
                if (repaired := repair(messages)) != messages:
                    messages = repaired
                    made.add(note)
                    break
            else:
                raise
        else:
            rendered.notes |= made
            return rendered


def _render(messages: list[Message], chat: Chat, template: ChatTemplate) -> RenderedChat:
    result = RenderedChat()
    last = None
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or message.get("weight") == 0:
            continue
        if not _says_something(message):
            result.notes.add(Note.EMPTY_ANSWER)
            continue
        text, start = _turn(messages[: index + 1], chat, template, result.notes)
        lost = lost_content.in_answer(message, text[start:])
        result.notes |= lost
        if Note.TOOL_CALLS_LOST in lost and not (message["content"] or "").strip():
            continue
        text, end, token = _close(text, start, "tool_calls" in message, template, result.notes)
        result.end_tokens.add(token)
        _add_turn(result.passages, text, start, end)
        last = index
    if last is not None:
        result.notes |= lost_content.in_context(messages[:last], chat.tools, result.passages[-1].text)
        if any(message["role"] == "user" and not message["content"].strip() for message in messages[:last]):
            result.notes.add(Note.EMPTY_PROMPT)
        if messages[-1]["role"] != "assistant":
            result.notes.add(Note.TRAILING_TURNS)
        if len(result.passages) > 1:
            result.notes.add(Note.CHAT_SPLIT)
    return result


def _says_something(message: Message) -> bool:
    return bool((message["content"] or "").strip() or message.keys() & {"tool_calls", "reasoning_content"})


def _turn(messages: list[Message], chat: Chat, template: ChatTemplate, notes: set[Note]) -> tuple[str, int]:
    """The text up to and with the last message, and where the model's own writing starts in it."""
    before = messages[:-1]
    text = template.render(messages, chat)
    prompt = template.render(before, chat, prompt=True) if before else None
    if prompt is not None and text.startswith(prompt):
        return text, len(prompt)
    marked = template.render([*before, {"role": "assistant", "content": MARK}], chat)
    start = shared_length(marked.rpartition(MARK)[0], text)
    if prompt is None:
        return text, start
    if prompt.startswith(text[:start].rstrip()):
        notes.add(Note.PROMPT_DIFFERS)
        return text, start
    # The template changes earlier turns once an answer follows, as Mistral's drops the system prompt.
    if prompt == prompt.rstrip():
        start = len(text[:start].rstrip())
    return prompt + text[start:], len(prompt)


def _close(text: str, start: int, calls: bool, template: ChatTemplate, notes: set[Note]) -> tuple[str, int, str]:
    """The text with an end token for certain, where that token ends, and the token."""
    turn_end = template.turn_end
    if turn_end.after is not None:
        body = text.removesuffix(turn_end.after)
        if body.endswith(turn_end.token):
            if text.count(turn_end.token, start) > 1:
                notes.add(Note.END_TOKEN_IN_ANSWER)
            return text, len(body), turn_end.token
        # A tool call can have an end token of its own.
        for token in template.tokenizer.added_in(text[start:])[-1:]:
            if text.rstrip().endswith(token):
                return text, text.rindex(token) + len(token), token
    token = template.call_end_token if calls else turn_end.token
    if token == template.tokenizer.stock.eos_token:
        notes.add(Note.END_TOKEN_ADDED)
    return text + token, len(text) + len(token), token


def _add_turn(passages: list[Passage], text: str, start: int, end: int) -> None:
    """Turns share an example as long as the template leaves the earlier ones as the model wrote them."""
    if passages:
        previous = passages[-1]
        settled = previous.spans[-1][1]
        if start >= settled and text.startswith(previous.text[:settled]):
            passages[-1] = Passage(text, [*previous.spans, (start, end)])
            return
    passages.append(Passage(text, [(start, end)]))
