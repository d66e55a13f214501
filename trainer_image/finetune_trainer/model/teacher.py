"""A frozen model whose next-token distributions another model is trained towards."""

from dataclasses import dataclass

import torch

from finetune_trainer.model.build import ModelBuild
from finetune_trainer.model.heads.divergence import LogitFactors
from finetune_trainer.model.heads.language import logit_factors
from finetune_trainer.packing.packs import Pack

_PASSES_BETWEEN_RESETS = 1000
"""FSDP notes each unit's forward pass until a backward pass, which never comes. A reset drops those notes, but makes it
gather the embedding and the head again."""


@dataclass
class FrozenTeacher:
    """It runs on the very packs that are trained, so it shares their prefixes and their split among ranks."""

    build: ModelBuild
    _passes: int = 0

    @torch.no_grad()
    def logit_factors(self, pack: Pack) -> LogitFactors:
        """FSDP reshards its root unit only after a backward pass, so the head's weight stays whole for the caller."""
        root = self.build.fsdp_root
        self._passes += 1
        # An unsharded teacher lacks this method, and so does FSDP in older versions of torch.
        if self._passes % _PASSES_BETWEEN_RESETS == 0 and (reset := getattr(root, "reset_iter_state", None)):
            reset()
        factors: LogitFactors = root(lambda: logit_factors(root, pack))
        return factors
