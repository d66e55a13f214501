"""What every objective provides, and how a spec's `training.objective` finds it.

An objective's module imports torch only for type checking, because preparation loads it too.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from finetune_api.metrics import LOWEST_LOSS, BestMetric
from finetune_api.spec.training import TrainingSpec, objective_family
from finetune_trainer.data.encoder import RowEncoder
from finetune_trainer.data.examples import Example, Examples
from finetune_trainer.model.heads.head import Head
from finetune_trainer.packing.documents import Document, Indices

if TYPE_CHECKING:
    from torch import Tensor

    from finetune_trainer.model.forward import Forward
    from finetune_trainer.model.heads.divergence import Teacher


class LossSums(NamedTuple):
    """Sums over the examples of one micro-batch. The trainer divides each by the step's total `Objective.count`."""

    loss: "Tensor"
    metrics: "dict[str, Tensor]"
    """The objective's metrics by camelCase name.

    They reach metrics.jsonl, the status, the trackers, Prometheus and the report.
    """


@dataclass(frozen=True)
class ScoringPass:
    """A forward pass over the stored examples before step 1, with the weights that the run starts from.

    Each sequence gets one number, which its document then carries as a sequence value. The numbers are kept in the
    output, so that a restarted job need not compute them again.
    """

    name: str
    """The name of the sequence value. The file in the output is NAME.npz."""
    description: str
    """The phrase that follows the word "Scoring" in the status and the log."""
    score: "Callable[[Forward], Tensor]"
    """The function that computes the scores, as [examples, sequences]."""


@dataclass(frozen=True)
class Objective(ABC):
    """Turns rows into examples, and gives the loss on them. It sees neither packing nor context parallelism."""

    head: ClassVar[Head]
    encoder: ClassVar[type[RowEncoder]]
    allows_dropout: ClassVar[bool] = True
    """Whether the model's own dropout stays on."""
    best_metric: ClassVar[BestMetric] = LOWEST_LOSS
    """The held-out metric that decides `select: best`, early stopping and the verdict."""

    training: TrainingSpec
    model_config: Any
    tokenizer_dir: Path | None
    temperature: float = 1
    """The temperature at which answers are sampled, for an objective that trains on them."""
    teacher: "Teacher | None" = None
    """The loaded model of spec.teacher."""

    @classmethod
    def variant(cls, training: TrainingSpec) -> "type[Objective]":
        """Returns the class for these settings, for an objective whose settings decide what its rows are."""
        return cls

    @abstractmethod
    def documents(self, example: Example, epoch: int, index: int) -> Sequence[Document]:
        """Returns each sequence's inputs, targets and named values.

        Anything random must follow from the seed, epoch and index, so that a restart changes nothing.
        """

    def batch_values(self, examples: Examples, indices: Indices) -> dict[str, float]:
        """Returns sequence values that depend on a whole batch, of which the loss sees only one micro-batch.

        `indices` are the examples of a step over all ranks, or all held-out examples. Each document gets every value.
        """
        return {}

    def scoring_passes(self) -> Sequence[ScoringPass]:
        return ()

    def count(self, documents: Sequence[Document]) -> int:
        """Returns what one example adds to the divisor of a step's loss. By default that is its trained tokens."""
        return sum(document.trained_tokens for document in documents)

    @abstractmethod
    def loss(self, forward: "Forward") -> LossSums:
        """Returns the summed loss and metrics of one micro-batch.

        An idle rank has a micro-batch without examples. Its sums must still be computed from `forward`, so that it
        joins every collective.
        """

    def for_miniature(self) -> Self:
        """Returns the objective as the start-up check runs it, on random weights and tokens."""
        return self

    def check_example(self, documents: Sequence[Document], random: np.random.RandomState) -> Sequence[Document]:
        """Makes an example for the start-up check from random documents of one length that share their first half.

        An objective whose loss reads named values must add them here, as the check has no stored examples.
        """
        return documents


def find_objective(training: TrainingSpec) -> type[Objective]:
    return _family_class(training.objective).variant(training)


def find_head(objective: str) -> Head:
    return _family_class(objective).head


def _family_class(name: str) -> type[Objective]:
    """Returns the class `OBJECTIVE` from this package's module for the objective's family, such as `masked_lm`."""
    module = import_module(f"{__package__}.{objective_family(name).replace('-', '_')}")
    objective: type[Objective] = module.OBJECTIVE
    return objective
