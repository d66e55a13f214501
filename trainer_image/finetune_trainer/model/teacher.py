"""A frozen model whose next-token distributions another model is trained towards."""

from dataclasses import dataclass

import torch

from finetune_trainer.model.build import ModelBuild
from finetune_trainer.model.heads.divergence import LogitFactors
from finetune_trainer.model.heads.language import logit_factors
from finetune_trainer.packing.packs import Pack


@dataclass(frozen=True)
class FrozenTeacher:
    """It runs on the very packs that are trained, so it shares their prefixes and their split among ranks."""

    build: ModelBuild

    @torch.no_grad()
    def logit_factors(self, pack: Pack) -> LogitFactors:
        """FSDP reshards its root unit only after a backward pass, so the head's weight stays whole for the caller."""
        root = self.build.fsdp_root
        factors: LogitFactors = root(lambda: logit_factors(root, pack))
        return factors
