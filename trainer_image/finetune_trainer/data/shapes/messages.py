"""Converts a list of messages from any provider's format to OpenAI's, and warns of fields that are not used."""

from typing import Any

from finetune_trainer.data.readers.json_values import parse_json
from finetune_trainer.data.readers.rows import BadRow
from finetune_trainer.data.row_warnings import RowNotes
from finetune_trainer.data.shapes.content import Content, read_content, read_result
from finetune_trainer.data.shapes.fields import TrackedFields, as_list, kind_of
from finetune_trainer.data.shapes.loss_marks import Piece, loss_mark, split_by_offsets, with_untrained_marks
from finetune_trainer.data.shapes.tool_calls import read_tool_calls

Message = dict[str, Any]
"""A message with role and content, and optionally reasoning_content, tool_calls, tool_call_id, name, weight and MARKED.

`weight` is present only with the value 0.
"""

TEXT_FIELDS = ("reasoning_content", "content")
MARKED = "marked"
"""The key under which an answer holds a second copy of its text fields, with markers around each untrained part."""

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bing", "bard"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")
"""ShareGPT and ms-swift give a tool call a role of its own, with the call as its text."""
_ITEM_TYPES = ("function_call", "function_call_output", "reasoning")
"""The item types that OpenAI's Responses API lists among the messages, with no role."""
_ITEM_LABELS = ("id", "type", "status", "source")


def plain_messages(messages: list[Message]) -> list[Message]:
    """Returns the messages without the fields that say which of their parts are trained."""
    return [{key: value for key, value in message.items() if key not in ("weight", MARKED)} for message in messages]


def read_messages(value: Any, field: str, notes: RowNotes) -> list[Message]:
    turns: list[Message | Content] = []
    for index, item in enumerate(as_list(value, field)):
        if _is_plain(item):
            turns.append(item)
            continue
        if not isinstance(item, dict):
            raise BadRow(f"field {field}[{index}] must be an object with role and content, not {kind_of(item)}")
        fields = TrackedFields(item, f"{field}[{index}]", notes)
        for turn in _read_item(fields):
            _append(turns, turn)
        fields.note_unused(_ITEM_LABELS)
    return [
        _as_message(turn, field) if isinstance(turn, Content) else turn for turn in _with_open_answers_joined(turns)
    ]


def _is_plain(item: Any) -> bool:
    """Returns whether the item is already a plain OpenAI message, as most are."""
    has_plain_keys = isinstance(item, dict) and item.keys() == {"role", "content"}
    return has_plain_keys and item["role"] in ("system", "user", "assistant") and type(item["content"]) is str


def _read_item(fields: TrackedFields) -> list[Message | Content]:
    """Reads one item of the list. An answer stays a `Content` for now, since further items may belong to it."""
    if "assistant" in fields and ("human" in fields or "user" in fields):
        # ms-swift's ShareGPT and The Cauldron have a whole exchange in each item.
        question = {"role": "user", "content": fields.text("human", "user")}
        return [question, Content([Piece(fields.text("assistant"))])]
    if "role" not in fields and fields.peek("type") in _ITEM_TYPES:
        return [_response_item(fields)]
    has_no_role = "parts" in fields and not fields.peek("role")  # Vertex allows that for a question.
    speaker = "user" if has_no_role else fields.text("role", "from", "author").strip().lower()
    value = fields.take("content", "value", "parts")
    if speaker in _CALL_ROLES:
        given = parse_json(value) if isinstance(value, str) else value
        calls = read_tool_calls(given, fields.path("content"), fields.notes)
        return [Content(calls=calls, continues_answer=speaker == "tool_call").trained_if(loss_mark(fields))]
    if speaker not in _ROLES:
        raise BadRow(f"field {fields.path('role')} is {speaker!r:.40}; use system, user, assistant or tool")
    if _ROLES[speaker] == "assistant":
        return [_answer(value, fields)]
    if loss_mark(fields):
        fields.note(f"a mark to train a {_ROLES[speaker]} turn")
    if _ROLES[speaker] == "tool" and "parts" not in fields:
        return [read_result(value, fields, "tool_call_id", "call_id")]
    return [*_context(_ROLES[speaker], value, fields)]


def _response_item(fields: TrackedFields) -> Message | Content:
    kind = fields.take("type")
    if kind == "function_call_output":
        return read_result(fields.take("output"), fields, "call_id")
    if kind == "function_call":
        call = {"id": fields.take("call_id"), "name": fields.take("name"), "arguments": fields.take("arguments")}
        content = Content(calls=read_tool_calls(call, fields.place, fields.notes), continues_answer=True)
    else:
        parts = read_content(fields.take_first_set("content", "summary") or [], fields.path("content"), fields.notes)
        content = Content(reasoning=[Piece("\n\n".join(piece.text for piece in parts.pieces))], is_open=True)
    return content.trained_if(loss_mark(fields))


def _answer(value: Any, fields: TrackedFields) -> Content:
    calls = fields.take_first_set("tool_calls", "function_call")
    reasoning = fields.take_first_set("reasoning_content", "reasoning", "thinking")
    if not value and fields.peek("refusal"):
        value = fields.take("refusal")
    if value is None and (calls or reasoning):
        value = ""
    content = read_content(value, fields.path("content"), fields.notes)
    if content.results:
        raise BadRow(f"field {fields.path('content')} holds a tool's result, which belongs in the user's next turn")
    if calls:
        content.calls += read_tool_calls(calls, fields.path("tool_calls"), fields.notes)
    if reasoning:
        content.reasoning += read_content(reasoning, fields.path("reasoning_content"), fields.notes).pieces
    content.text = split_by_offsets(content.text, fields, "train_detail")
    content.reasoning = split_by_offsets(content.reasoning, fields, "reasoning_train_detail")
    content.labels = fields.labels(name="name")
    return content.trained_if(loss_mark(fields))


def _context(role: str, value: Any, fields: TrackedFields) -> list[Message]:
    """Reads a turn that is not an answer. Anthropic, Bedrock and Vertex put tool results among its parts."""
    content = read_content(value, fields.path("content"), fields.notes)
    if content.calls or content.reasoning:
        raise BadRow(f"field {fields.path('content')} holds a call or reasoning, which belongs in the assistant's turn")
    text = "".join(piece.text for piece in content.text)
    if content.results and not text:
        return content.results
    return [*content.results, {"role": role, "content": text} | fields.labels(name="name")]


def _append(turns: list[Message | Content], turn: Message | Content) -> None:
    if isinstance(turn, Content) and turn.continues_answer and turns and (answer := _as_answer(turns[-1])):
        turns[-1] = answer.followed_by(turn)
    else:
        turns.append(turn)


def _with_open_answers_joined(turns: list[Message | Content]) -> list[Message | Content]:
    """Joins reasoning that is a separate item to the answer after it."""
    joined: list[Message | Content] = []
    for turn in turns:
        previous = joined[-1] if joined else None
        if isinstance(previous, Content) and previous.is_open and (answer := _as_answer(turn)):
            joined[-1] = previous.followed_by(answer)
        else:
            joined.append(turn)
    return joined


def _as_answer(turn: Message | Content) -> Content | None:
    if isinstance(turn, Content):
        return turn
    return Content([Piece(turn["content"])]) if turn["role"] == "assistant" else None


def _as_message(answer: Content, field: str) -> Message:
    texts = {"reasoning_content": answer.reasoning, "content": answer.text}
    message: Message = {"role": "assistant", "content": ""} | answer.labels
    message |= {name: text for name, pieces in texts.items() if (text := "".join(piece.text for piece in pieces))}
    if answer.calls:
        message["tool_calls"] = answer.calls
    trained = {piece.is_trained for piece in answer.pieces if piece.text.strip()}
    if len(answer.calls) > answer.untrained_calls:
        trained.add(True)
    if answer.untrained_calls and True in trained:
        raise BadRow(f"field {field} trains an answer but not its tool call; mark the whole answer alike")
    if True not in trained and (answer.untrained_calls or not all(piece.is_trained for piece in answer.pieces)):
        message["weight"] = 0
    elif False in trained:
        message[MARKED] = {name: with_untrained_marks(pieces) for name, pieces in texts.items() if name in message}
    return message
