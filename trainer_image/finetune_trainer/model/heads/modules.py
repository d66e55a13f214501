"""Finds the modules of a sequence-classification head, which are trained whole and never quantized."""

import re
from typing import Any

from torch import nn

from finetune_trainer.data.sources.model_classifier import CLASS_SUFFIX
from finetune_trainer.model.parameters import Slot

LANGUAGE_HEAD = re.compile(r"(lm_head|embed_out|cls|decoder|vocab_(transform|layer_norm|projector))\.")
"""The start of the names of a language head's tensors, which a model with a sequence head has no use for."""


def head_modules(model: Any) -> dict[str, nn.Module]:
    """Returns the head's outermost modules by path, or nothing for a language model.

    They are the modules with weights beside the backbone, and the pooler that BERT keeps inside its backbone.
    """
    if not type(model).__name__.endswith(CLASS_SUFFIX):
        return {}
    backbone = model.base_model
    modules = {f"{model.base_model_prefix}.pooler": getattr(backbone, "pooler", None), **dict(model.named_children())}
    return {
        path: module
        for path, module in modules.items()
        if isinstance(module, nn.Module) and module is not backbone and next(module.parameters(), None) is not None
    }


def head_layers(model: Any) -> set[nn.Module]:
    return {layer for module in head_modules(model).values() for layer in module.modules()}


def head_slots(model: Any) -> dict[str, Slot]:
    return {
        f"{path}.{name}": (layer, name)
        for prefix, module in head_modules(model).items()
        for path, layer in module.named_modules(prefix=prefix)
        for name, _ in layer.named_parameters(recurse=False)
    }


def output_slots(model: Any) -> dict[str, Slot]:
    """Returns the weight and bias of the head's last layer, which have one row for each output."""
    slots = head_slots(model)
    layers = [layer for layer, _ in slots.values() if getattr(layer, "out_features", 0) == model.config.num_labels]
    return {name: slot for name, slot in slots.items() if slot[0] in layers[-1:]}
