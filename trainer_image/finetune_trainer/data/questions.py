"""Takes a row apart into the prompt that a served model would get and the answer that the row itself gives."""

from dataclasses import dataclass

import numpy as np

from finetune_trainer.data.chat.spans import RenderedChat, render_answer
from finetune_trainer.data.chat.template import split_reasoning, with_image_parts
from finetune_trainer.data.encoder import ParsedRow, RowEncoder
from finetune_trainer.data.examples import IGNORED, TokenSequence
from finetune_trainer.data.images.extraction import IMAGE_MARK
from finetune_trainer.data.shapes.chats import Chat
from finetune_trainer.data.shapes.messages import Message, plain_messages
from finetune_trainer.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class Question:
    prompt_ids: list[int]
    prompt: str | list[Message]
    own_answer: str
    """The row's last answer without its reasoning. Tool calls are in the form that the chat template writes."""
    images: int = 0
    """The number of images in the prompt."""


def question_of(row: ParsedRow, encoder: RowEncoder) -> Question | None:
    """Returns None for a row without a prompt.

    The row is encoded as for training, so that its prompt gets the same repairs. Of a preference pair, only the first
    sequence counts, which is the chosen one.
    """
    assert encoder.tokenizer is not None
    examples = encoder.examples(row)
    if row.rendered_chat is None or row.rendering is None:
        return _from_tokens(examples[-1][0], encoder.tokenizer) if examples else None
    chat, rendered = row.rendered_chat, row.rendering
    # A pair's answer may take several turns, such as a tool call and a reply. Its prompt ends before the first.
    answer = rendered.answers[0 if encoder.sequences_per_example > 1 else -1]
    if answer == 0:
        return None
    ids, images = encoder.prompt_ids(answer, row)
    return Question(
        ids.tolist(),
        _prompt_for_graders(row, chat, _messages_before(answer, chat, rendered)),
        render_answer(rendered, answer, chat, encoder.template) if row.has_own_answer else "",
        images,
    )


def _from_tokens(sequence: TokenSequence, tokenizer: Tokenizer) -> Question | None:
    is_trained = sequence.labels != IGNORED
    starts = np.flatnonzero(is_trained[1:] & ~is_trained[:-1]) + 1
    if not len(starts) or starts[-1] == 1:  # A single untrained token at the start is BOS, and no prompt.
        return None
    start = int(starts[-1])
    prompt = sequence.input_ids[:start].tolist()
    answer = tokenizer.decode(sequence.input_ids[start:][is_trained[start:]].tolist())
    for stop in tokenizer.known_stops:
        answer = answer.partition(stop)[0]
    return Question(prompt, tokenizer.decode(prompt), split_reasoning(answer)[1])


def _messages_before(answer: int, chat: Chat, rendered: RenderedChat) -> list[Message]:
    """Returns the row's own messages before an answer, or the repaired ones if it was joined or split.

    Other repairs change only what precedes the answer, so the two lists line up when they are counted from the end.
    """
    own, repaired = chat.messages[: answer - len(rendered.messages)], rendered.messages[:answer]
    return own if own and own[-1]["role"] == repaired[-1]["role"] else repaired


def _prompt_for_graders(row: ParsedRow, chat: Chat, messages: list[Message]) -> str | list[Message]:
    turns = [message for message in messages if message["role"] != "system"]
    first_column = row.fields.get(row.shape.columns[0])
    is_text = not row.shape.is_whole_chat and not isinstance(first_column, list | dict | None)
    if is_text and len(turns) == 1:
        return str(turns[0]["content"]).replace(IMAGE_MARK, "")
    plain = plain_messages(messages)
    return [with_image_parts(message) for message in plain] if chat.has_images else plain
