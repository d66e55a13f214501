"""Turns a row into a prompt, for a job that samples the answers."""

from dataclasses import replace

import numpy as np

from finetune_trainer.data.encoder import ParsedRow, RowEncoder
from finetune_trainer.data.examples import IGNORED, Example, TokenSequence
from finetune_trainer.data.readers.rows import BadRow
from finetune_trainer.data.row_warnings import RowWarning
from finetune_trainer.data.shapes.chats import Chat
from finetune_trainer.data.shapes.fields import UnsupportedData
from finetune_trainer.data.shapes.messages import Message
from finetune_trainer.data.shapes.prompts import PromptShapes

_STAND_IN = "Yes."


class PromptEncoder(RowEncoder):
    """A prompt is rendered together with an answer, so that it is repaired and accounted for like a trained chat.

    The answer also shows with which token the template ends one. A row that has no answer gets a stand-in.
    """

    shapes = PromptShapes()
    text_by_line = True
    takes_images = True
    stores_prompts = True

    def examples(self, row: ParsedRow) -> list[Example]:
        answers = self.render(_with_one_answer(row), row).answers
        row.notes.pop(RowWarning.PROMPT_DIFFERS, None)  # Sampled answers always follow the generation prompt.
        if not answers:
            return []
        ids, _ = self.prompt_ids(answers[-1], row)
        if len(ids) >= self.max_length:  # The end of a prompt asks for the answer, so it is never truncated.
            row.notes.add(RowWarning.ANSWER_BEYOND_MAX_LENGTH if self.truncates else RowWarning.BEYOND_CONTEXT)
            return []
        return [(TokenSequence(ids, np.full_like(ids, IGNORED)),)]


def _with_one_answer(row: ParsedRow) -> Chat:
    chat = replace(row, given_answer=None).chat()
    messages: list[Message] = [
        message | {"weight": 0} if message["role"] == "assistant" else message for message in chat.messages
    ]
    answer = None
    if messages and messages[-1]["role"] == "assistant":
        if row.shape.name == "prompt":
            raise UnsupportedData(
                "its prompt ends with the assistant's turn. If that is the expected answer, set spec.dataset.columns "
                f"to {{messages: {row.shape.columns[0]}}}. If it is the start of an answer, remove it"
            )
        answer = {key: value for key, value in messages.pop().items() if key != "weight"}
    if not any(message["role"] != "system" and message["content"].strip() for message in messages):
        raise BadRow("it has no prompt to answer")
    if answer is None or not (answer["content"].strip() or "tool_calls" in answer):
        answer, row.has_own_answer = {"role": "assistant", "content": _STAND_IN}, False
    return replace(chat, messages=[*messages, answer])
