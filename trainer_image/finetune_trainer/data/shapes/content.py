"""Reads a message's content: text, OpenAI's and Anthropic's typed parts, or Bedrock's and Vertex's keyed parts."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from finetune_trainer.data.readers.json_values import to_json
from finetune_trainer.data.readers.rows import BadRow
from finetune_trainer.data.row_warnings import RowNotes, RowWarning
from finetune_trainer.data.shapes.fields import MEDIA_REFUSAL, TrackedFields, UnsupportedData, as_text
from finetune_trainer.data.shapes.loss_marks import Piece, loss_mark
from finetune_trainer.data.shapes.tool_calls import read_tool_calls

_TEXT_TYPES = ("text", "input_text", "output_text", "summary_text", "refusal")
_REASONING_TYPES = ("thinking", "reasoning", "reasoning_text")
_CALL_TYPES = ("tool_use", "tool_call", "function_call")
_MEDIA = ("audio", "video", "file", "document", "inlinedata", "inline_data")
_SIGNATURES = ("signature", "thoughtsignature", "thought_signature")
"""The fields with which a provider verifies that reasoning is its own. They mean nothing to another model."""


@dataclass
class Content:
    text: list[Piece] = field(default_factory=list)
    reasoning: list[Piece] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    untrained_calls: int = 0
    results: list[dict[str, Any]] = field(default_factory=list)
    """Messages of the role `tool`."""
    labels: dict[str, str] = field(default_factory=dict)
    continues_answer: bool = False
    """Whether this is a call that belongs to the answer before it."""
    is_open: bool = False
    """Whether this is reasoning whose answer is still to come."""

    @property
    def pieces(self) -> list[Piece]:
        return self.reasoning + self.text

    def trained_if(self, mark: bool | None) -> Self:
        if mark is not False:
            return self
        text, reasoning = ([Piece(piece.text, False) for piece in pieces] for pieces in (self.text, self.reasoning))
        return replace(self, text=text, reasoning=reasoning, untrained_calls=len(self.calls))

    def followed_by(self, rest: "Content") -> "Content":
        return Content(
            text=self.text + rest.text,
            reasoning=self.reasoning + rest.reasoning,
            calls=self.calls + rest.calls,
            untrained_calls=self.untrained_calls + rest.untrained_calls,
            results=self.results + rest.results,
            labels=self.labels | rest.labels,
            is_open=rest.is_open,
        )


def read_content(value: Any, place: str, notes: RowNotes) -> Content:
    if not isinstance(value, list):
        return Content([Piece(as_text(value, place))])
    content = Content()
    for index, part in enumerate(value):
        if not isinstance(part, dict):
            content.text.append(Piece(as_text(part, f"{place}[{index}]")))
            continue
        fields = TrackedFields(part, f"{place}[{index}]", notes)
        reader = _typed_part if "type" in fields else _left_out_image if vertex_image(part) else _keyed_part
        read = reader(fields).trained_if(loss_mark(fields))
        fields.note_unused(_SIGNATURES)
        content.text += read.text
        content.reasoning += read.reasoning
        content.calls += read.calls
        content.untrained_calls += read.untrained_calls
        content.results += read.results
    return content


def vertex_image(part: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the file that one of Vertex's parts holds or names, if it is an image."""
    file = next(filter(None, map(part.get, ("inlineData", "inline_data", "fileData", "file_data"))), None)
    is_image = isinstance(file, dict) and str(file.get("mimeType") or file.get("mime_type")).startswith("image/")
    return file if is_image else None


def read_result(value: Any, fields: TrackedFields, *id_names: str) -> dict[str, Any]:
    """Returns a tool result as a message with the role `tool`. The result may be any JSON value."""
    place = fields.path("content")
    if isinstance(value, list) and value and all(map(_is_part, value)):
        text = "".join(piece.text for piece in read_content(value, place, fields.notes).text)
    else:
        text = to_json(value) if isinstance(value, dict | list) else as_text(value, place)
    id_name = next((name for name in id_names if fields.peek(name)), id_names[0])
    return {"role": "tool", "content": text} | fields.labels(name="name", tool_call_id=id_name)


def _is_part(value: Any) -> bool:
    """Returns whether the value is a content part.

    The key `type` is not enough, as a tool's own JSON may have it too.
    """
    kind = str(value.get("type")) if isinstance(value, dict) else ""
    return (kind in _TEXT_TYPES and bool(value.keys() & {"text", "value"})) or kind.removeprefix("input_").startswith(
        ("image", "audio")
    )


def _typed_part(fields: TrackedFields) -> Content:
    kind = str(fields.take("type"))
    if kind in _TEXT_TYPES:
        return Content([Piece(fields.text("text", "refusal", "content", "value"))])
    if kind in _REASONING_TYPES:
        thought = fields.take("thinking", "reasoning", "text", "content")
        return Content(reasoning=read_content(thought, fields.path("thinking"), fields.notes).text)
    if kind == "redacted_thinking":
        fields.note(kind)
        fields.take("data")
        return Content()
    if kind in _CALL_TYPES:
        call = {name: fields.take(name) for name in ("id", "name", "input", "arguments", "function") if name in fields}
        return Content(calls=read_tool_calls(call, fields.place, fields.notes))
    if kind == "tool_result":
        value = fields.take("content")
        return Content(results=[read_result("" if value is None else value, fields, "tool_use_id")])
    if "image" in kind:
        return _left_out_image(fields)
    _refuse_media(kind, fields)
    raise BadRow(f"field {fields.place} is of type {kind!r:.40}; text, reasoning, tool calls and results are read")


def _keyed_part(fields: TrackedFields) -> Content:
    if "text" in fields:
        pieces = [Piece(fields.text("text"))]
        return Content(reasoning=pieces) if fields.take("thought") else Content(pieces)
    if "json" in fields:
        return Content([Piece(to_json(fields.take("json")))])
    if call := fields.take("tooluse", "functioncall", "function_call"):
        return Content(calls=read_tool_calls(call, fields.place, fields.notes))
    if inner := fields.inner("toolresult"):
        if inner.peek("status") == "success":
            inner.take("status")
        pieces = read_content(inner.take("content"), inner.path("content"), inner.notes).text
        content = Content(results=[read_result("".join(piece.text for piece in pieces), inner, "tooluseid")])
    elif inner := fields.inner("functionresponse", "function_response"):
        content = Content(results=[read_result(inner.take("response"), inner, "id")])
    elif inner := fields.inner("reasoningcontent"):
        text = inner.inner("reasoningtext")
        content = Content(reasoning=[Piece(text.text("text"))] if text else [])
    elif fields.take("cachepoint"):
        fields.note("cachePoint")
        return Content()
    elif "image" in fields:
        return _left_out_image(fields)
    else:
        for name in fields.unused():
            _refuse_media(name, fields)
        raise BadRow(f"field {fields.path('text')} is missing or null")
    inner.note_unused()
    return content


def _left_out_image(fields: TrackedFields) -> Content:
    """Notes an image part as lost. In a job that trains images, they have been extracted before this point."""
    fields.notes.add(RowWarning.IMAGES_LOST, fields.place)
    for name in fields.unused():
        fields.take(name)
    return Content()


def _refuse_media(kind: str, fields: TrackedFields) -> None:
    if any(medium in kind for medium in _MEDIA):
        raise UnsupportedData(f"field {fields.place} is of type {kind:.40}: {MEDIA_REFUSAL}")
