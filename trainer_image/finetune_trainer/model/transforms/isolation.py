"""The patches that keep packed documents apart outside attention."""

from collections.abc import Collection

from torch import nn

from finetune_trainer.model.build import ModelBuild
from finetune_trainer.model.patches import esm_token_dropout, recurrent_state, rope_length

PATCHES = (recurrent_state, esm_token_dropout, rope_length)


def isolate_documents(build: ModelBuild) -> None:
    settings = build.settings
    if settings.kernel is None:
        return  # With its own attention, the model gets one document at a time.
    disabled = settings.runtime.disabled_patches
    if recurrent_state.NAME not in disabled:
        build.notes += recurrent_state.pass_boundaries(
            build.hf_model, build.kept_in_fp32, settings.mesh, settings.dtype
        )
    build.patches += apply_patches(build.hf_model, disabled)


def apply_patches(model: nn.Module, disabled: Collection[str]) -> list[str]:
    """Applies the enabled patches, and returns the names of those that changed the model."""
    return [patch.NAME for patch in PATCHES if patch.NAME not in disabled and patch.apply(model)]
