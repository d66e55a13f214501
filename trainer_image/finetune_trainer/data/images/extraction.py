"""Finds the images that a row names, and leaves a mark for each in the text of its messages."""

import base64
import binascii
import re
from typing import Any, NamedTuple

from finetune_trainer.data.readers.rows import BadRow
from finetune_trainer.data.row_warnings import RowNotes, RowWarning
from finetune_trainer.data.shapes.bookkeeping import is_image, is_prose
from finetune_trainer.data.shapes.chats import Chat, read_chat
from finetune_trainer.data.shapes.content import vertex_image
from finetune_trainer.data.shapes.detect import RowShape
from finetune_trainer.data.shapes.fields import RowFields, from_cell, is_set, kind_of

IMAGE_MARK = "\ufdd0"
"""The mark for an image in a message's text. It is a Unicode noncharacter, reserved for use inside a program."""
TYPED_MARK = "<image>"
MAX_IMAGES = 256

ImageSource = str | bytes
"""A path relative to the row's file, or the content of an image file."""

_PART_TYPES = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("bytes", "base64", "data", "image_url", "url", "path", "image", "source", "value")
_CONTAINER_KEYS = ("messages", "content", "value", "parts", "text", "user", "human", "output", "toolResult")
"""The fields of a message or a part that may contain an image."""
_TAG = re.compile(r"<img>([^<>]+)</img>")
"""Qwen-VL's and ms-swift's way to name an image inside a text."""
_NUMBERED_MARK = re.compile(f"{IMAGE_MARK}(\\d{{0,9}}){IMAGE_MARK}")
_NUMBERED_OR_TYPED_MARK = re.compile(f"{_NUMBERED_MARK.pattern}|{TYPED_MARK}")
_DATA_URL = re.compile(r"data:[^,]*;base64,", re.IGNORECASE)
_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)


class ChatWithImages(NamedTuple):
    chat: Chat
    sources: list[ImageSource]
    """The images, in the order of their marks."""
    rest: RowFields
    """The row without these images."""
    paths: set[str]
    """The paths of the images. An image that is given as bytes alone contributes an empty path."""


def may_have_images(row: object, shape: RowShape) -> bool:
    """Cheaply checks whether a row might refer to images, without parsing it."""
    text = str(row).lower()
    return any(word in text for word in ("image", "<img>", *(name.partition("_")[0] for name in shape.images)))


def read_chat_with_images(
    fields: RowFields, shape: RowShape, default_system: str | None, notes: RowNotes
) -> ChatWithImages:
    inline: list[ImageSource] = []
    columns = {name: fields.get(name) for name in shape.columns}
    if shape.is_whole_chat:
        columns = {name: from_cell(value, name) for name, value in columns.items()}
    rest = fields | {name: _with_marks(value, name, inline) for name, value in columns.items()}
    chat = read_chat(rest, shape, default_system, notes)
    listed, paths = _take_listed(rest, shape)
    pattern = _NUMBERED_OR_TYPED_MARK if listed else _NUMBERED_MARK
    chat.messages = [dict(message) for message in chat.messages]  # Copy them, so the row's own texts do not change.
    context = [message for message in chat.messages if message["role"] != "assistant"]
    if any(_NUMBERED_MARK.search(message["content"]) for message in chat.messages if message["role"] == "assistant"):
        raise BadRow("an answer holds an image, which the model cannot write; put it in the user's turn")
    numbers = [found[1] for message in context for found in pattern.finditer(message["content"])]
    if listed and not numbers and (question := next((m for m in context if m["role"] == "user"), None)):
        # As in TRL, images without marks go at the start of the first user message.
        question["content"] = TYPED_MARK * len(listed) + question["content"]
        numbers = [None] * len(listed)
    marks = sum(not number for number in numbers)
    if marks != len(listed):
        raise BadRow(f"its messages have placeholders for {marks} of the row's images, and it lists {len(listed)}")
    if len(numbers) > MAX_IMAGES:
        raise BadRow(f"it has more than {MAX_IMAGES} images; split it")
    for message in context if numbers else ():
        message["content"] = pattern.sub(IMAGE_MARK, message["content"])
    is_forged = any(number and int(number) >= len(inline) for number in numbers)
    if is_forged or sum(message["content"].count(IMAGE_MARK) for message in chat.messages) != len(numbers):
        raise BadRow(f"its text holds {IMAGE_MARK!a}, which is a Unicode noncharacter; remove it")
    if {int(number) for number in numbers if number} != set(range(len(inline))):
        notes.add(RowWarning.IMAGES_LOST)  # It was taken from a field that the chat does not read.
    chat.has_images = bool(numbers)
    remaining = iter(listed)
    sources = [inline[int(number)] if number else next(remaining) for number in numbers]
    return ChatWithImages(chat, sources, rest, paths | set(map(_path, inline)))


def remove_image_marks(chat: Chat, notes: RowNotes, *, lists_images: bool) -> list[str]:
    """Removes the image marks from a chat whose images are not trained. Returns the <img> tags that it removed."""
    removed = []
    for index, message in enumerate(chat.messages):
        text = message["content"]
        if message["role"] == "assistant" or "<im" not in text:
            continue
        for tag in [found[0] for found in _TAG.finditer(text) if is_image(found[1])]:
            notes.add(RowWarning.IMAGES_LOST)
            removed.append(tag)
            text = text.replace(tag, "")
        if not lists_images and TYPED_MARK in (text.strip()[: len(TYPED_MARK)], text.strip()[-len(TYPED_MARK) :]):
            notes.add(RowWarning.IMAGES_LOST)  # Only at either end, since in the middle of a text it may be an SVG tag.
        if lists_images or RowWarning.IMAGES_LOST in notes:
            text = text.replace(f"{TYPED_MARK}\n", "").replace(TYPED_MARK, "")
        chat.messages[index] = message | {"content": text}
    return removed


def _take_listed(fields: RowFields, shape: RowShape) -> tuple[list[ImageSource], set[str]]:
    """Removes the first column that has images from `fields`, and any other that only repeats them."""
    values = {name: from_cell(fields.get(name), name) for name in shape.images if name not in shape.columns}
    lists = {name: value if isinstance(value, list) else [value] for name, value in values.items() if is_set(value)}
    column, items = next(iter(lists.items()), ("", []))
    for name in [name for name, own in lists.items() if all(item in items for item in own)]:
        del fields[name]
    paths = {_path(item.get("path") if isinstance(item, dict) else item) for item in items}
    return [_image_source(item, column) for item in items], paths


def _path(path: object) -> str:
    return path.strip().replace("\\", "/") if isinstance(path, str) else ""


def _with_marks(value: Any, field: str, inline: list[ImageSource]) -> Any:
    """Replaces each image in `value` with a text mark, and appends to `inline` those that give their own source."""

    def place(source: object) -> str:
        inline.append(_image_source(source, field))
        return f"{IMAGE_MARK}{len(inline) - 1}{IMAGE_MARK}"

    if isinstance(value, str):
        return _TAG.sub(lambda tag: place(tag[1]) if is_image(tag[1]) else tag[0], value)
    if isinstance(value, list):
        return [_with_marks(item, field, inline) for item in value]
    if not isinstance(value, dict):
        return value
    if source := vertex_image(value):
        return {"text": place(source.get("fileUri") or source.get("file_uri") or source)}
    if value.get("type") in _PART_TYPES or (value.keys() == {"image"} and isinstance(value["image"], dict)):
        mark = place(value) if any(is_set(value.get(key)) for key in _SOURCE_KEYS) else IMAGE_MARK * 2
        others = {key: item for key, item in value.items() if key not in _SOURCE_KEYS and is_prose(str(item))}
        return others | {"type": "text", "text": mark + str(value.get("text") or "")}
    return {key: _with_marks(item, field, inline) if key in _CONTAINER_KEYS else item for key, item in value.items()}


def _image_source(value: object, field: str) -> ImageSource:
    if isinstance(value, dict) and (key := next((key for key in _SOURCE_KEYS if is_set(value.get(key))), None)):
        is_encoded = key in ("bytes", "base64", "data") and isinstance(value[key], str)
        return _decoded(_DATA_URL.sub("", value[key]), field) if is_encoded else _image_source(value[key], field)
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str):
        raise BadRow(f"field {field}: an image must be a path, a data URL or bytes, not {kind_of(value)}")
    value = value.strip()
    if start := _DATA_URL.match(value):
        return _decoded(value[start.end() :], field)
    if _URL.match(value):
        raise BadRow(f"field {field}: {value!r:.80} is a URL, which is not fetched; download it, and give its path")
    return value.replace("\\", "/")  # Paths that were listed on Windows.


def _decoded(text: str, field: str) -> bytes:
    try:
        return base64.b64decode(text)
    except (binascii.Error, ValueError) as error:
        raise BadRow(f"field {field}: an image's base64 is truncated or damaged") from error
