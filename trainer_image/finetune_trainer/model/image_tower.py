"""Loads the frozen vision tower and its projector as a separate model.

Every rank holds a full copy outside FSDP, so a rank without an image has no collective to join.
"""

import copy
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.model.architecture import Architecture
from finetune_trainer.model.build import BuildSettings
from finetune_trainer.model.images import Tower, image_features
from finetune_trainer.model.loading import copy_out_of_files
from finetune_trainer.model.overrides import with_override
from finetune_trainer.model.plain_checkpoint import dequantizing

_LANGUAGE_MODELS = ("language_model", "text_model")


def load_tower(architecture: Architecture, directory: Path, settings: BuildSettings) -> Tower:
    model_class = dequantizing(_without_language_model(architecture.model_class), directory, settings.dtype)
    model, report = model_class.from_pretrained(
        directory,
        config=_without_audio(architecture.config),
        attn_implementation="sdpa",
        dtype=settings.dtype,
        device_map=settings.mesh.device,
        local_files_only=True,
        use_kernels=False,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        message = (
            f"Its files lack {len(missing)} of the tower's weights, such as {missing[0]}. Use a complete checkpoint."
        )
        raise JobError(Reason.MODEL_UNSUPPORTED, message, "spec.model.uri")
    if settings.mesh.device.type == "cpu":
        copy_out_of_files(model)
    return partial(image_features, model.base_model.requires_grad_(False))


def _without_audio(config: Any) -> Any:
    """Returns a config from which Gemma 4 builds no audio tower, since that would only take memory."""
    config = copy.deepcopy(config)
    if hasattr(config, "audio_config"):
        config.audio_config = None
    return config


def _without_language_model(model_class: Any) -> Any:
    def __init__(model: Any, *arguments: Any, **options: Any) -> None:
        model_class.__init__(model, *arguments, **options)
        for name in _LANGUAGE_MODELS:
            if hasattr(model.base_model, name):
                setattr(model.base_model, name, nn.Identity())
        model.lm_head = nn.Identity()
        model.all_tied_weights_keys = {}
        model._keys_to_ignore_on_load_unexpected = {".*"}

    return with_override(model_class, "__init__", __init__)
