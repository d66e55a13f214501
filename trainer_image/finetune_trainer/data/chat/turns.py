"""Renders one answer: the prompt that a server would build, followed by what the template writes for the turn."""

import re
from dataclasses import dataclass

from finetune_trainer.data.chat.template import MARK, ChatTemplate, TemplateRefusal
from finetune_trainer.data.chat.token_spans import Spans, common_prefix_length
from finetune_trainer.data.shapes.chats import Chat
from finetune_trainer.data.shapes.loss_marks import UNTRAINED_END, UNTRAINED_START
from finetune_trainer.data.shapes.messages import TEXT_FIELDS, Message

_UNTRAINED = re.compile(f"{UNTRAINED_START}(.*?){UNTRAINED_END}", re.DOTALL)
_LOOKAHEAD_CHARACTERS = 64


@dataclass(slots=True)
class Turn:
    text: str
    start: int
    """The offset at which the generation prompt ends, or at which the finished turn diverges from that prompt."""
    differs_from_prompt: bool = False
    is_history_rewritten: bool = False


def render_turn(before: list[Message], answer: Message, chat: Chat, template: ChatTemplate) -> Turn:
    text = template.render([*before, answer], chat)
    if not before:
        # No server asks for an opening answer, so there is no prompt. The turn starts where its text would.
        marked = template.render([{"role": "assistant", "content": MARK}], chat)
        return Turn(text, common_prefix_length(marked.rpartition(MARK)[0], text))
    prompt = template.render(before, chat, prompt=True)
    if text.startswith(prompt):
        return Turn(text, len(prompt), differs_from_prompt=_joins_newlines(text, len(prompt), answer, template))

    # The two may differ in the history as well: once an answer follows, Mistral's template drops the system prompt and
    # gpt-oss's drops earlier reasoning. So they are compared from the end of the last message that the template writes.
    marked_history = [_with_mark_at_end(message) for message in before]
    _, found, prompt_tail = template.render(marked_history, chat, prompt=True).rpartition(MARK)
    turn_tail = template.render([*marked_history, answer], chat).rpartition(MARK)[2]
    if not (found and prompt.endswith(prompt_tail) and text.endswith(turn_tail)):
        raise TemplateRefusal(
            "the chat template writes it in a way that leaves no clear boundary between its prompt and its answer"
        )
    history = prompt.removesuffix(prompt_tail)
    shared = _before_own_text(common_prefix_length(prompt_tail, turn_tail), turn_tail, answer)
    return Turn(
        history + turn_tail,
        len(history) + shared,
        differs_from_prompt=shared < len(prompt_tail),
        is_history_rewritten=not text.startswith(history),
    )


def trained_spans(turn: Turn, end: int, marked_turn: Turn) -> Spans:
    """Returns the spans of the turn up to `end`, without the parts that `marked_turn` marks as untrained."""
    marked = marked_turn.text[turn.start :]
    unmarked = _UNTRAINED.sub(r"\1", marked)
    # An end token that the template does not write has been added to `turn` alone.
    if not (_UNTRAINED.search(marked) and turn.text.startswith(unmarked, turn.start)):
        raise TemplateRefusal(
            "the chat template changes a part that is marked not to train, so that it cannot be found; "
            "put reasoning in reasoning_content, or leave the whole answer untrained"
        )
    spans: Spans = []
    at = turn.start
    for number, piece in enumerate(_UNTRAINED.split(marked)):
        is_trained = number % 2 == 0
        if is_trained:
            # A space before an untrained word belongs to that word's token.
            spans.append((at, min(at + len(piece.rstrip(" ")), end)))
        at += len(piece)
    spans[-1] = (spans[-1][0], end)
    return [(start, stop) for start, stop in spans if start < stop]


def _joins_newlines(text: str, start: int, answer: Message, template: ChatTemplate) -> bool:
    """Returns whether the prompt's last newline and the turn's first newline merge into a different token.

    Qwen's prompt ends in `<think>\\n`, and a turn without reasoning continues with `\\n`.
    """
    if text[start - 1 : start + 1] != "\n\n" or (answer["content"] or "").startswith("\n"):
        return False
    alone = template.tokenizer.encode("\n")
    return template.tokenizer.encode(text[start - 1 : start + _LOOKAHEAD_CHARACTERS])[: len(alone)] != alone


def _with_mark_at_end(message: Message) -> Message:
    """Appends MARK to the content. An empty answer stays empty, or templates would write its tool calls differently."""
    if message["role"] == "assistant" and not (message["content"] or "").strip():
        return message
    return message | {"content": message["content"] + MARK}


def _before_own_text(shared: int, turn_tail: str, answer: Message) -> int:
    """Moves the end of the shared prefix back to the start of the answer's own text, if it lies inside that text.

    An answer such as `<table>` can begin like the prompt's `<think>`, and must be trained from its first character.
    """
    for name in TEXT_FIELDS:
        text = (answer.get(name) or "").strip()
        found = turn_tail.rfind(text, max(0, shared - len(text) + 1), shared + len(text))
        if text and found >= 0:
            return found
    return shared
