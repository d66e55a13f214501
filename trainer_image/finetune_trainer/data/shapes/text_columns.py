"""Parses columns whose strings encode messages. A string stays text unless most of its column is in such a format."""

import re
from collections.abc import Sequence
from enum import Enum
from typing import Any

from finetune_trainer.data.readers.rows import BadRow
from finetune_trainer.data.shapes.detect import RowShape
from finetune_trainer.data.shapes.fields import RowFields, from_cell
from finetune_trainer.data.shapes.messages import Message

_OPENS_TRANSCRIPT = re.compile(r"\s*Human:")
_SPEAKER = re.compile(r"(?:\A\s*|\r?\n\r?\n)(Human|Assistant):")
_ROLES = {"Human": "user", "Assistant": "assistant"}
_SPEAKERS = ("system", "developer", "user", "human", "assistant", "gpt", "model")
_BODY = frozenset({"content", "value", "parts", "tool_calls"})
_OPENS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")


class MessageFormat(Enum):
    MESSAGES = "messages, as JSON or as Python prints them"
    TRANSCRIPT = "transcripts with Human: and Assistant:"


def message_columns(first_rows: Sequence[RowFields], shape: RowShape, *, is_table: bool) -> dict[str, MessageFormat]:
    """Returns the prompt and answer columns whose strings encode messages, each with its format."""
    if not shape.is_chat or shape.is_whole_chat:
        return {}
    is_pair = shape.name == "pairs"
    answers = shape.columns[-2:] if is_pair else shape.columns[1:]
    cells = {name: [row[name] for row in first_rows if row.get(name) not in (None, "")] for name in shape.columns}
    found = {name: cell_format for name in shape.columns if (cell_format := _format_of_column(cells[name]))}
    if not is_pair:
        found = {name: cell_format for name, cell_format in found.items() if cell_format is MessageFormat.MESSAGES}
    texts = [name for name in shape.columns if name not in found and any(isinstance(c, str) for c in cells[name])]
    # A format with native lists would have used them for messages. So there, an answer that follows a plain text prompt
    # may be JSON that the model should learn to write.
    are_lists = all(str(cell).lstrip().startswith("[") for name in answers for cell in cells[name])
    beside_text = set(texts) - set(answers) and not is_table and not (is_pair and are_lists)
    if beside_text or (set(texts) & set(answers) and "messages" not in answers):
        return {name: cell_format for name, cell_format in found.items() if name not in answers}
    return found


def with_messages(fields: RowFields, message_formats: dict[str, MessageFormat]) -> RowFields:
    read = dict(fields)
    for name, cell_format in message_formats.items():
        if isinstance(text := fields.get(name), str) and text:
            read[name] = _transcript(text) if cell_format is MessageFormat.TRANSCRIPT else _messages(text)
            if read[name] is None:
                raise BadRow(
                    f"field {name} is plain text or damaged, though most of its column holds {cell_format.value}; "
                    "write the whole column in one way"
                )
    return read


def opens_messages(text: str) -> bool:
    """Returns whether the text starts like a list of messages, even if the rest of it is damaged."""
    return bool(_OPENS_MESSAGES.match(text))


def _format_of_column(cells: list[Any]) -> MessageFormat | None:
    """Returns the format of most of the cells. A majority is enough, since the other cells then become bad rows."""
    texts = [cell for cell in cells if isinstance(cell, str)]
    if 2 * sum(bool(_OPENS_MESSAGES.match(text) or _messages(text)) for text in texts) > len(texts):
        return MessageFormat.MESSAGES
    return MessageFormat.TRANSCRIPT if 2 * sum(_transcript(text) is not None for text in texts) > len(texts) else None


def _messages(text: str) -> Any:
    """Parses a list of messages, one message, or a request that holds some. Returns None for any other text."""
    try:
        value = from_cell(text, "")
    except BadRow:
        return None
    items = value.get("messages", [value]) if isinstance(value, dict) else value
    if not (isinstance(items, list) and items and isinstance(items[0], dict)):
        return None
    speaker = str(items[0].get("role", items[0].get("from"))).lower()
    return value if speaker in _SPEAKERS and items[0].keys() & _BODY else None


def _transcript(text: str) -> list[Message] | None:
    """Parses a chat in the transcript format of HH-RLHF. Returns None for any other text."""
    if not _OPENS_TRANSCRIPT.match(text):
        return None
    _, *parts = _SPEAKER.split(text)
    if "Assistant" not in parts[::2]:
        return None
    turns = zip(parts[::2], parts[1::2], strict=True)
    messages = [{"role": _ROLES[speaker], "content": content.strip()} for speaker, content in turns]
    # A prompt ends with an empty `Assistant:` turn, which is dropped.
    return messages[:-1] if messages[-1] == {"role": "assistant", "content": ""} else messages
