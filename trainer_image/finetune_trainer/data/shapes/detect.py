"""Works out from a file's column names which shape its rows have."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from finetune_api.spec.sources import Columns
from finetune_trainer.data.readers.rows import normal_name
from finetune_trainer.data.shapes.fields import RowFields, UnsupportedData

ShapeName = Literal["messages", "sharegpt", "alpaca", "prompt-completion", "text", "pre-tokenized"]


@dataclass(frozen=True)
class RowShape:
    name: ShapeName
    columns: tuple[str, ...]
    """The columns that every row needs."""
    extras: tuple[str, ...] = ()
    """Those that are read where a row has them."""


_CHAT_EXTRAS = ("system", "system_prompt", "tools", "functions", "chat_template_kwargs")
_PAIRS = (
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
_KNOWN = (
    RowShape("pre-tokenized", ("input_ids",), ("labels", "attention_mask", "completion_mask", "assistant_masks")),
    RowShape("messages", ("messages",), _CHAT_EXTRAS),
    RowShape("messages", ("conversation",), _CHAT_EXTRAS),
    RowShape("sharegpt", ("conversations",), _CHAT_EXTRAS),
    RowShape("alpaca", ("instruction", "output"), ("input", "context", "history", *_CHAT_EXTRAS)),
    RowShape("alpaca", ("instruction", "response"), ("input", "context", "history", *_CHAT_EXTRAS)),
    *(RowShape("prompt-completion", pair, _CHAT_EXTRAS) for pair in _PAIRS),
    *(RowShape("text", (name,)) for name in ("text", "sequence")),
)
_PREFERENCES = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"), ("response_j", "response_k"))
_BINARY_LABELS = frozenset({"true", "false", "0", "1", "0.0", "1.0"})
"""As text, because every cell of a table is text."""
_MEDIA = frozenset({"image", "images", "image_url", "audio", "audios", "video", "videos"})

MEDIA_REFUSAL = "images, audio and video are not supported; only text is trained"


def detect_shape(names: Collection[str], columns: Columns | None) -> RowShape | None:
    """`names` have been through `normal_name`. None when they fit no shape, or not the one that `columns` asks for."""
    candidates = _KNOWN if columns is None else (mapped_shape(columns),)
    return next((shape for shape in candidates if all(column in names for column in shape.columns)), None)


def mapped_shape(columns: Columns) -> RowShape:
    names = tuple(normal_name(n) for n in (columns.prompt, columns.completion, columns.messages, columns.text) if n)
    if columns.text:
        return RowShape("text", names)
    extras = tuple(extra for extra in _CHAT_EXTRAS if extra not in names)
    return RowShape("messages" if columns.messages else "prompt-completion", names, extras)


def refuse_other_tasks(fields: RowFields) -> None:
    """Not called when `columns` is set, because the user has then chosen which fields to train on."""
    for better, worse in _PREFERENCES:
        if better in fields and worse in fields:
            raise UnsupportedData(
                f"these are preference pairs ({better}, {worse}), which need a method such as DPO; "
                f"to fine-tune on {better} alone, name it in spec.dataset.columns"
            )
    if "completion" in fields and str(fields.get("label")).strip().lower() in _BINARY_LABELS:
        raise UnsupportedData(
            "these are preference labels, which need a method such as KTO; keep the good rows, without label. "
            "If label means something else, name the columns to train on in spec.dataset.columns"
        )
    if media := [name for name in _MEDIA.intersection(fields) if fields[name]]:
        raise UnsupportedData(f"field {media[0]}: {MEDIA_REFUSAL}")
