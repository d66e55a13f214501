"""A toy objective: cross-entropy in which each trained token has a weight of its own."""

from dataclasses import replace

import numpy as np

from finetune_api.metrics import BestMetric
from finetune_trainer.data.examples import IGNORED
from finetune_trainer.objectives.causal_lm import CausalLm
from finetune_trainer.objectives.objective import LossSums


def with_weights(document, weights):
    return replace(document, token_values={"weight": weights})


class Weighted(CausalLm):
    best_metric = BestMetric(name="evalLikelihood", higher_is_better=True)

    def documents(self, example, epoch, index):
        """The weight depends on the example and on the position, so any value that is out of place shows."""
        (document,) = super().documents(example, epoch, index)
        positions = np.flatnonzero(document.targets != IGNORED)
        return [with_weights(document, (1 + index) / (1 + positions % 3))]

    def check_example(self, documents, random):
        return [with_weights(document, random.uniform(0, 2, document.trained_tokens)) for document in documents]

    def loss(self, forward):
        logprobs = forward.token_logprobs()
        return LossSums(-(forward.token_values("weight") * logprobs).sum(), {"likelihood": logprobs.exp().sum()})


OBJECTIVE = Weighted
