"""Turns the distinct cells of a label column into names, and refuses a column that does not hold classes."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.data.class_labels import spelling_variants
from finetune_trainer.data.labels.cells import Cell
from finetune_trainer.data.row_warnings import listed

MAX_LABELS = 10_000
LABEL_FIELD = "spec.dataset.columns.label"
_FEW_LABELS = 30
_MAX_DISTINCT_SHARE = 0.9
"""Labels recur. If there are more than `_FEW_LABELS`, and more than this many for each row, they are texts or ids."""
_BOOLEANS = frozenset({"true", "false"})
_GAPS = frozenset({"na", "n/a", "nan", "none", "null", "-", "?"})
_SET, _UNSET = frozenset({"1", "true"}), frozenset({"0", "false"})
_INTEGER = re.compile(r"[-+]?\d{1,100}", re.ASCII)
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?%?", re.ASCII | re.IGNORECASE)
_SEPARATOR = re.compile(r"\s*[,;|]\s*")


class NamedCells(NamedTuple):
    names: list[tuple[str, ...]]
    """The labels of each distinct cell."""
    multi_label: bool
    positions: list[str]
    """If the lists are multi-hot, the label of each position. The model gets an output for each, used or not."""


def name_cells(cells: Sequence[Cell], rows: int | None, place_of: Callable[[int], str]) -> NamedCells:
    """`place_of(i)` returns the location of the first row that has cell i.

    If the number of `rows` is given, labels have to recur.
    """
    multi_label = any(isinstance(cell, tuple) for cell in cells)
    names = [cell if isinstance(cell, tuple) else (cell,) for cell in cells]
    words = {name.lower() for own in names for name in own}
    width = len(names[0])
    # As ids, such lists could only be [0, 1] in every row, so this is no guess.
    if width > 1 and all(len(own) == width for own in names) and words <= _SET | _UNSET:
        positions = list(map(str, range(width)))
        chosen = [tuple(str(i) for i, mark in enumerate(own) if mark.lower() in _SET) for own in names]
        return NamedCells(chosen, multi_label, positions)
    if words <= _BOOLEANS:  # JSON writes true, pandas True, and Excel TRUE.
        names = [tuple(name.lower() for name in own) for own in names]
    first_cells: dict[str, int] = {}
    for number, own in enumerate(names):
        for name in own:
            first_cells.setdefault(name, number)

    def place(name: str) -> str:
        return place_of(first_cells[name])

    if not multi_label:
        _refuse_joined_labels(first_cells, place)
    _refuse_gaps(first_cells, place)
    _refuse_measurements(first_cells, place)
    _refuse_too_many(first_cells, None if multi_label else rows)
    _refuse_spelling_variants(first_cells, place)
    for number, own in enumerate(names):
        if len(set(own)) < len(own):
            problem = f"{place_of(number)}: its list has a label twice"
            raise label_error(f"{problem}; list each label once, or give every row a list of 0 and 1 of one length")
    return NamedCells(names, multi_label, [])


def in_order(names: Iterable[str]) -> list[str]:
    """Sorts labels, by value if all of them are integers."""
    ordered = sorted(names)
    return sorted(ordered, key=int) if all(map(_INTEGER.fullmatch, ordered)) else ordered


def label_error(message: str) -> JobError:
    return JobError(Reason.DATASET_INVALID, message, LABEL_FIELD)


def _refuse_joined_labels(names: Collection[str], place: Callable[[str], str]) -> None:
    """Refuses a cell such as "a, b" if its parts are labels too, since it would be learned as a class of its own."""
    for name in names:
        parts = _SEPARATOR.split(name)
        if len(parts) > 1 and all(part in names for part in parts):
            problem = f"{place(name)}: {name!r} joins several labels, and would be learned as a class of its own"
            raise label_error(f'{problem}; write a JSON list such as ["a", "b"], or rename that class')


def _refuse_gaps(names: Collection[str], place: Callable[[str], str]) -> None:
    """Refuses a word such as NA among numbers or booleans, where it stands for a missing value."""
    words = [name for name in names if not (_NUMBER.fullmatch(name) or name.lower() in _BOOLEANS)]
    if words and len(names) - len(words) > 1 and all(word.lower() in _GAPS for word in words):
        problem = f"{place(words[0])}: {words[0]!r} looks like a missing label, and would be learned as a class"
        raise label_error(f"{problem}; remove those rows, or give that class another name")


def _refuse_measurements(names: Collection[str], place: Callable[[str], str]) -> None:
    fraction = next((name for name in names if not _INTEGER.fullmatch(name)), None)
    if fraction is not None and all(map(_NUMBER.fullmatch, names)):
        raise label_error(
            f"{place(fraction)}: the label {fraction} is not a whole number, so the task is regression, which is not "
            "supported; round the values to a few classes, or if they name classes, put a letter before each"
        )


def _refuse_too_many(names: Collection[str], rows: int | None) -> None:
    found = f"the label column has {len(names):,} different values"
    if rows and len(names) > max(_FEW_LABELS, _MAX_DISTINCT_SHARE * rows):
        problem = f"{found} in {rows:,} rows, such as {next(iter(names))!r:.60}, so it holds texts or ids"
        raise label_error(f"{problem}; name the column that holds each row's class")
    if len(names) > MAX_LABELS:
        raise label_error(f"{found}, and at most {MAX_LABELS:,} labels can be trained; merge the rare ones")


def _refuse_spelling_variants(names: Collection[str], place: Callable[[str], str]) -> None:
    if groups := spelling_variants(names):
        variants = listed(" / ".join(group) for group in groups)
        raise label_error(
            f"{place(groups[0][1])}: some labels differ only in case or spacing: {variants}. Write each in one way, "
            "or if they are different classes, give them different names"
        )
