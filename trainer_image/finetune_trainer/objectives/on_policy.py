"""What an objective provides if it trains on answers that the model has just sampled. `rollouts/` supplies those."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from finetune_trainer.data.examples import Example
from finetune_trainer.data.prompt_encoder import PromptEncoder
from finetune_trainer.model.heads.head import CAUSAL_LM
from finetune_trainer.objectives.objective import Objective
from finetune_trainer.packing.documents import Document, next_token_document

if TYPE_CHECKING:
    from torch import Tensor

    from finetune_trainer.model.forward import Forward

# These name the token values of a sampled document.
SAMPLER_LOGPROBS = "samplerLogprobs"
REFERENCE_TOKEN_LOGPROBS = "referenceTokenLogprobs"
"""The log-probabilities under the starting weights. They are present only if `TrainingSpec.keeps_reference`."""
ADVANTAGES = "advantages"
IS_COMPARED = "isCompared"
"""1 where the sampler and the trainer compute the same function, and so must agree."""

GAP_SUM, COMPARED_TOKENS = "samplerGapSum", "comparedTokens"

_CHECK_LOGPROB = -5
"""About the log-probability of a random token in the miniature's vocabulary."""


class OnPolicyObjective(Objective):
    """The stored examples are prompts. The loss must add `comparison_sums` to its metrics."""

    head = CAUSAL_LM
    encoder = PromptEncoder
    allows_dropout = False  # The model that is trained must be the one that was sampled.

    def documents(self, example: Example, epoch: int, index: int) -> Sequence[Document]:
        return [next_token_document(*sequence) for sequence in example]

    @abstractmethod
    def advantages(self, rewards: Sequence[float | None]) -> list[float]:
        """Returns the advantage of each answer to one prompt. An answer that no grader has scored has no reward."""

    def check_example(self, documents: Sequence[Document], random: np.random.RandomState) -> Sequence[Document]:
        (document,) = documents
        tokens = document.trained_tokens
        values = {
            name: random.normal(_CHECK_LOGPROB, 0.5, tokens) for name in (SAMPLER_LOGPROBS, REFERENCE_TOKEN_LOGPROBS)
        }
        # Advantages of both signs could cancel, and leave a loss whose relative error means nothing.
        values |= {ADVANTAGES: random.uniform(0.5, 1.5, tokens), IS_COMPARED: np.ones(tokens)}
        return [replace(document, token_values=values)]


def comparison_sums(forward: "Forward", logprobs: "Tensor") -> "dict[str, Tensor]":
    """Returns the sums from which the mean gap between the trainer's and the sampler's log-probabilities follows."""
    is_compared = forward.token_values(IS_COMPARED)
    gaps = (logprobs.detach() - forward.token_values(SAMPLER_LOGPROBS)).abs()
    return {GAP_SUM: (gaps * is_compared).sum(), COMPARED_TOKENS: is_compared.sum()}
