"""Decides which labels the model has, and gives every example the ids of its own."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.data.class_labels import contradiction, plain_spelling
from finetune_trainer.data.labels.cells import LabelCells
from finetune_trainer.data.labels.names import NamedCells, in_order, label_error, name_cells
from finetune_trainer.data.labels.store import ExampleLabels
from finetune_trainer.data.prepared import Labels
from finetune_trainer.data.row_warnings import listed
from finetune_trainer.data.sources.model_classifier import MULTI_LABEL, ClassifierConfig

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class LabelledExamples:
    """What the choice needs to know about all stored examples."""

    cells: LabelCells
    digests: NDArray[np.uint64]
    """A hash of each example's tokens."""
    from_training_sources: int
    """The number of examples before those of evalUri."""
    train: NDArray[np.int64]
    is_held_out: Mask
    place_of: Callable[[int], str]
    """Returns the location of an example's row."""


@dataclass(frozen=True)
class LabelChoice:
    labels: Labels
    of_examples: ExampleLabels
    warnings: list[str]

    def of_split(self, examples: NDArray[Any]) -> ExampleLabels:
        return replace(self.of_examples, of_examples=self.of_examples.of_examples[examples])

    def digest(self) -> bytes:
        """Returns a hash of the labels and of each example's, which does not depend on how the files wrote them."""
        own = self.of_examples
        described = json.dumps([own.names, own.outputs, self.labels.multi_label, own.sets])
        return hashlib.sha256(described.encode() + own.of_examples.astype("<i4").tobytes()).digest()


def require_classifier(own: ClassifierConfig | None) -> ClassifierConfig:
    if own is None or len(own.names) < 2:  # A single output is a score, and no choice between labels.
        message = "a job of no steps needs a model that already predicts labels; train one first, and name its output"
        raise JobError(Reason.MODEL_UNSUPPORTED, message, "spec.model.uri")
    return own


def choose_labels(
    examples: LabelledExamples, own: ClassifierConfig | None, *, only_evaluates: bool, is_from_a_run: bool
) -> LabelChoice:
    """`own` is the head of the model that the job starts from, if that has one.

    A label that only evalUri has gets no output, so that the held-out rows never change what is trained.
    """
    cell_of = examples.cells.of_examples
    distinct, rows = examples.cells.distinct, None if only_evaluates else len(cell_of)
    named = name_cells(distinct, rows, lambda cell: examples.place_of(int(np.argmax(cell_of == cell))))
    warnings: list[str] = []
    if only_evaluates:
        own = require_classifier(own)
        multi_label = own.problem_type == MULTI_LABEL if own.problem_type else named.multi_label
        labels = Labels(names=list(own.names), multi_label=multi_label)
        named = _as_the_models(named, labels, warnings.append, is_from_a_run=is_from_a_run)
    else:
        cells = np.unique(cell_of[: examples.from_training_sources]).tolist()
        if named.multi_label and all(isinstance(distinct[cell], str) for cell in cells):
            raise label_error("evalUri has lists of labels, and the training rows do not; write both in one way")
        found = in_order({*named.positions, *(name for cell in cells for name in named.names[cell])})
        labels = Labels(names=found, multi_label=named.multi_label)
        warnings += _check_trainable(found, own)
    names = [*labels.names, *in_order({name for cell in named.names for name in cell} - set(labels.names))]
    ids = {name: number for number, name in enumerate(names)}
    sets: dict[tuple[int, ...], int] = {}
    set_of_cell = [sets.setdefault(tuple(sorted(ids[name] for name in cell)), len(sets)) for cell in named.names]
    of_examples = ExampleLabels(names, len(labels.names), list(sets), np.array(set_of_cell, np.int32)[cell_of])
    choice = LabelChoice(labels, of_examples, warnings)
    warnings[:0] = _untrained_labels(choice, examples, only_evaluates=only_evaluates)
    set_names = [", ".join(names[label] for label in one_set) for one_set in sets]
    everything = np.arange(len(cell_of))
    warnings += contradiction(of_examples.of_examples, everything, set_names, examples.digests, examples.place_of)
    return choice


def _check_trainable(names: list[str], own: ClassifierConfig | None) -> Iterator[str]:
    if len(names) < 2:
        held = f"only the label {names[0]!r}" if names else "no label"
        advice = "Check the label column, and that maxRows does not read only the start of a sorted file"
        raise label_error(f"the training rows have {held}, and a classifier needs at least two. {advice}")
    kept = set(ClassifierConfig.of_job(Labels(names=names)).rows_in(own).values())
    if own and kept and (lost := [name for row, name in enumerate(own.names) if row not in kept]):
        yield f"no row has these labels of the model, so the result cannot give them any more: {listed(lost)}"


def _as_the_models(named: NamedCells, own: Labels, warn: Callable[[str], None], *, is_from_a_run: bool) -> NamedCells:
    """Renames the labels that the rows spell differently from the model, or give as the ids of its id2label."""
    if len(set(own.names)) < len(own.names):
        raise JobError(Reason.MODEL_UNSUPPORTED, "its id2label names a label twice; rename one", "spec.model.uri")
    if not own.multi_label and any(len(cell) != 1 for cell in named.names):
        raise label_error("the rows have lists of labels, and the model gives each row exactly one")
    if named.positions and len(named.positions) != len(own.names):
        sizes = f"{len(named.positions):,} items, and the model has {len(own.names):,} labels"
        raise label_error(f"the rows' lists of 0 and 1 have {sizes}; give one item for each label")
    found = in_order({name for cell in named.names for name in cell})
    by_id = {str(number): name for number, name in enumerate(own.names)}
    spellings = {plain_spelling(name): name for name in own.names}
    if set(found) <= by_id.keys() and not any(name.lstrip("+-").isdigit() for name in own.names):
        # A run sorts its labels, so their ids need not be those of a ClassLabel or of any other list.
        if is_from_a_run and found and own.names != ["false", "true"]:
            raise label_error(
                f"the rows give their labels as numbers, and the model was trained on names ({listed(own.names)}), "
                "which the dataset may number in another order; write the names, or give a file with its ClassLabel"
            )
        renamed = {name: by_id[name] for name in found}
    elif len(spellings) == len(own.names):
        renamed = {name: spellings.get(plain_spelling(name), name) for name in found}
    else:
        renamed = {name: name for name in found}
    if changes := [f"{name} as {new}" for name, new in renamed.items() if name != new]:
        warn(f"the labels are read by the model's id2label: {listed(changes)}")
    return named._replace(names=[tuple(renamed[name] for name in cell) for cell in named.names])


def _untrained_labels(choice: LabelChoice, examples: LabelledExamples, *, only_evaluates: bool) -> Iterator[str]:
    """Names the held-out labels that the model cannot have learned, and refuses held-out rows that have no other."""
    names, outputs = choice.of_examples.names, choice.of_examples.outputs
    held_out, trained = choice.of_split(examples.is_held_out), choice.of_split(examples.train).counts()
    present = [label for label, count in enumerate(held_out.counts()) if count]
    unknown = [label for label in present if label >= outputs]
    if unknown and unknown == present:
        known = "the model's" if only_evaluates else "those of the training rows"
        raise label_error(
            f"none of the held-out labels ({listed(names[label] for label in unknown)}) is among {known} "
            f"({listed(names[:outputs])}); use the same names in both"
        )
    describe = partial(_rows_with, held_out, np.flatnonzero(examples.is_held_out), examples.place_of)
    if unknown:
        yield describe(unknown, "has a label that the model was never trained on, and so counts as wrong")
    if not only_evaluates and (unseen := [label for label in present if label < outputs and not trained[label]]):
        yield describe(unseen, "has a label that this job never trains, since no training row has it")


def _rows_with(
    held_out: ExampleLabels,
    examples: NDArray[np.int64],
    place_of: Callable[[int], str],
    labels: Sequence[int],
    problem: str,
) -> str:
    wanted = set(labels)
    rows = examples[np.array([not wanted.isdisjoint(own) for own in held_out.sets])[held_out.of_examples]]
    subject = "1 held-out row" if len(rows) == 1 else f"each of {len(rows):,} held-out rows"
    names = listed(held_out.names[label] for label in labels)
    return f"{subject} {problem}: {names} (first: {place_of(int(rows[0]))})"
