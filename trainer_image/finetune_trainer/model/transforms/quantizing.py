"""Replaces each weight that the loader has quantized with its codes and scales.

They are plain frozen parameters, which FSDP shards along the first dimension like any other.
"""

from dataclasses import fields
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from finetune_trainer.kernels.quantized_data import QuantizedData
from finetune_trainer.kernels.quantized_weight import QuantizedWeight
from finetune_trainer.model.build import ModelBuild
from finetune_trainer.model.parameters import Slot, gathered, slots
from finetune_trainer.model.quantized_targets import in_quantized_layout, is_quantized_transposed


def hold_quantized(build: ModelBuild) -> None:
    """Installs the codes and scales. This must run after LoRA, as PEFT looks for its targets among the parameters."""
    # Use the model's order, because FSDP needs the same order on every rank and the loading order can differ.
    for module, name in [slot for slot in slots(build.hf_model) if slot in build.quantized]:
        quantized = build.quantized.pop((module, name))
        dtype = getattr(module, name).dtype
        delattr(module, name)
        build.kept_in_fp32.discard((module, name))
        for part, value in zip(part_names(name), quantized, strict=True):
            empty = torch.empty(value.shape, dtype=value.dtype, device="meta")
            module.register_parameter(part, nn.Parameter(empty, requires_grad=False))
            build.values[module, part] = value
        module_class: Any = type(module)
        module.__class__ = _with_weight_property(module_class, name, type(quantized), dtype)


def part_names(name: str) -> list[str]:
    return [f"{name}_{part.name}" for part in fields(QuantizedData)]


def quantized_slots(model: nn.Module) -> dict[str, Slot]:
    """Returns the weights that are held quantized, by their paths."""
    return {
        f"{path}.{name}": (module, name)
        for path, module in model.named_modules()
        for name in getattr(type(module), "quantized_weights", ())
    }


def gathered_and_dequantized(slot: Slot) -> torch.Tensor:
    """Collective. Returns a whole quantized weight, dequantized to fp32."""
    module, name = slot
    data_class = type(getattr(module, name).quantized)
    quantized = data_class(*(gathered(getattr(module, part)) for part in part_names(name)))
    return in_quantized_layout(module, quantized.dequantize(torch.float32))


@cache
def _with_weight_property(module_class: Any, name: str, data_class: type[QuantizedData], dtype: torch.dtype) -> Any:
    """Returns a subclass in which `name` is a property that gives a QuantizedWeight.

    The subclass keeps the class name, because patches and `runtime.fsdpWrap` match classes by name.
    """
    members = {
        name: property(partial(_weight, name, data_class, dtype)),
        "quantized_weights": (*getattr(module_class, "quantized_weights", ()), name),
        "__module__": module_class.__module__,
    }
    return type(module_class.__name__, (module_class,), members)


def _weight(name: str, data_class: type[QuantizedData], dtype: torch.dtype, module: nn.Module) -> QuantizedWeight:
    quantized = data_class(*(getattr(module, part) for part in part_names(name)))
    return QuantizedWeight(quantized, dtype, is_quantized_transposed(module))
