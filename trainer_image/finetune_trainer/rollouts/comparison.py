"""Compares the sampler's log-probabilities with the trainer's, and finds the cause if they differ.

The loss weights each token by the ratio of the two. That corrects for rounding, but it would also hide a sampler that
draws from another model, whose answers teach little or the wrong thing.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np
import torch

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.hardware import Precision
from finetune_trainer.data.examples import common_length
from finetune_trainer.model.forward import Forward
from finetune_trainer.objectives.on_policy import COMPARED_TOKENS, GAP_SUM, IS_COMPARED, comparison_sums
from finetune_trainer.packing.batch_source import Collator
from finetune_trainer.packing.documents import Document
from finetune_trainer.packing.packer import MicroBatch
from finetune_trainer.packing.packs import prefix_order

SAMPLER_FIELD = "spec.runtime.sampler"
_TOLERANCES: dict[Precision, float] = {"fp32": 0.001, "fp16": 0.025, "bf16": 0.1}
"""The limits of the mean absolute difference between the two log-probabilities of a token, over many tokens."""
_SCATTER = 3
"""How far the difference at a single position may exceed that limit, as a multiple of it."""
_MAX_WIDENING = 5
"""The cap on that. Samples that would need more cannot show that the sampler is sound, and so do not pass."""

_DIAGNOSED_ANSWERS = 8
_TEMPERATURE_RANGE, _BISECTIONS = 16, 8
_EXPLAINED = 0.5
"""Another temperature is the cause if it leaves at most this fraction of the gap."""


class TrainedModel(Protocol):
    """The parts of the engine that sampled batches need."""

    collator: Collator
    precision: Precision

    def infer(
        self, compute: Callable[[Forward], torch.Tensor], micro_batches: Sequence[MicroBatch]
    ) -> list[torch.Tensor]: ...

    def non_finite(self, problem: str, updates: int) -> JobError: ...


def collate(documents: Sequence[Document], collator: Collator) -> list[MicroBatch]:
    """Each answer is an example of its own, so a large group can be divided among micro-batches and ranks."""
    lengths = np.array([[len(document)] for document in documents])
    rows = np.array([document.example for document in documents])
    return collator.micro_batches(lengths, lambda index: [documents[index]], groups=rows) if documents else []


def mean_gap(sums: Mapping[str, float]) -> float:
    return sums[GAP_SUM] / sums[COMPARED_TOKENS] if sums[COMPARED_TOKENS] else 0


def tolerance(documents: Sequence[Document], precision: Precision, temperature: float) -> float:
    """Returns the largest mean gap that rounding explains in these samples.

    A mean over few positions scatters, and a low temperature magnifies the rounding at the rare positions where two
    tokens nearly tie. Answers that begin alike get the same logits there, so such positions count once.
    """
    compared = [own for own in documents if np.any(own.token_values[IS_COMPARED])]
    ordered = [compared[index] for index in prefix_order(compared)]
    shared = [0, *(common_length(before.identity, own.identity) for before, own in pairwise(ordered))]
    positions = sum(min(own.trained_tokens, len(own) - prefix) for own, prefix in zip(ordered, shared, strict=False))
    widening = 1 + _SCATTER / min(temperature, 1) / math.sqrt(max(positions, 1))
    return _TOLERANCES[precision] * min(widening, _MAX_WIDENING)


@dataclass(frozen=True)
class Comparison:
    """Every method is collective, and gives the same result on all ranks."""

    model: TrainedModel
    temperature: float

    def gap(self, documents: Sequence[Document], temperature: float | None = None) -> float:
        """Returns the mean gap from a forward pass of its own, for samples that are not trained."""

        def sums(forward: Forward) -> torch.Tensor:
            logprobs = forward.token_logprobs(temperature or self.temperature)
            own = comparison_sums(forward, logprobs)
            return torch.stack([own[GAP_SUM], own[COMPARED_TOKENS]])

        collator = self.model.collator
        own = torch.stack(self.model.infer(sums, collate(documents, collator))).sum(dim=0)
        gap_sum, tokens = collator.mesh.data.sum_(own).tolist()
        return mean_gap({GAP_SUM: gap_sum, COMPARED_TOKENS: tokens})

    def problem(self, gap: float, documents: Sequence[Document]) -> str | None:
        """Returns what is wrong if the gap is beyond rounding. `documents` are the samples that it is the mean of."""
        precision = self.model.precision
        if gap <= _TOLERANCES[precision] or gap <= (limit := tolerance(documents, precision, self.temperature)):
            return None
        problem = (
            f"its log-probabilities differ from the trainer's by {gap:.2g} on average, and rounding in {precision} "
            f"explains at most {limit:.2g}"
        )
        documents = documents[:_DIAGNOSED_ANSWERS]
        temperature = self._likeliest_temperature(documents)
        if self.gap(documents, temperature) <= _EXPLAINED * self.gap(documents):
            return f"{problem}. They are those of temperature {temperature:.2g}, and not {self.temperature:g}"
        return f"{problem}. No other temperature fits them, so it has stale or other weights, or computes differently"

    def _likeliest_temperature(self, documents: Sequence[Document]) -> float:
        """Finds the temperature with the smallest gap, by bisection on the sign of the gap's slope."""
        low, high = self.temperature / _TEMPERATURE_RANGE, self.temperature * _TEMPERATURE_RANGE
        for _ in range(_BISECTIONS):
            middle = math.sqrt(low * high)
            is_falling = self.gap(documents, 1.02 * middle) < self.gap(documents, middle / 1.02)
            low, high = (middle, high) if is_falling else (low, middle)
        return math.sqrt(low * high)


def mismatch(sampler: str, step: int, problem: str, precision: Precision) -> JobError:
    if sampler != "builtin":
        advice = "Set runtime.sampler to builtin and run the job again"
    elif precision != "fp32":
        advice = "Set runtime.precision to fp32 and run the job again"
    else:
        advice = "Please report this with the model's name"
    message = f"At step {step} the {sampler} sampler is not the model in training: {problem}. The step was not taken."
    return JobError(Reason.SAMPLER_MISMATCH, f"{message} {advice}.", SAMPLER_FIELD)
