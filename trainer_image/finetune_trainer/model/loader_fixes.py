"""Four ways in which transformers' loader goes wrong once parameters are sharded, each with its remedy."""

from fnmatch import fnmatch
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter

from finetune_trainer.model.parameters import Slot, slots


def thaw(model: nn.Module) -> None:
    """A plain load thaws every parameter and a sharded one does not, which would tie the result to the layout."""
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.is_floating_point())


def converted_across_rows(model: nn.Module) -> set[Slot]:
    """Parameters that have to be converted whole and cut afterwards.

    transformers cuts each tensor of the file before it converts them. That is right for stacking experts, but it
    silently mixes up rows where the conversion joins, splits or permutes them, as with fused projections.
    """
    converters = (rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightConverter))
    targets = [
        target.strip("^$.").replace("\\", "")
        for converter in converters
        if not _stacks_experts(converter.operations)
        for target in converter.target_patterns
    ]
    paths = {module: path for path, module in model.named_modules()}
    return {
        slot
        for slot in slots(model)
        if any(fnmatch(f"{paths[slot[0]]}.{slot[1]}", f"*{target}*") for target in targets)
    }


def _stacks_experts(operations: list[Any]) -> bool:
    first, *later = operations
    stacks = type(first) is MergeModulelist and first.dim == 0
    return stacks and all(type(operation) is Concatenate and operation.dim != 0 for operation in later)


def take_out_empty_experts(model: nn.Module) -> dict[Slot, torch.Tensor]:
    """With more ranks than experts some ranks hold none, and transformers fails when it stacks their zero tensors."""
    taken: dict[Slot, torch.Tensor] = {}
    for module, name in slots(model):
        parameter = getattr(module, name)
        if "Experts" in type(module).__name__ and isinstance(parameter, DTensor) and not parameter.to_local().numel():
            taken[module, name] = parameter
            setattr(module, name, None)
    return taken


def skip_initialisers(model: nn.Module) -> None:
    """Every parameter comes from the files, so only buffers need them, and some cannot compute with a DTensor."""
    for module in model.modules():
        if next(module.buffers(), None) is None:
            vars(module)["_is_hf_initialized"] = True
