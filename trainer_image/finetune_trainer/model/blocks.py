"""Finds the blocks, which are the units of FSDP sharding and of activation checkpointing."""

import logging
import os
from collections.abc import Iterable, Sequence

from torch import nn

from finetune_api.errors import JobError
from finetune_api.reasons import Reason

logger = logging.getLogger(__name__)

WRAP_VARIABLE = "FSDP_TRANSFORMER_CLS_TO_WRAP"
_FIELD = "spec.runtime.fsdpWrap"


def find_blocks(model: nn.Module, fsdp_wrap: Sequence[str]) -> list[nn.Module]:
    """Returns the blocks in module tree order, which unlike a set's order is the same on every rank."""
    asked = _trimmed(fsdp_wrap) or _trimmed(os.environ.get(WRAP_VARIABLE, "").split(","))
    present = {type(module).__name__ for module in model.modules() if _can_be_a_block(module, model)}
    if asked and not asked & present:
        message = f"The model has no {_listed(asked)} to shard. Its classes are {_listed(present)}."
        raise JobError(Reason.INVALID_SPEC, message, _FIELD)
    if absent := asked - present:
        logger.warning("The model has no %s; sharding by %s only", _listed(absent), _listed(asked & present))

    # A model's own list can name classes that it does not contain, as ESM's does.
    blocks = _instances(model, asked or set(getattr(model, "_no_split_modules", None) or ()))
    if not asked and not _holds_repeated_blocks(model, blocks):
        blocks = _instances(model, {type(block).__name__ for block in _largest_stack(model)})
    if not blocks:
        message = f"No repeated block was found to shard the model by. Name one of {_listed(present)}."
        raise JobError(Reason.MODEL_UNSUPPORTED, message, _FIELD)
    return blocks


def outermost(modules: Sequence[nn.Module]) -> list[nn.Module]:
    inner = {child for module in modules for child in module.modules() if child is not module}
    return [module for module in modules if module not in inner]


def _instances(model: nn.Module, class_names: set[str]) -> list[nn.Module]:
    tied = _owners_of_tied_parameters(model)
    named = (module for module in model.modules() if type(module).__name__ in class_names)
    # FSDP allows a parameter in one unit only, so a module that shares one stays with the root.
    return [module for module in named if _can_be_a_block(module, model) and tied.isdisjoint(module.modules())]


def _owners_of_tied_parameters(model: nn.Module) -> set[nn.Module]:
    owners: dict[nn.Parameter, list[nn.Module]] = {}
    for path, parameter in model.named_parameters(remove_duplicate=False):
        owners.setdefault(parameter, []).append(model.get_submodule(path.rpartition(".")[0]))
    return {module for modules in owners.values() if len(modules) > 1 for module in modules}


def _can_be_a_block(module: nn.Module, model: nn.Module) -> bool:
    has_forward = type(module).forward is not nn.Module.forward
    return module is not model and has_forward and next(module.parameters(), None) is not None


def _holds_repeated_blocks(model: nn.Module, blocks: Sequence[nn.Module]) -> bool:
    return not set(_largest_stack(model).modules()).isdisjoint(blocks)


def _largest_stack(model: nn.Module) -> nn.ModuleList:
    stacks = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    return max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()), default=nn.ModuleList())


def _trimmed(names: Iterable[str]) -> set[str]:
    return {name.strip() for name in names} - {""}


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(names))
