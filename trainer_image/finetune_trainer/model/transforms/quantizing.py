"""Replaces each weight that the loader has quantized with its NF4 codes and scales.

They are plain frozen parameters, which FSDP shards along the first dimension like any other.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import nn

from finetune_trainer.kernels.nf4 import Nf4Data, dequantize_nf4
from finetune_trainer.kernels.nf4_weight import Nf4Weight
from finetune_trainer.model.build import ModelBuild
from finetune_trainer.model.nf4_targets import in_nf4_layout, is_quantized_transposed
from finetune_trainer.model.parameters import Slot, gathered, slots


def hold_in_nf4(build: ModelBuild) -> None:
    """Installs the NF4 parameters. This must run after LoRA, as PEFT looks for its targets among the parameters."""
    # Use the model's order, because FSDP needs the same order on every rank and the loading order can differ.
    for module, name in [slot for slot in slots(build.hf_model) if slot in build.quantized]:
        quantized = build.quantized.pop((module, name))
        dtype = getattr(module, name).dtype
        delattr(module, name)
        build.kept_in_fp32.discard((module, name))
        for part, value in zip(nf4_parameter_names(name), quantized, strict=True):
            empty = torch.empty(value.shape, dtype=value.dtype, device="meta")
            module.register_parameter(part, nn.Parameter(empty, requires_grad=False))
            build.values[module, part] = value
        module_class: Any = type(module)
        module.__class__ = _with_nf4_property(module_class, name, dtype)


def nf4_parameter_names(name: str) -> list[str]:
    return [f"{name}_{part}" for part in Nf4Data._fields]


def nf4_slots(model: nn.Module) -> dict[str, Slot]:
    """Returns the weights that are held in NF4, by their paths."""
    return {
        f"{path}.{name}": (module, name)
        for path, module in model.named_modules()
        for name in getattr(type(module), "nf4_weights", ())
    }


def gathered_and_dequantized(slot: Slot) -> torch.Tensor:
    """Collective. Returns a whole NF4 weight, dequantized to fp32."""
    module, name = slot
    quantized = Nf4Data(*(gathered(getattr(module, part)) for part in nf4_parameter_names(name)))
    return in_nf4_layout(module, dequantize_nf4(quantized, torch.float32))


@cache
def _with_nf4_property(module_class: Any, name: str, dtype: torch.dtype) -> Any:
    """Returns a subclass in which `name` is a property that gives an Nf4Weight.

    The subclass keeps the class name, because patches and `runtime.fsdpWrap` match classes by name.
    """
    members = {
        name: property(partial(_weight, name, dtype)),
        "nf4_weights": (*getattr(module_class, "nf4_weights", ()), name),
        "__module__": module_class.__module__,
    }
    return type(module_class.__name__, (module_class,), members)


def _weight(name: str, dtype: torch.dtype, module: nn.Module) -> Nf4Weight:
    quantized = Nf4Data(*(getattr(module, part) for part in nf4_parameter_names(name)))
    return Nf4Weight(quantized, dtype, is_quantized_transposed(module))
