"""Freezes a model that is only used for inference. PEFT freezes the base of an adapted one."""

from finetune_trainer.model.build import ModelBuild
from finetune_trainer.model.roles import Frozen


def freeze(build: ModelBuild) -> None:
    if isinstance(build.settings.role, Frozen):
        build.hf_model.requires_grad_(False)
