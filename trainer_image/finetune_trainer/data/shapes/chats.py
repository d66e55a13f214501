"""Converts every conversational shape of row to one form: OpenAI's messages."""

from dataclasses import dataclass
from typing import Any

from finetune_trainer.data.readers.rows import BadRow
from finetune_trainer.data.row_warnings import RowNotes
from finetune_trainer.data.shapes.content import read_content
from finetune_trainer.data.shapes.detect import SYSTEM_COLUMNS, TOOL_COLUMNS, RowShape
from finetune_trainer.data.shapes.fields import (
    RowFields,
    TrackedFields,
    as_list,
    as_text,
    from_cell,
    is_set,
    optional_text,
)
from finetune_trainer.data.shapes.messages import Message, read_messages
from finetune_trainer.data.shapes.tool_calls import read_tools

MAX_MESSAGES = 2000


@dataclass(slots=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    options: dict[str, Any]
    """The variables for the chat template, such as enable_thinking."""
    has_images: bool = False
    """Whether the messages hold a mark for each of the row's images."""
    is_verbatim: bool = False
    """Whether the prompt and the answer are two parts of one text, so that no chat template is applied."""
    input: tuple[int, str] | None = None
    """The index of the message to which an instruction's input has been appended, and that input."""

    def with_input_apart(self) -> list[Message]:
        """Returns the messages with the input under a key of its own, which is where Alpaca's template reads it."""
        if self.input is None:
            return self.messages
        index, text = self.input
        instruction = self.messages[index]["content"]
        if text.strip():
            if not instruction.endswith(text):
                raise BadRow("its input holds the placeholder of an image, which Alpaca's prompt cannot have")
            instruction = instruction.removesuffix(text).removesuffix("\n\n")
        return [m | {"content": instruction, "input": text} if i == index else m for i, m in enumerate(self.messages)]


def read_chat(fields: RowFields, shape: RowShape, default_system: str | None, notes: RowNotes) -> Chat:
    extras = {name: fields[name] for name in shape.extras if fields.get(name) not in (None, "")}
    values = [_unwrapped(fields.get(column), column, extras, notes) for column in shape.columns]
    if shape.name == "prompt":
        messages = _history(extras.get("history", [])) + _prompt(values[0], shape.columns[0], extras, notes)
    elif len(values) == 1:
        messages = read_messages(values[0], shape.columns[0], notes)
    else:
        messages = _history(extras.get("history", [])) + _prompt_and_answer(values, shape, extras, notes)
    system = _system(extras, notes) or default_system
    if system and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": system})
    if len(messages) > MAX_MESSAGES:
        raise BadRow(f"the chat has more than {MAX_MESSAGES} messages; split it")
    options = from_cell(extras.get("chat_template_kwargs", {}), "chat_template_kwargs")
    if not isinstance(options, dict):
        raise BadRow("field chat_template_kwargs must be an object of the template's own variables")
    tools = next((extras[name] for name in TOOL_COLUMNS if name in extras), None)
    chat = Chat(messages, read_tools(tools), options)
    has_instruction = (shape.name == "prompt" or len(values) > 1) and not _is_chat(values[0])
    if has_instruction and (given := _input(extras)):
        (question,) = _prompt(values[0], shape.columns[0], extras, notes)
        chat.input = max(((i, given) for i, message in enumerate(messages) if message == question), default=None)
    return chat


def _unwrapped(value: Any, column: str, extras: RowFields, notes: RowNotes) -> Any:
    """Unwraps a column that holds one message, or a whole request like the `input` of OpenAI's preference pairs."""
    if not isinstance(value, dict):
        return value
    if "messages" not in value:
        return [value] if value.keys() & {"role", "from"} else value
    request = TrackedFields(value, column, notes)
    extras |= {name: request.take(name) for name in ("system", "tools") if is_set(request.peek(name))}
    messages = request.take("messages")
    request.note_unused(("parallel_tool_calls",))
    return messages


def _system(extras: RowFields, notes: RowNotes) -> str:
    name = next((name for name in SYSTEM_COLUMNS if name in extras), None)
    if name is None:
        return ""
    value = extras[name]
    if isinstance(value, dict) and "parts" in value:  # Vertex's system instruction is a message.
        value = value["parts"]
    text = "".join(piece.text for piece in read_content(value, name, notes).text)
    return text if text.strip() else ""


def _prompt(prompt: Any, column: str, extras: RowFields, notes: RowNotes) -> list[Message]:
    if _is_chat(prompt):
        return [message | {"weight": 0} for message in read_messages(prompt, column, notes)]
    return [{"role": "user", "content": _joined([as_text(prompt, column), _input(extras)])}]


def _input(extras: RowFields) -> str:
    """Returns an instruction's input. Stanford Alpaca also takes mere white space for one."""
    parts = [optional_text(extras.get(name), name) for name in ("input", "context")]
    return _joined(parts) or parts[0]


def _joined(parts: list[str]) -> str:
    return "\n\n".join(part for part in parts if part.strip())


def _prompt_and_answer(values: list[Any], shape: RowShape, extras: RowFields, notes: RowNotes) -> list[Message]:
    (prompt, completion), (prompt_column, answer_column) = values, shape.columns
    context = _prompt(prompt, prompt_column, extras, notes)
    if not _is_chat(completion):
        return [*context, {"role": "assistant", "content": as_text(completion, answer_column)}]
    answer = read_messages(completion, answer_column, notes)
    if not _is_chat(prompt) and opens_with_question(answer):
        return answer  # The prompt column repeats the chat's own prompt. If it says more, the audit reports that.
    if answer[0]["role"] in ("system", "user"):
        # Some datasets repeat the prompt, or a part of it, at the start of the answer.
        repeated = {"", *(message["content"].strip() for message in answer)}
        context = [message for message in context if message["content"].strip() not in repeated]
    return context + answer


def opens_with_question(messages: list[Message]) -> bool:
    return next((message["role"] for message in messages if message["role"] != "system"), None) == "user"


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _history(history: Any) -> list[Message]:
    messages = []
    for index, exchange in enumerate(as_list(history, "history")):
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise BadRow(f"field history[{index}] must be a pair of question and answer")
        for role, content in zip(("user", "assistant"), exchange, strict=True):
            messages.append({"role": role, "content": as_text(content, f"history[{index}]")})
    return messages
