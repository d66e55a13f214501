"""dpo, simpo and orpo: make each pair's chosen answer likelier than its rejected one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np

from finetune_trainer.data.examples import IGNORED, Example, Examples
from finetune_trainer.model.heads.head import CAUSAL_LM
from finetune_trainer.objectives.objective import LossSums, Objective, ScoringPass
from finetune_trainer.objectives.preference.encoder import PairEncoder
from finetune_trainer.objectives.preference.values import MEAN_CHOSEN_TOKENS, REFERENCE
from finetune_trainer.packing.documents import Document, Indices, next_token_document

if TYPE_CHECKING:
    from finetune_trainer.model.forward import Forward

_CHECK_BETA = 0.1
_REFERENCE_PASS = ScoringPass(
    REFERENCE, "the pairs with the reference model", lambda forward: forward.sequence_sums(forward.token_logprobs())
)
"""The pass that scores the pairs with DPO's reference model.

That is the model before step 1, so no second model has to be held in memory.
"""


class Preference(Objective):
    head = CAUSAL_LM
    encoder = PairEncoder
    allows_dropout = False  # The loss is a difference of two long sums, which dropout's noise would swamp.

    def documents(self, example: Example, epoch: int, index: int) -> Sequence[Document]:
        return [next_token_document(*sequence) for sequence in example]

    def batch_values(self, examples: Examples, indices: Indices) -> dict[str, float]:
        assert self.training.preference is not None
        if not self.training.preference.nll_weight:
            return {}
        chosen = (examples[index][0] for index in indices.tolist())
        return {MEAN_CHOSEN_TOKENS: float(np.mean([np.count_nonzero(labels[1:] != IGNORED) for _, labels in chosen]))}

    def scoring_passes(self) -> Sequence[ScoringPass]:
        return [_REFERENCE_PASS] if self.training.objective == "dpo" else []

    def count(self, documents: Sequence[Document]) -> int:
        return 1

    def loss(self, forward: "Forward") -> LossSums:
        from finetune_trainer.objectives.preference.losses import summed_loss  # It imports torch.

        return summed_loss(forward, self.training)

    def for_miniature(self) -> Self:
        """Returns the objective with a small beta.

        A steep loss would amplify rounding errors, or leave random pairs with no gradient to compare.
        """
        assert self.training.preference is not None
        preference = self.training.preference.model_copy(update={"beta": _CHECK_BETA})
        return replace(self, training=self.training.model_copy(update={"preference": preference}))

    def check_example(self, documents: Sequence[Document], random: np.random.RandomState) -> Sequence[Document]:
        chosen_tokens = documents[0].trained_tokens
        return [
            document.with_sequence_values({REFERENCE: random.normal(), MEAN_CHOSEN_TOKENS: chosen_tokens})
            for document in documents
        ]


OBJECTIVE = Preference
