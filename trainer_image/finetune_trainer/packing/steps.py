"""Which examples form each optimizer step: a function of the data, the seed and the batch setting alone."""

import bisect
import math
import threading

import numpy as np

from finetune_api.spec.training import TrainingSpec
from finetune_trainer.packing.documents import Indices


class StepSchedule:
    def __init__(self, lengths: Indices, training: TrainingSpec) -> None:
        self._lengths = lengths
        self._training = training
        self._latest_epoch: tuple[int, Indices, Indices] | None = None
        self._lock = threading.Lock()
        self._steps_before_epoch = [0]
        """The number of steps before each epoch, extended on demand because a token budget makes epochs differ."""
        self.total = training.max_steps or self._steps_in(training.epochs or 0)

    def examples(self, step: int) -> tuple[int, Indices]:
        """Returns the epoch (from 0) and the example indices of a step (from 1)."""
        epoch, offset = self._epoch_and_offset(step)
        order, bounds = self._order_and_bounds(epoch)
        return epoch, order[bounds[offset] : bounds[offset + 1]]

    def _steps_in(self, epochs: float) -> int:
        """Counts steps as transformers' Trainer does, which rounds epochs times the steps of an epoch up."""
        whole = int(epochs)
        steps = sum(map(self._count_steps, range(whole)))
        if epochs == whole:
            return steps
        in_last = self._count_steps(whole)
        return steps + math.ceil(epochs * in_last) - whole * in_last

    def _epoch_and_offset(self, step: int) -> tuple[int, int]:
        if self._training.batch_size:
            return divmod(step - 1, self._count_steps(0))
        before = self._steps_before_epoch
        # Another thread prefetches steps, and without the lock both threads could append the same epoch.
        with self._lock:
            while before[-1] < step:
                before.append(before[-1] + self._count_steps(len(before) - 1))
        epoch = bisect.bisect_left(before, step) - 1
        return epoch, step - 1 - before[epoch]

    def _count_steps(self, epoch: int) -> int:
        if self._training.batch_size:
            return math.ceil(len(self._lengths) / self._training.batch_size)
        return len(self._order_and_bounds(epoch)[1]) - 1

    def _order_and_bounds(self, epoch: int) -> tuple[Indices, Indices]:
        """Returns the epoch's order of examples, and the index in it at which each step starts."""
        latest = self._latest_epoch  # The other thread may replace it at any moment.
        if latest is None or latest[0] != epoch:
            order = np.arange(len(self._lengths))
            if self._training.shuffle:
                # RandomState's stream is frozen, so a run resumed under a newer numpy keeps its order.
                np.random.RandomState([self._training.seed, epoch]).shuffle(order)
            latest = self._latest_epoch = (epoch, order, step_bounds(self._lengths[order], self._training))
        return latest[1:]


def step_bounds(lengths: Indices, training: TrainingSpec) -> Indices:
    """Returns the index at which each step starts, followed by the end of the last one."""
    if training.tokens_per_step is None:
        return np.append(np.arange(0, len(lengths), training.batch_size), len(lengths))
    tokens_before = np.append(0, np.cumsum(lengths))
    bounds = [0]
    while (start := bounds[-1]) < len(lengths):
        end = np.searchsorted(tokens_before, tokens_before[start] + training.tokens_per_step, side="right") - 1
        bounds.append(max(int(end), start + 1))
    return np.array(bounds)
