"""The batch source for stored examples. It builds each step's micro-batches one step ahead, in a background thread."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise, takewhile

import numpy as np
from numpy.typing import NDArray

from finetune_trainer.data.examples import Examples
from finetune_trainer.objectives.objective import Objective
from finetune_trainer.packing.batch_source import BatchSource, Collator, StepBatch
from finetune_trainer.packing.documents import Document, Indices
from finetune_trainer.packing.image_feed import ImageFeed
from finetune_trainer.packing.packer import MicroBatch
from finetune_trainer.packing.packs import common_prefixes, prefix_order
from finetune_trainer.packing.steps import StepSchedule, step_bounds

Scores = dict[str, NDArray[np.float32]]
"""The results of one scoring pass: an array of [examples, sequences] for each split."""

_TRAIN, _HELD_OUT = "train", "eval"
_PREFIX_SAMPLE = 256
_MIN_SHARED_PREFIX_FRACTION = 0.05


class Feed(BatchSource):
    def __init__(
        self, train: Examples, held_out: Examples | None, objective: Objective, images: ImageFeed | None
    ) -> None:
        self._splits = {_TRAIN: train} | ({_HELD_OUT: held_out} if held_out else {})
        self._objective = objective
        self._images = images
        self._schedule = StepSchedule(train.lengths, objective.training)
        self._builder = ThreadPoolExecutor(max_workers=1, thread_name_prefix="feed")
        self._ahead: dict[int, Future[list[MicroBatch]]] = {}
        self.total_steps = self._schedule.total
        self.scores = {scoring.name: self._unknown_scores() for scoring in objective.scoring_passes()}
        """The scores of each of the objective's scoring passes. They are NaN until the pass runs before step 1."""

    def has_shared_prefixes(self, *, is_split: bool) -> bool:
        """Returns whether computing shared prefixes once is worthwhile, with or without context parallelism.

        The sequences of one example always share their prompt, and so do the answers that are sampled for one.
        Otherwise the decision rests on one step's worth of examples, taken evenly from the dataset.
        """
        encoder = self._objective.encoder
        if encoder.sequences_per_example > 1 or self._objective.training.answers_per_prompt > 1:
            return True
        split = _TRAIN if self.total_steps else _HELD_OUT
        examples = self._splits[split]
        examples_in_a_step = int(step_bounds(examples.lengths[:_PREFIX_SAMPLE], self._objective.training)[1])
        indices = np.linspace(0, len(examples) - 1, examples_in_a_step, dtype=int).tolist()
        sample = [document for index in indices for document in self._documents(split, index, epoch=0)]
        shared = common_prefixes([sample[index] for index in prefix_order(sample)], is_split=is_split)
        return bool(shared.sum() >= _MIN_SHARED_PREFIX_FRACTION * sum(map(len, sample)))

    def training_step(self, step: int, collator: Collator) -> StepBatch:
        wanted = self._ahead.get(step) or self._builder.submit(self._build_step, step, collator)
        self._ahead = {}
        if step < self.total_steps:
            self._ahead[step + 1] = self._builder.submit(self._build_step, step + 1, collator)
        return StepBatch(wanted.result())

    def held_out(self, collator: Collator) -> Iterator[MicroBatch]:
        """Yields the held-out micro-batches, always for epoch 0, so that masked-lm masks the same tokens each time."""
        values = self._batch_values(_HELD_OUT, np.arange(len(self._splits[_HELD_OUT])))
        for indices in self._held_out_batches():
            yield from self._collate(_HELD_OUT, indices, 0, values, collator)

    def prompts(self, step: int) -> list[Document]:
        """Returns a step's examples, for a source that samples answers to them."""
        epoch, indices = self._schedule.examples(step)
        self._splits[_TRAIN].ensure_unchanged()
        return [document for index in indices.tolist() for document in self._documents(_TRAIN, index, epoch)]

    def held_out_prompts(self) -> list[Document]:
        indices = range(len(self._splits[_HELD_OUT]))
        return [document for index in indices for document in self._documents(_HELD_OUT, index, epoch=0)]

    def batches_to_score(self) -> list[tuple[str, Indices]]:
        """Returns the split and the examples of each first-epoch step that the run reaches, and of each held-out batch.

        Scoring in these batches packs the examples as step 1 will, so a score and that step agree to the last bit.
        """
        steps = map(self._schedule.examples, range(1, self.total_steps + 1))
        batches = [(_TRAIN, indices) for _, indices in takewhile(lambda step: step[0] == 0, steps)]
        if _HELD_OUT in self._splits:
            batches += [(_HELD_OUT, indices) for indices in self._held_out_batches()]
        return batches

    def scoring_batch(self, split: str, indices: Indices, collator: Collator) -> list[MicroBatch]:
        return self._collate(split, indices, 0, {}, collator)

    def _unknown_scores(self) -> Scores:
        return {split: np.full(own.sequence_lengths.shape, np.nan, np.float32) for split, own in self._splits.items()}

    def _held_out_batches(self) -> list[Indices]:
        bounds = step_bounds(self._splits[_HELD_OUT].lengths, self._objective.training)
        return [np.arange(start, end) for start, end in pairwise(bounds)]

    def _build_step(self, step: int, collator: Collator) -> list[MicroBatch]:
        epoch, indices = self._schedule.examples(step)
        return self._collate(_TRAIN, indices, epoch, self._batch_values(_TRAIN, indices), collator)

    def _batch_values(self, split: str, indices: Indices) -> dict[str, float]:
        assert not any(np.isnan(own[split][indices]).any() for own in self.scores.values()), "a scoring pass is due"
        self._splits[split].ensure_unchanged()
        return self._objective.batch_values(self._splits[split], indices)

    def _collate(
        self, split: str, indices: Indices, epoch: int, batch_values: Mapping[str, float], collator: Collator
    ) -> list[MicroBatch]:
        def read(index_in_batch: int) -> Sequence[Document]:
            index = int(indices[index_in_batch])
            scores = {name: own[split][index] for name, own in self.scores.items()}
            return [
                document.with_sequence_values({**batch_values, **{name: own[number] for name, own in scores.items()}})
                for number, document in enumerate(self._documents(split, index, epoch))
            ]

        examples = self._splits[split]
        examples.ensure_unchanged()  # Reading a memory-mapped file that was truncated would kill the process.
        micro_batches = collator.micro_batches(examples.sequence_lengths[indices], read)
        examples.ensure_unchanged()
        return micro_batches

    def _documents(self, split: str, index: int, epoch: int) -> Sequence[Document]:
        examples = self._splits[split]
        documents = [
            replace(own, example=index, sequence_values={**own.sequence_values, **examples.values_of(index)})
            for own in self._objective.documents(examples[index], epoch, index)
        ]
        if self._images is None:
            return documents
        return [self._images.attach(document, examples.images_of(index)) for document in documents]
