"""Reads the label column of a row, so that a label is the same whichever file format holds it."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finetune_trainer.data.readers.rows import BadRow
from finetune_trainer.data.shapes.fields import as_text, from_cell, kind_of

Cell = str | tuple[str, ...]
"""One label, or the items of a list."""

MAX_LABEL_CHARACTERS = 200
_FLOAT = re.compile(r"-?\d+\.(0+|\d+[eE]\+\d\d)", re.ASCII)
_MISSING = frozenset({"", "NaN", "NULL", "#N/A", "<NA>", "\\N"})
"""What programs write into a table for a missing value. Words such as None and NA may be real labels."""
_HAS_SEVERAL_ITEMS = re.compile(r"\[.*(,.*\]|[^\]])", re.DOTALL)


def read_cell(value: Any, column: str) -> Cell:
    try:
        value = from_cell(value, column)
    except BadRow as error:  # A label such as [other] only looks like a list.
        if _HAS_SEVERAL_ITEMS.fullmatch(value.strip()):
            raise BadRow(f'field {column} is not a readable list; write it as JSON, as in ["a", "b"]') from error
    if isinstance(value, list):
        return tuple(_label(item, column) for item in value)
    return _label(value, column)


def _label(value: Any, column: str) -> str:
    if isinstance(value, dict | list | bytes):
        raise BadRow(f"field {column} must be a label or a flat list of labels, and holds {kind_of(value)}")
    label = "" if value is None else as_text(value, column).strip()
    if label in _MISSING:
        raise BadRow(f"it has no label in field {column}")
    if len(label) > MAX_LABEL_CHARACTERS or "\n" in label:
        problem = f"field {column} holds a text, while a label is one line of up to {MAX_LABEL_CHARACTERS} characters"
        raise BadRow(f"{problem}; check spec.dataset.columns.label")
    if "\0" in label or label != label.encode(errors="replace").decode():
        raise BadRow(f"the label {label!a} is not valid text")
    # pandas writes whole numbers as floats once a column has had a missing value, and NumPy always does.
    is_whole = _FLOAT.fullmatch(label) and (number := Decimal(label)) == int(number)
    return str(int(number)) if is_whole else label


class LabelCells:
    """The cell of every stored example. Each distinct cell is kept once."""

    def __init__(self) -> None:
        self._numbers: dict[Cell, int] = {}
        self._of_examples = [np.empty(0, np.int32)]

    def add(self, cells: Sequence[Cell]) -> None:
        numbers = [self._numbers.setdefault(cell, len(self._numbers)) for cell in cells]
        self._of_examples.append(np.array(numbers, np.int32))

    @property
    def distinct(self) -> list[Cell]:
        return list(self._numbers)

    @property
    def of_examples(self) -> NDArray[np.int32]:
        """For each example, the index of its cell in `distinct`."""
        return np.concatenate(self._of_examples)
