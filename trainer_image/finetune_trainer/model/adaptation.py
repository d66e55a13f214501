"""Decides which layers a job adapts, and reads the adapter that it starts from.

The prepare pod runs this too, so that an invalid job is refused before it gets a GPU.
"""

from pathlib import Path
from typing import NamedTuple

import torch

from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.training import LoraSpec
from finetune_trainer.model.architecture import find_architecture
from finetune_trainer.model.earlier_adapter import EarlierAdapter
from finetune_trainer.model.heads.head import Head
from finetune_trainer.model.lora_targets import (
    check_mergeable,
    resolved_lora,
    target_layers,
    without_shared,
    without_unloadable,
)

_FIRST_RULES_WITHOUT_SHARED_LAYERS = 4


class Adaptation(NamedTuple):
    lora: LoraSpec | None
    earlier: EarlierAdapter | None
    named_width: int | None = None
    """The summed input and output sizes of the layers in `lora.targetModules`. It is set only for new adapters."""


def find_adaptation(
    spec: FineTuneJobSpec, head: Head, directory: Path, *, has_adapter: bool, token_rules: int
) -> Adaptation:
    """Returns the resolved LoRA settings, and the adapter that the job starts from if it has one.

    `directory` holds the model's config and that adapter. A run keeps the `token_rules` that it began with, so that a
    resume adapts the same layers as its checkpoints.
    """
    lora, on_every_layer = spec.lora, token_rules == 1
    if not (has_adapter or (lora and (lora.target_modules or lora.experts or not on_every_layer))):
        return Adaptation(lora, None)
    architecture = find_architecture(directory, head, trust_remote_code=spec.model.trust_remote_code)
    with torch.device("meta"):
        model = architecture.build("eager")
    earlier = EarlierAdapter.read(directory, architecture) if has_adapter else None
    if lora and not earlier:
        lora = without_unloadable(lora, model)
        if token_rules >= _FIRST_RULES_WITHOUT_SHARED_LAYERS:
            lora = without_shared(lora, model)
    lora = lora and resolved_lora(lora, model, earlier)
    if lora and spec.output.merged:
        check_mergeable(lora, model)
    named_width = None
    if spec.lora and spec.lora.target_modules and not earlier:
        layers = target_layers(model, spec.lora.target_modules).values()
        named_width = sum(sum(layer.get_parameter("weight").shape) for layer in layers)
    return Adaptation(lora, earlier, named_width)
