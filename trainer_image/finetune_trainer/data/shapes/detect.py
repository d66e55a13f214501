"""Works out from a file's column names which shape its rows have."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from finetune_api.spec.sources import Columns
from finetune_trainer.data.readers.rows import normal_name

ShapeName = Literal["messages", "sharegpt", "alpaca", "prompt-completion", "text", "pre-tokenized", "pairs", "prompt"]


@dataclass(frozen=True)
class RowShape:
    name: ShapeName
    columns: tuple[str, ...]
    """The columns that every row needs."""
    extras: tuple[str, ...] = ()
    """The optional columns, which are read if a row has them."""
    images: tuple[str, ...] = ("images", "image", "image_url")
    """The columns that may hold a row's images."""
    label: str | None = None
    """The column that holds a row's label, if the model is trained to predict one."""

    @property
    def named_columns(self) -> tuple[str, ...]:
        """The columns that every row needs, including that of its label."""
        return (*self.columns, self.label) if self.label else self.columns

    @property
    def is_chat(self) -> bool:
        return self.name not in ("text", "pre-tokenized")

    @property
    def is_whole_chat(self) -> bool:
        """Whether one column holds all messages. Any other column of a chat may also be plain text."""
        return self.name in ("messages", "sharegpt")


SYSTEM_COLUMNS = ("system", "system_prompt", "systeminstruction", "system_instruction", "instructions")
TOOL_COLUMNS = ("tools", "functions", "toolconfig")
CHAT_EXTRAS = ("system", "system_prompt", *TOOL_COLUMNS, "chat_template_kwargs")
QUESTION_COLUMNS = ("prompt", "question", "query", "problem", "instruction", "input")
PARTS_OF_AN_INSTRUCTION = ("input", "context", "history")
_VERTEX_EXTRAS = ("systeminstruction", "system_instruction", "system", "tools", "chat_template_kwargs")
_RESPONSES_EXTRAS = ("instructions", *CHAT_EXTRAS)
_PROMPT_AND_ANSWER_COLUMNS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("prompt", "answer"),
    ("prompt", "output"),
    ("question", "answer"),
    ("question", "response"),
    ("query", "response"),
    ("query", "answer"),
    ("problem", "solution"),
    ("input", "output"),
    ("user", "assistant"),
)
_EXTRAS_BY_COLUMNS = {("query", "response"): ("history", *CHAT_EXTRAS), ("input", "output"): _RESPONSES_EXTRAS}
_KNOWN = (
    RowShape("pre-tokenized", ("input_ids",), ("labels", "attention_mask", "completion_mask", "assistant_masks")),
    RowShape("messages", ("messages",), CHAT_EXTRAS),
    RowShape("messages", ("conversation",), CHAT_EXTRAS),
    RowShape("sharegpt", ("conversations",), CHAT_EXTRAS),
    RowShape("alpaca", ("instruction", "output"), ("input", "context", "history", *CHAT_EXTRAS)),
    RowShape("alpaca", ("instruction", "response"), ("input", "context", "history", *CHAT_EXTRAS)),
    *(
        RowShape("prompt-completion", columns, _EXTRAS_BY_COLUMNS.get(columns, CHAT_EXTRAS))
        for columns in _PROMPT_AND_ANSWER_COLUMNS
    ),
    *(RowShape("text", (name,)) for name in ("text", "sequence")),
    RowShape("prompt-completion", ("input_text", "output_text"), CHAT_EXTRAS),
)
_KNOWN_IF_A_LIST = (
    RowShape("messages", ("contents",), _VERTEX_EXTRAS),
    RowShape("messages", ("input",), _RESPONSES_EXTRAS),
    RowShape("messages", ("texts",), CHAT_EXTRAS),
)
"""The shapes that apply only if their column holds a list, because these names are just as common for plain text."""


def detect_shape(names: Collection[str], columns: Columns | None, lists: Collection[str] = ()) -> RowShape | None:
    """Returns the shape that the column names fit, or None. If `columns` is set, only its shape is considered.

    `names` must have been through `normal_name`. `lists` names the columns that hold a list.
    """
    candidates = [*_KNOWN, *(shape for shape in _KNOWN_IF_A_LIST if shape.columns[0] in lists)]
    if columns is not None:
        candidates = [mapped_shape(columns)]
    return next((shape for shape in candidates if all(column in names for column in shape.columns)), None)


def mapped_shape(columns: Columns) -> RowShape:
    given = (columns.prompt, columns.completion, columns.messages, columns.text, columns.chosen, columns.rejected)
    names = tuple(normal_name(name) for name in given if name)
    if columns.text:
        return RowShape("text", names)
    extras = tuple(extra for extra in dict.fromkeys(CHAT_EXTRAS + _VERTEX_EXTRAS) if extra not in names)
    if columns.chosen:
        return RowShape("pairs", names, extras)
    if columns.names_only_a_prompt:
        return RowShape("prompt", names, extras)
    return RowShape("messages" if columns.messages else "prompt-completion", names, extras)
