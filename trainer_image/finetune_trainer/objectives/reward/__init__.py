"""reward: give each pair's chosen answer a higher score than its rejected one, with the Bradley-Terry loss."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from finetune_trainer.data.examples import Example
from finetune_trainer.model.heads.head import SEQUENCE_SCORES
from finetune_trainer.objectives.objective import LossSums, Objective
from finetune_trainer.objectives.reward.encoder import ScoredPairEncoder
from finetune_trainer.packing.documents import Document, scored_document

if TYPE_CHECKING:
    from finetune_trainer.model.forward import Forward


@dataclass(frozen=True)
class Reward(Objective):
    head = SEQUENCE_SCORES
    encoder = ScoredPairEncoder
    allows_dropout = False  # As in TRL. The two answers would otherwise be scored by two different networks.

    rejected_weight: float = 1

    def documents(self, example: Example, epoch: int, index: int) -> Sequence[Document]:
        return [scored_document(sequence.input_ids) for sequence in example]

    def count(self, documents: Sequence[Document]) -> int:
        return 1

    def loss(self, forward: "Forward") -> LossSums:
        from torch.nn import functional

        chosen, rejected = forward.sequence_scores()[:, :, 0].unbind(dim=1)
        margins = chosen - self.rejected_weight * rejected
        metrics = {"accuracy": (margins > 0).sum(), "margin": margins.detach().sum()}
        return LossSums(-functional.logsigmoid(margins).sum(), metrics)

    def for_miniature(self) -> Self:
        """Returns the objective with half of the rejected score.

        With random weights the two scores' gradients nearly cancel, which would leave mostly rounding to compare.
        """
        return replace(self, rejected_weight=0.5)


OBJECTIVE = Reward
