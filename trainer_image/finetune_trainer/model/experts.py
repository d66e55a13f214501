"""Finds the routers of a mixture of experts (MoE), and the stacks: tensors that hold all experts of a layer."""

import re
from typing import Any

from torch import nn

_ROUTER = re.compile(r"gate|router|gating")


def expert_stacks(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Returns each stack's module and parameter name by its path, in the order in which PEFT nests adapters."""
    return {
        f"{path}.{name}": (module, name)
        for path, module in model.named_modules()
        if _holds_experts(module)
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim == 3
    }


def has_experts(model: nn.Module) -> bool:
    """Returns whether the model has experts, either stacked or as separate modules."""
    return any(name.endswith("experts") or _holds_experts(module) for name, module in model.named_modules())


def routers(model: nn.Module) -> set[nn.Module]:
    """Returns the MoE routers and all their submodules."""
    return {
        part
        for parent in model.modules()
        for name, child in parent.named_children()
        if _ROUTER.fullmatch(name) and has_experts(parent)
        for part in child.modules()
    }


def is_routed(experts: Any) -> bool:
    """Returns whether the module has transformers' common experts interface, which takes tokens and top-k ids."""
    return hasattr(experts, "has_gate") and hasattr(experts, "is_transposed")


def is_batched(experts: Any) -> bool:
    """Returns whether these are Llama 4's experts, which pass every token through every expert."""
    return type(experts).__name__ == "Llama4TextExperts"


def _holds_experts(module: nn.Module) -> bool:
    return is_routed(module) or "Experts" in type(module).__name__
