"""This rank's packs for each step, built one step ahead."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from finetune_api.spec.training import TrainingSpec
from finetune_trainer.data.prepared import Examples
from finetune_trainer.objectives.reading import Reader
from finetune_trainer.packing.assignment import Table
from finetune_trainer.packing.documents import Document, Indices
from finetune_trainer.packing.layout import Layout
from finetune_trainer.packing.packs import Pack
from finetune_trainer.packing.steps import Steps, step_bounds


@dataclass(frozen=True)
class Batch:
    packs: list[Pack]
    lengths: Indices
    """Of all the step's examples, on whichever rank."""


class Feed:
    def __init__(
        self, examples: Examples, training: TrainingSpec, read: Reader, layout: Layout, table: Table, rank: int
    ) -> None:
        self.steps = Steps(np.asarray(examples.lengths, np.int64), training)
        self._examples, self._training, self._read = examples, training, read
        self._layout, self._table, self._rank = layout, table, rank
        self._builder = ThreadPoolExecutor(max_workers=1, thread_name_prefix="feed")
        self._ahead: dict[int, Future[Batch]] = {}

    def training_batch(self, step: int) -> Batch:
        wanted = self._ahead.get(step) or self._builder.submit(self._build_step, step)
        self._ahead = {step + 1: self._builder.submit(self._build_step, step + 1)} if step < self.steps.total else {}
        return wanted.result()

    def evaluation_packs(self, examples: Examples) -> Iterator[Pack]:
        """Always as in the first epoch, so that masked-lm losses can be compared over time."""
        for start, end in pairwise(step_bounds(np.asarray(examples.lengths, np.int64), self._training)):
            yield from self._build(examples, np.arange(start, end), epoch=0).packs

    def _build_step(self, step: int) -> Batch:
        epoch, indices = self.steps.examples(step)
        return self._build(self._examples, indices, epoch)

    def _build(self, examples: Examples, indices: Indices, epoch: int) -> Batch:
        def read(place: int) -> Document:
            return self._read(examples, int(indices[place]), epoch)

        lengths = np.asarray(examples.lengths[indices], np.int64)
        return Batch(self._layout.packs(lengths, read, self._table, self._rank), lengths)
