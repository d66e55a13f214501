"""The teacher for the student's start-up check. The job's real teacher gets a start-up check of its own."""

import torch

from finetune_trainer.model.heads.divergence import LogitFactors
from finetune_trainer.packing.packs import Pack

_WIDTH = 16
_VOCABULARY = 120
"""A little less than a miniature's, so that the check covers heads of different sizes."""


class RandomTeacher:
    """Its distribution at a position depends on the target alone, and so is the same in every layout."""

    def __init__(self) -> None:
        generator = torch.Generator().manual_seed(0)
        self._embedding, self._head = torch.randn(2, _VOCABULARY, _WIDTH, generator=generator)

    def logit_factors(self, pack: Pack) -> LogitFactors:
        device = pack.targets.device
        return LogitFactors(self._embedding.to(device)[pack.targets % _VOCABULARY], self._head.to(device))
