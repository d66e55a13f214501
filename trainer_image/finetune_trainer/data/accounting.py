"""Checks that every part of a row is in its examples, is metadata, or is listed in spec.dataset.ignore.

This runs after a row is encoded. It walks the row as it was read and looks for each value in the text that was
tokenized. It does not rely on any one row shape, so a value that a reader or a shape overlooks is still noticed.
"""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.data.answer_column import AnswerUse
from finetune_trainer.data.chat.coverage import is_written, without_markup
from finetune_trainer.data.readers.json_values import Number
from finetune_trainer.data.readers.rows import BadRow, normal_name
from finetune_trainer.data.row_warnings import OMISSIONS, RowNotes, RowWarning, listed
from finetune_trainer.data.shapes.bookkeeping import Kind, is_image, is_prose, is_recording, kind_of_field, names_images
from finetune_trainer.data.shapes.detect import TOOL_COLUMNS, RowShape
from finetune_trainer.data.shapes.fields import RowFields, as_text, from_cell, is_set

IGNORE_FIELD = "spec.dataset.ignore"
_KEYWORDS = frozenset(normal_name(word) for word in OMISSIONS.values() if word)
_CONTAINERS = frozenset({"messages", "content", "parts", "value", "text"})
"""Generic container names. They identify no particular field, so an error names the field inside them instead."""
_ANSWER_NAME = re.compile(r"(answer|completion|response|reply|output|ideal|target|expected|solution|truth)s?\Z")
_FORMATTED_NAME = re.compile(r"((full|formatted|chat)_)?(text|prompt)|formatted(_chat)?")
_WORD = re.compile(r"\w+")
_LONGEST_ROLE = 20
_PLAIN_WORD = re.compile(r"(?!(true|false|null|yes|no|on|off|y|n)\Z)[a-z_]\w*\Z", re.IGNORECASE | re.ASCII)
_MAX_PROBLEMS_SHOWN = 3

FieldPath = tuple[str, ...]


class Omission(NamedTuple):
    """A part of a row that would be left out of training."""

    warning: RowWarning
    names: FieldPath
    """The entries of spec.dataset.ignore that each allow this omission. The error message suggests the first."""
    subject: str = ""
    """The field that would be lost."""


@dataclass(frozen=True)
class IgnoreList:
    """The data that the user allows to be left out, through spec.dataset.ignore."""

    words: Sequence[str] = ()
    allows_all: bool = False
    """Whether every omission is allowed, for resuming a run that began when omissions only drew a warning.

    Such a run has to get the same examples again.
    """

    def allows(self, *names: str) -> bool:
        return self.allows_all or any(normal_name(word) in map(normal_name, names) for word in self.words)

    @property
    def columns(self) -> frozenset[str]:
        """The ignored columns, which are not read at all.

        Keywords such as `tools` are excluded. They only permit an omission, and whatever the template can write is
        still trained.
        """
        return frozenset(map(normal_name, self.words)) - _KEYWORDS

    def refusal(self, omissions: dict[Omission, str], *, only_evaluated: bool) -> JobError:
        """Returns the error for these omissions, each of which maps to the location of the first row that has it."""
        by_row: dict[tuple[str, RowWarning], list[str]] = {}
        for omission, place in omissions.items():
            by_row.setdefault((place, omission.warning), []).extend(filter(None, [omission.subject]))
        problems = [
            (f"{place}: field {listed(subjects)}: " if subjects else f"{place}: ")
            + warning.text(only_evaluated=only_evaluated)
            for (place, warning), subjects in by_row.items()
        ]
        return self.refusal_for(
            ". ".join(problems[:_MAX_PROBLEMS_SHOWN]), *(omission.names[0] for omission in omissions)
        )

    def refusal_for(self, problem: str, *names: str) -> JobError:
        words = (word if _PLAIN_WORD.match(word) else json.dumps(word) for word in dict.fromkeys([*self.words, *names]))
        line = f"ignore: [{', '.join(words)}]"
        return JobError(
            Reason.DATASET_INVALID, f"{problem}. To leave this data out, set in spec.dataset: {line}", IGNORE_FIELD
        )


@dataclass
class Audit:
    """Compares one row with the text that was tokenized from it, to find what was lost."""

    fields: RowFields
    """The row's fields, without the images that were extracted for training."""
    shape: RowShape
    notes: RowNotes
    """The encoder's warnings, which say what it knowingly left out."""
    accounted: str
    """The text that was tokenized, and the parts that were left out for a known reason."""
    has_chosen_columns: bool = False
    image_paths: Collection[str] = ()
    """The paths of the images that were extracted for training."""
    answers: AnswerUse = AnswerUse()  # noqa: RUF009

    def omissions(self) -> Iterator[Omission]:
        for warning, subjects in self.notes.items():
            if word := OMISSIONS.get(warning):
                yield Omission(warning, (word,), min(subjects, default="") if warning is RowWarning.IMAGES_LOST else "")
            elif warning is RowWarning.WEIGHT_NOT_APPLIED:
                yield from (Omission(warning, (name,), name) for name in sorted(subjects))
        for column, value in self.fields.items():
            if column == self.shape.label:
                continue  # It is read whole, or else the row is a bad one.
            if column in self.shape.columns or column in self.shape.extras:
                if self.shape.name != "pre-tokenized" and column != "chat_template_kwargs":
                    yield from self._omissions_in_read_column(column, value)
            elif is_set(value) and value != "[]" and (lost := self._omission_in_unread_column(column, value)):
                # If other images of the row are trained, suggest the column's name, since `images` would allow too
                # much.
                words = ("images", column) if lost is RowWarning.IMAGES_LOST else (column,)
                yield Omission(lost, words[::-1] if self.image_paths else words, column)

    def _omissions_in_read_column(self, column: str, value: Any) -> Iterator[Omission]:
        for path, leaf, kind in self._leaves(value, (column,), Kind.CONTENT, inherits=False):
            if _is_tool_definition(path):
                # Templates write a tool's schema in forms of their own, so only its name can be looked for.
                if path[-1] == "name" and RowWarning.TOOLS_LOST not in self.notes and not self._is_accounted(leaf):
                    yield Omission(RowWarning.TOOLS_LOST, ("tools", column), column)
            elif kind is Kind.CONTENT and self._is_accounted(leaf):
                continue
            elif is_image(leaf):
                if not (self._is_trained_image(leaf) or (self._is_accounted(leaf) and not names_images(path[-1]))):
                    yield Omission(RowWarning.IMAGES_LOST, ("images", *path), ".".join(path))
            elif (
                isinstance(leaf, str)
                and (_has_content(leaf, kind) or is_recording(leaf))
                and not self._is_accounted(leaf)
            ):
                field = next((name for name in path[1:] if name not in _CONTAINERS), path[-1])
                yield Omission(RowWarning.FIELD_LOST, (field, *path), ".".join(path))

    def _omission_in_unread_column(self, column: str, value: Any) -> RowWarning | None:
        is_tokenized = self.shape.name == "pre-tokenized"
        may_be_unread = self.has_chosen_columns or is_tokenized
        if column in self.shape.images or (names_images(column) and not self.image_paths):
            return RowWarning.IMAGES_LOST
        if is_tokenized and _changes_tokens(column):
            return RowWarning.COLUMN_LOST
        if RowWarning.TRAILING_TURNS in self.notes and _ANSWER_NAME.search(column) and not may_be_unread:
            return RowWarning.COLUMN_LOST  # It answers the question with which the chat ends.
        # A job that samples its answers trains none of the row's own, so a worked solution is no loss to it.
        is_spare_answer = self.shape.name == "prompt" and bool(_ANSWER_NAME.search(column))
        is_graded = is_spare_answer or self.answers.graders_read(column, self.shape)
        if is_graded and column == self.answers.column:
            return None
        lacks_prompt = self.notes.keys() & {RowWarning.NO_USER_TURN, RowWarning.NO_PROMPT_COLUMN}
        for _, leaf, kind in self._leaves(value, (column,), kind_of_field(column), inherits=True):
            # An image column is lost even if the prompt mentions the file, unless the value is itself prompt text.
            if is_image(leaf) and not (
                self._is_trained_image(leaf) or (kind is Kind.CONTENT and self._is_accounted_verbatim(leaf))
            ):
                return RowWarning.IMAGES_LOST
            if isinstance(leaf, bytes) or is_image(leaf):
                continue
            if is_recording(leaf) and not self._is_accounted_verbatim(leaf):
                return RowWarning.RECORDING_LOST
            may_be_prompt = lacks_prompt and (is_prose(leaf) or (kind is not Kind.BOOKKEEPING and _has_letters(leaf)))
            is_content = may_be_prompt or (not (may_be_unread or is_graded) and _has_content(leaf, kind))
            if is_content and not (self._is_accounted_verbatim(leaf) or self._is_formatted_row(column, leaf)):
                return RowWarning.PROMPT_LOST if may_be_prompt else RowWarning.COLUMN_LOST
        return None

    def _leaves(
        self, value: Any, path: FieldPath, kind: Kind, *, inherits: bool
    ) -> Iterator[tuple[FieldPath, str | bytes, Kind]]:
        """Yields each string or bytes value nested in `value`, with its path and its kind.

        With `inherits`, everything nested in a content field counts as content, including numbers.
        """
        if isinstance(value, str):
            if value.lstrip().startswith(("[", "{")) and value not in self.accounted:
                with suppress(BadRow):  # If parsing fails, it is text that only starts like a list or an object.
                    value = from_cell(value, "")
            if isinstance(value, str):
                yield path, value, kind
                return
        if isinstance(value, dict):
            for name, item in value.items():
                if name == "role" and len(str(item)) <= _LONGEST_ROLE:
                    continue
                own = (
                    kind if kind is Kind.BOOKKEEPING else Kind.CONTENT if name == "value" else kind_of_field(str(name))
                )
                inherited = kind if own is Kind.UNKNOWN and inherits else own
                yield from self._leaves(item, (*path, str(name)), inherited, inherits=inherits)
        elif isinstance(value, list | tuple):
            for item in value:
                yield from self._leaves(item, path, kind, inherits=inherits)
        elif isinstance(value, bytes):
            yield path, value, kind
        elif inherits and kind is Kind.CONTENT and type(value) in (int, Number) and _is_input(path[-1]):
            yield path, as_text(value, ""), kind

    def _is_accounted(self, leaf: str | bytes) -> bool:
        """Checks a value of a column that was read. The match is loose, as a template may trim, quote or reorder it."""
        return isinstance(leaf, str) and is_written(leaf, self.accounted)

    def _is_accounted_verbatim(self, leaf: str | bytes) -> bool:
        """Checks a value of a column that was not read. It counts as a copy only if its words appear consecutively."""
        return isinstance(leaf, str) and (leaf in self.accounted or _words(leaf) in self._accounted_words)

    @cached_property
    def _accounted_words(self) -> str:
        return _words(self.accounted)

    def _is_trained_image(self, image: str | bytes) -> bool:
        """Datasets often repeat the path of a row's image, or the end of it, in another column."""
        ending = f"/{image.strip()}".replace("\\", "/") if isinstance(image, str) else None
        return ending is not None and any(f"/{path}".endswith(ending) for path in self.image_paths)

    def _is_formatted_row(self, column: str, text: str) -> bool:
        """Many datasets also hold each row in some model's prompt format, as Alpaca does in `text`."""
        if not (self.shape.is_chat and _FORMATTED_NAME.fullmatch(column)):
            return False
        parts = self._leaves([self.fields.get(name) for name in self.shape.columns], (), Kind.CONTENT, inherits=False)
        return all(kind is Kind.BOOKKEEPING or str(part).strip() in text for _, part, kind in parts)


def _has_content(text: str, kind: Kind) -> bool:
    return kind is Kind.CONTENT or (kind is Kind.UNKNOWN and is_prose(text))


def _words(text: str) -> str:
    return f" {' '.join(_WORD.findall(without_markup(text)))} ".replace("  ", "")


def _is_input(name: str) -> bool:
    """Returns whether a number in this field is content. Under a name such as `answer`, it is more likely a score."""
    return not _ANSWER_NAME.search(name)


def _has_letters(text: str) -> bool:
    return any(map(str.isalpha, text[:100]))


def _is_tool_definition(path: FieldPath) -> bool:
    return path[0] in TOOL_COLUMNS or path[1:2] == ("tools",)


def _changes_tokens(column: str) -> bool:
    """Whether a column beside token ids says which of them to train, where documents end, or what they show."""
    return ("mask" in column and column != "special_tokens_mask") or column in ("seq_lengths", "pixel_values")
