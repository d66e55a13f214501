"""Reads a preference row of any supported shape as two chats, in which only the answers are trained."""

import re
from dataclasses import replace
from typing import Any

from finetune_trainer.data.chat.token_spans import common_prefix_length
from finetune_trainer.data.encoder import ParsedRow
from finetune_trainer.data.row_warnings import RowNotes, RowWarning
from finetune_trainer.data.shapes.chats import Chat, opens_with_question, read_chat
from finetune_trainer.data.shapes.fields import as_list
from finetune_trainer.data.shapes.messages import Message, read_messages
from finetune_trainer.objectives.preference.shapes import LAST_ANSWER_REPLACED

_UP_TO_LAST_SPACE = re.compile(r".*\s", re.DOTALL)


def read_pair(row: ParsedRow) -> tuple[Chat, Chat] | None:
    """Returns the chosen and the rejected chat.

    If the row is not two answers to one prompt, it adds a note that says why and returns None.
    """
    *prompt_column, chosen_column, rejected_column = row.shape.columns
    prompt = row.fields.get(prompt_column[0]) if prompt_column else None
    chosen, rejected = row.fields.get(chosen_column), row.fields.get(rejected_column)
    if row.shape.columns == LAST_ANSWER_REPLACED:
        *prompt, chosen = as_list(chosen, chosen_column) or [None]
    has_own_prompt = prompt not in (None, "") or (bool(prompt_column) and not isinstance(chosen, list))
    if isinstance(prompt, str) and _is_whole_chat(chosen, chosen_column) and _is_whole_chat(rejected, rejected_column):
        # As in TRL, whole chats carry their own prompt. The prompt column is then only a flattened copy.
        row.accounted.append(prompt)
    is_verbatim = not has_own_prompt and isinstance(chosen, str) and isinstance(rejected, str)
    if is_verbatim:
        row.notes.add(RowWarning.NO_PROMPT_COLUMN)
        if chosen == rejected:
            row.notes.add(RowWarning.EQUAL_ANSWERS)
            return None
        prompt, chosen, rejected = _split_texts(str(chosen), str(rejected))
        if not prompt.strip():
            row.notes.add(RowWarning.NO_COMMON_PROMPT)
            return None
        if row.is_lenient:  # The two parts then become a user's turn and an answer.
            prompt, chosen, rejected = prompt.strip(), chosen.lstrip(" "), rejected.lstrip(" ")
        has_own_prompt = True

    def chat(column: str, answer: Any) -> Chat:
        values = {(prompt_column or ["prompt"])[0]: prompt, column: answer} if has_own_prompt else {column: answer}
        shape = replace(row.shape, columns=tuple(values))
        return replace(read_chat(row.fields | values, shape, row.default_system, row.notes), is_verbatim=is_verbatim)

    chats = chat(chosen_column, chosen), chat(rejected_column, rejected)
    prompt_length = _prompt_length(*chats, has_own_prompt=has_own_prompt)
    if isinstance(prompt_length, RowWarning):
        row.notes.add(prompt_length)
        return None
    for own in chats:
        own.messages[:prompt_length] = [message | {"weight": 0} for message in own.messages[:prompt_length]]
    return chats


def _prompt_length(chosen: Chat, rejected: Chat, *, has_own_prompt: bool) -> int | RowWarning:
    """Returns the number of messages in the prompt, or a warning if the chats do not form a pair.

    Without a prompt column, the prompt is the chats' common prefix.
    """
    first, second = ([_without_weight(message) for message in chat.messages] for chat in (chosen, rejected))
    if first == second:
        return RowWarning.EQUAL_ANSWERS
    common = common_prefix_length(first, second)
    for rest in (first[common:], second[common:]):
        roles = [message["role"] for message in rest]
        if "user" in roles or "system" in roles:
            return RowWarning.DIFFERENT_PROMPTS
    if has_own_prompt:
        return max((index + 1 for index, message in enumerate(first) if message["role"] == "user"), default=0)
    return common


def _without_weight(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "weight"}


def _is_whole_chat(value: Any, column: str) -> bool:
    return isinstance(value, list) and opens_with_question(read_messages(value, column, RowNotes()))


def _split_texts(chosen: str, rejected: str) -> tuple[str, str, str]:
    """Returns the texts' common prefix in whole words, and the rest of each.

    A trailing space goes with the rest, because tokenizers attach a space to the next token.
    """
    common = _UP_TO_LAST_SPACE.match(chosen[: common_prefix_length(chosen, rejected)])
    end = len(common[0].rstrip(" ")) if common else 0
    return chosen[:end], chosen[end:], rejected[end:]
