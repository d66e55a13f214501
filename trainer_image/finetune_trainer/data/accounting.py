"""Accounts for every part of a row: it is in the row's examples, or it is bookkeeping, or the user lets it go.

This runs once a row is encoded. It walks the row as it was read and looks for each value in the text that was
tokenized. It knows no shape of row, so a reader or a shape that overlooks something cannot lose it unnoticed.
"""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.data.chat.coverage import is_written
from finetune_trainer.data.readers.rows import BadRow, normal_name
from finetune_trainer.data.row_warnings import LOSSES, RowNotes, RowWarning, listed
from finetune_trainer.data.shapes.bookkeeping import Kind, is_image, is_prose, is_recording, kind_of_field
from finetune_trainer.data.shapes.detect import TOOL_COLUMNS, RowShape
from finetune_trainer.data.shapes.fields import RowFields, from_cell, is_set

IGNORE_FIELD = "spec.dataset.ignore"
_KEYWORDS = frozenset(normal_name(word) for word in LOSSES.values() if word)
_CONTAINERS = frozenset({"messages", "content", "parts", "value", "text"})
"""These name no field in particular, so a refusal names what lies inside them."""
_MAY_BE_A_PROMPT = ("source", "src", "title", "topic")
"""These are bookkeeping, unless they hold a sentence and the row has no other prompt."""
_MASKS_THAT_SAY_NOTHING = ("special_tokens_mask",)
_PLAIN_WORD = re.compile(r"(?!(true|false|null|yes|no|on|off|y|n)\Z)[a-z_]\w*\Z", re.IGNORECASE | re.ASCII)
_LOSSES_NAMED = 3

Path = tuple[str, ...]


class Loss(NamedTuple):
    """Something in a row that would not reach the model."""

    warning: RowWarning
    names: Path
    """The words of spec.dataset.ignore that allow it. The first is the one that a refusal suggests."""
    subject: str = ""
    """The field that it is about."""


@dataclass(frozen=True)
class Consent:
    """What the user allows to be left out."""

    words: Sequence[str] = ()
    to_everything: bool = False
    """For a run that began when losses were only warned of, and has to get the same examples again."""

    def allows(self, *names: str) -> bool:
        return self.to_everything or any(normal_name(word) in map(normal_name, names) for word in self.words)

    @property
    def columns(self) -> frozenset[str]:
        """These are not read at all. A keyword such as `tools` only permits: what the template can write is trained."""
        return frozenset(map(normal_name, self.words)) - _KEYWORDS

    def refusal(self, losses: dict[Loss, str]) -> JobError:
        """`losses` gives the first row of each."""
        by_row: dict[tuple[str, RowWarning], list[str]] = {}
        for loss, place in losses.items():
            by_row.setdefault((place, loss.warning), []).extend(filter(None, [loss.subject]))
        problems = [
            f"{place}: field {listed(subjects)}: {warning.value}" if subjects else f"{place}: {warning.value}"
            for (place, warning), subjects in by_row.items()
        ]
        return self.refusal_of(". ".join(problems[:_LOSSES_NAMED]), *(loss.names[0] for loss in losses))

    def refusal_of(self, problem: str, *names: str) -> JobError:
        words = (word if _PLAIN_WORD.match(word) else json.dumps(word) for word in dict.fromkeys([*self.words, *names]))
        line = f"ignore: [{', '.join(words)}]"
        return JobError(Reason.DATASET_INVALID, f"{problem}. To go without, set in spec.dataset: {line}", IGNORE_FIELD)


@dataclass
class Audit:
    """One row, and the text that accounts for it."""

    fields: RowFields
    """Without the images that were taken."""
    shape: RowShape
    notes: RowNotes
    """What the encoder knows that it has left out."""
    accounted: str
    """The text that was tokenized, and the parts that were left out for a known reason."""
    has_chosen_columns: bool = False
    image_names: Collection[str] = ()
    """The file names of the images that were taken."""

    def losses(self) -> Iterator[Loss]:
        for warning, subjects in self.notes.items():
            if word := LOSSES.get(warning):
                yield Loss(warning, (word,), min(subjects, default="") if warning is RowWarning.IMAGES_LOST else "")
            elif warning is RowWarning.WEIGHT_NOT_APPLIED:
                yield from (Loss(warning, (name,), name) for name in sorted(subjects))
        for column, value in self.fields.items():
            if column in self.shape.columns or column in self.shape.extras:
                if self.shape.name != "pre-tokenized":
                    yield from self._of_read_column(column, value)
            elif loss := self._of_other_column(column, value):
                yield loss

    def _of_read_column(self, column: str, value: Any) -> Iterator[Loss]:
        kind = Kind.BOOKKEEPING if column == "chat_template_kwargs" else Kind.CONTENT
        for path, leaf, own_kind in self._missing(value, (column,), kind, inherits=False):
            field = next((name for name in path[1:] if name not in _CONTAINERS), path[-1])
            if _is_tool_definition(path):
                # Templates write a tool's schema in forms of their own, so only its name can be looked for.
                if path[-1] == "name" and RowWarning.TOOLS_LOST not in self.notes:
                    yield Loss(RowWarning.TOOLS_LOST, ("tools", column), column)
            elif _is_image(leaf):
                if not self._was_taken(leaf):
                    yield Loss(RowWarning.IMAGES_LOST, ("images", *path), ".".join(path))
            elif own_kind is Kind.CONTENT or (own_kind is Kind.UNKNOWN and is_prose(leaf)) or is_recording(leaf):
                yield Loss(RowWarning.FIELD_LOST, (field, *path), ".".join(path))

    def _of_other_column(self, column: str, value: Any) -> Loss | None:
        if self.shape.name == "pre-tokenized" and _changes_tokens(column, value):
            return Loss(RowWarning.COLUMN_LOST, (column,), column)
        # Beside images that are trained, the word for all images would allow too much.
        image_loss = Loss(
            RowWarning.IMAGES_LOST, (column, "images") if self.image_names else ("images", column), column
        )
        if column in self.shape.images:
            return image_loss if is_set(value) and value != "[]" else None
        kind = kind_of_field(column)
        is_free = self.has_chosen_columns or self.shape.name == "pre-tokenized"
        lacks_prompt = self.notes.keys() & {RowWarning.NO_USER_TURN, RowWarning.NO_PROMPT_COLUMN}
        for _, leaf, own_kind in self._missing(value, (column,), kind, inherits=True):
            if _is_image(leaf):
                if not self._was_taken(leaf):
                    return image_loss
            elif is_recording(leaf):
                return Loss(RowWarning.RECORDING_LOST, (column,), column)
            elif lacks_prompt and (is_prose(leaf) or (own_kind is not Kind.BOOKKEEPING and _is_wordy(leaf))):
                if own_kind is not Kind.BOOKKEEPING or column in _MAY_BE_A_PROMPT:
                    return Loss(RowWarning.PROMPT_LOST, (column,), column)
            elif is_free or own_kind is Kind.BOOKKEEPING:
                continue
            elif (own_kind is Kind.CONTENT or is_prose(leaf)) and not self._is_copy_of_row(leaf):
                return Loss(RowWarning.COLUMN_LOST, (column,), column)
        return None

    def _missing(self, value: Any, path: Path, kind: Kind, *, inherits: bool) -> Iterator[tuple[Path, Any, Kind]]:
        """Each text or file in `value` that is not accounted for. With `inherits`, all inside content is content."""
        if isinstance(value, str):
            # That a prompt mentions a file does not account for the column that holds it.
            if value in self.accounted and not (inherits and kind is not Kind.CONTENT and is_image(value)):
                return
            if (inner := _as_structure(value)) is not None:
                yield from self._missing(inner, path, kind, inherits=inherits)
            elif is_image(value) or not is_written(value, self.accounted):
                yield path, value, kind
        elif isinstance(value, dict):
            for name, item in value.items():
                own = kind if kind is Kind.BOOKKEEPING else kind_of_field(str(name))
                if own is Kind.UNKNOWN and inherits:
                    own = kind
                if name != "role":
                    yield from self._missing(item, (*path, str(name)), own, inherits=inherits)
        elif isinstance(value, list | tuple):
            for item in value:
                yield from self._missing(item, path, kind, inherits=inherits)
        elif isinstance(value, bytes):
            yield path, value, kind

    def _was_taken(self, image: str | bytes) -> bool:
        """Datasets often repeat the name of a row's image in another column."""
        return isinstance(image, str) and PurePosixPath(image.replace("\\", "/")).name in self.image_names

    def _is_copy_of_row(self, text: str) -> bool:
        """Many datasets also hold each row in some model's prompt format, as Alpaca does in `text`."""
        whole = Audit({}, self.shape, self.notes, text)
        parts = [self.fields.get(column) for column in self.shape.columns]
        missing = whole._missing(parts, (), Kind.CONTENT, inherits=False)
        return self.shape.is_chat and all(kind is Kind.BOOKKEEPING for _, _, kind in missing)


def _is_image(leaf: str | bytes) -> bool:
    return isinstance(leaf, bytes) or is_image(leaf)


def _is_wordy(text: str) -> bool:
    return any(map(str.isalpha, text[:100]))


def _is_tool_definition(path: Path) -> bool:
    return path[0] in TOOL_COLUMNS or path[1:2] == ("tools",)


def _changes_tokens(column: str, value: Any) -> bool:
    """Whether a column beside token ids says which of them to train, where documents end, or what they show."""
    is_mask = "mask" in column and column not in _MASKS_THAT_SAY_NOTHING
    return bool(value) and (is_mask or column in ("seq_lengths", "pixel_values"))


def _as_structure(text: str) -> Any:
    """The list or object that the text spells out, or None."""
    try:
        value = from_cell(text, "")
    except BadRow:
        return None
    return None if value is text else value
