"""What an evaluation keeps of the held-out examples besides the objective's sums.

For a language head that is token accuracy, exact match and the worst examples. For a sequence head it is every score.
"""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from finetune_trainer.data.examples import IGNORED
from finetune_trainer.model.forward import Forward, Predictions
from finetune_trainer.model.heads.divergence import Compared, Divergence
from finetune_trainer.packing.documents import Document, Indices

WORST_EXAMPLES = 5


@dataclass(frozen=True)
class Miss:
    """An example in which some trained token is not the one with the highest logit."""

    document: Document
    top_ids: Indices
    """The token with the highest logit at each trained position."""
    loss: float
    """The mean cross-entropy of the trained tokens."""


class CachedForward(Forward):
    """Runs the model once, and gives that one result both to the objective and to the scorecard."""

    def __init__(self, forward: Forward) -> None:
        super().__init__(forward.examples, forward.sequences_per_example, forward.values)
        self._forward = forward

    @cached_property
    def _predictions(self) -> Predictions:
        return self._forward.predictions()

    @cached_property
    def _sequence_scores(self) -> torch.Tensor:
        return self._forward.sequence_scores()

    def sequence_scores(self) -> torch.Tensor:
        return self._sequence_scores

    def summed_cross_entropy(self) -> torch.Tensor:
        return -self._predictions.logprobs.sum()

    def token_logprobs(self, temperature: float = 1) -> torch.Tensor:
        assert temperature == 1, "the held-out examples are scored at temperature 1"
        return self._predictions.logprobs

    def predictions(self) -> Predictions:
        return self._predictions

    def compare(self, divergence: Divergence) -> Compared:
        """Runs the model again, because the predictions do not keep whole distributions."""
        return self._forward.compare(divergence)


@dataclass
class Scorecard:
    examples: int = 0
    right_examples: int = 0
    tokens: int = 0
    right_tokens: int = 0
    worst: list[Miss] = field(default_factory=list)
    scores: dict[int, NDArray[np.float32]] = field(default_factory=dict)
    """A sequence head's scores as [sequences, outputs], by the index of the held-out example."""

    def add_scores(self, forward: CachedForward) -> None:
        for (document, *_), scores in zip(forward.examples, forward.sequence_scores().cpu().numpy(), strict=True):
            assert document.example is not None
            self.scores[document.example] = scores

    def add_tokens(self, forward: CachedForward) -> None:
        """Scores a language head's predictions for a micro-batch.

        Examples of several sequences, such as pairs, have no single right answer and are skipped.
        """
        if forward.sequences_per_example > 1:
            return
        logprobs, top_ids = (tensor.cpu().numpy() for tensor in forward.predictions())
        misses = []
        end = 0
        for (document,) in forward.examples:
            targets = document.targets[document.targets != IGNORED]
            own = slice(end, end + len(targets))
            end = own.stop
            is_right = top_ids[own] == targets
            self.examples += 1
            self.tokens += len(targets)
            self.right_tokens += int(is_right.sum())
            if is_right.all():
                self.right_examples += 1
            else:
                # Drop the images, because a miss is pickled and sent to other ranks.
                text = replace(document, images=())
                misses.append(Miss(text, top_ids[own].copy(), -float(logprobs[own].mean())))
        self.worst = _worst([*self.worst, *misses])

    @classmethod
    def total(cls, parts: list[Self]) -> Self:
        return cls(
            examples=sum(part.examples for part in parts),
            right_examples=sum(part.right_examples for part in parts),
            tokens=sum(part.tokens for part in parts),
            right_tokens=sum(part.right_tokens for part in parts),
            worst=_worst(miss for part in parts for miss in part.worst),
            scores={index: own for part in parts for index, own in part.scores.items()},
        )

    def scores_in_order(self) -> NDArray[np.float32] | None:
        """Returns a sequence head's scores as [examples, sequences, outputs]."""
        return np.stack([self.scores[index] for index in range(len(self.scores))]) if self.scores else None

    def metrics(self) -> dict[str, float]:
        if not self.tokens:
            return {}
        return {"tokenAccuracy": self.right_tokens / self.tokens, "exactMatch": self.right_examples / self.examples}


def _worst(misses: Iterable[Miss]) -> list[Miss]:
    return heapq.nlargest(WORST_EXAMPLES, misses, key=lambda miss: miss.loss)
