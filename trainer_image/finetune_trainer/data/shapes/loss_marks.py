"""Reads the marks with which datasets for other trainers exclude a message, or a part of it, from the loss."""

from itertools import groupby
from typing import Any, NamedTuple

from finetune_trainer.data.readers.rows import BadRow
from finetune_trainer.data.row_warnings import RowWarning
from finetune_trainer.data.shapes.fields import TrackedFields, as_list, is_set

UNTRAINED_START, UNTRAINED_END = "Zq7skip", "Zq7train"
"""The markers that enclose an untrained part, so that it can be found in the template's output."""

_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
"""The spellings of true and false. They are strings, because every cell of a table is text."""
_TRAINED_IF = {
    **dict.fromkeys(("weight", "train", "training", "trainable", "loss"), True),
    **dict.fromkeys(("loss_mask", "step_loss_mask", "loss_scale", "loss_weight"), True),
    **dict.fromkeys(("mask", "masked"), False),
}


class Piece(NamedTuple):
    text: str
    is_trained: bool = True


def loss_mark(fields: TrackedFields) -> bool | None:
    """Returns whether these fields ask for training, or None if they do not say."""
    marks = []
    for name in filter(fields.__contains__, _TRAINED_IF):
        value = fields.peek(name)
        truth = _truth(value)
        if name == "weight" and truth is None and value is not None:
            raise BadRow(f"field {fields.path(name)} must be 0 or 1")
        is_recorded_loss = name == "loss" and isinstance(value, float)
        if truth is not None and not is_recorded_loss:
            fields.take(name)
            marks.append(truth == _TRAINED_IF[name])
        elif is_set(value) and not is_recorded_loss:
            fields.take(name)
            fields.notes.add(RowWarning.WEIGHT_NOT_APPLIED, name)
    return all(marks) if marks else None


def split_by_offsets(pieces: list[Piece], fields: TrackedFields, name: str) -> list[Piece]:
    """Splits the text by Axolotl's character ranges. Ranges include their end, and uncovered text is not trained."""
    if not (ranges := fields.take(name)):
        return pieces
    text = "".join(piece.text for piece in pieces)
    trained = bytearray(len(text))
    untrained = []
    for index, given in enumerate(as_list(ranges, fields.path(name))):
        place = f"{fields.path(name)}[{index}]"
        detail = TrackedFields(given if isinstance(given, dict) else {}, place, fields.notes)
        begin, last, mark = detail.take("begin_offset"), detail.take("end_offset"), loss_mark(detail)
        if mark is None or not (type(begin) is type(last) is int and 0 <= begin <= last and begin < len(text)):
            raise BadRow(
                f"field {place} needs train, and begin_offset and end_offset within the {len(text)} characters"
            )
        detail.note_unused()
        end = min(last + 1, len(text))
        if mark:
            trained[begin:end] = b"\1" * (end - begin)
        else:
            untrained.append((begin, end))
    at = 0
    for piece in pieces:
        if not piece.is_trained:
            untrained.append((at, at + len(piece.text)))
        at += len(piece.text)
    for begin, end in untrained:
        trained[begin:end] = bytes(end - begin)
    runs = groupby(zip(text, trained, strict=True), key=lambda item: item[1])
    return [Piece("".join(character for character, _ in run), bool(flag)) for flag, run in runs]


def with_untrained_marks(pieces: list[Piece]) -> str:
    """Joins the pieces, with markers around the untrained ones.

    The markers go inside any leading or trailing white space of the text, so that templates can still trim it.
    """
    marked = "".join(
        piece.text if piece.is_trained or not piece.text.strip() else UNTRAINED_START + piece.text + UNTRAINED_END
        for piece in pieces
    )
    if marked.lstrip().startswith(UNTRAINED_START):
        space, _, rest = marked.partition(UNTRAINED_START)
        marked = space + rest.removesuffix(rest.lstrip()) + UNTRAINED_START + rest.lstrip()
    if marked.rstrip().endswith(UNTRAINED_END):
        rest, _, space = marked.rpartition(UNTRAINED_END)
        marked = rest.rstrip() + UNTRAINED_END + rest.removeprefix(rest.rstrip()) + space
    return marked


def _truth(value: Any) -> bool | None:
    return _TRUTH.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None
