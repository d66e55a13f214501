"""Which layers get an adapter, and with which rank and scale."""

import math
import re
from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, apply_renamings
from transformers.pytorch_utils import Conv1D

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.training import LoraSpec
from finetune_trainer.model.earlier_adapter import EarlierAdapter
from finetune_trainer.model.experts import expert_stacks, has_experts, is_batched, is_routed
from finetune_trainer.model.heads.modules import head_layers, head_modules
from finetune_trainer.model.name_patterns import PATTERN_FIELD, full_matches
from finetune_trainer.model.stock_names import StockNames, is_within
from finetune_trainer.model.weight_changes import (
    ExpertLowRank,
    LowRank,
    Magnitudes,
    PerExpertLowRank,
    Replacement,
    TokenRows,
)
from finetune_trainer.model.whole_modules import MODULES_FIELD

NAMES_FIELD = "spec.lora.targetModules"
_EXPERT_LAYERS = ("gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3")
"""The names under which PEFT takes a pattern to mean the stacked weights of experts."""
_UP_TO_LAST_NUMBER = re.compile(r".*(^|\.)\d+\.")


def target_layers(model: Any, names: list[str] | None) -> dict[str, nn.Module]:
    """Returns the layers to adapt, by path. As in PEFT, a name matches a whole path, or its suffix after a dot."""
    left_out = {model.get_output_embeddings(), *head_layers(model), *_mamba_output_projections(model)}
    layers = {path: layer for path, layer in model.named_modules() if _is_plain_linear(layer) and layer not in left_out}
    return {path: layer for path, layer in layers.items() if names is None or _is_named(path, set(names))}


def chosen_layers(model: Any, lora: LoraSpec) -> dict[str, nn.Module]:
    """Returns the layers that `lora` adapts. As in PEFT, none inside a module that is trained in full is adapted."""
    layers = target_layers(model, lora.target_modules)
    return {path: layer for path, layer in layers.items() if not is_within(path, lora.train_modules)}


def chosen_stacks(model: Any, lora: LoraSpec) -> list[str]:
    return [stack for stack in expert_stacks(model) if lora.experts and not is_within(stack, lora.train_modules)]


def with_pattern_resolved(lora: LoraSpec, model: Any, stock: StockNames) -> LoraSpec:
    """Returns `lora` with the paths of the layers that its pattern matches, in place of the pattern."""
    pattern, layers = lora.target_pattern, target_layers(model, None)
    assert pattern is not None
    experts = {stack.rpartition(".")[0] for stack in expert_stacks(model)}
    in_experts = {f"{stock.prefix}{path}.{name}" for path in experts for name in _EXPERT_LAYERS} - stock.modules.keys()
    (matched,) = full_matches([pattern], [*stock.modules, *in_experts], PATTERN_FIELD)
    if not lora.experts and (on_experts := in_experts.intersection(matched)):
        problem = f"it matches {min(on_experts)}, but the experts of all layers are adapted together"
        raise JobError(Reason.INVALID_SPEC, f"{problem}; set lora.experts to true, or leave them out", PATTERN_FIELD)
    paths = stock.to_train([stock.modules[name] for name in matched if name not in in_experts], PATTERN_FIELD)
    paths = [path for path in paths if not is_within(path, [*(lora.train_modules or ()), *head_modules(model)])]
    if not paths:
        advice = f"it must match a layer's whole name, such as {stock.prefix}{next(iter(layers), '')}"
        if pattern == "all-linear":
            advice = "leave the field out to adapt all linear layers"
        raise JobError(Reason.INVALID_SPEC, f"'{pattern:.200}' matches no layer to adapt; {advice}", PATTERN_FIELD)
    if other := next((path for path in paths if path not in layers), None):
        problem = f"it matches {stock.prefix}{other} ({type(model.get_submodule(other)).__name__})"
        advice = "match only the linear layers of the blocks, and name other modules in lora.trainModules"
        raise JobError(Reason.INVALID_SPEC, f"{problem}, which cannot be adapted; {advice}", PATTERN_FIELD)
    return lora.model_copy(update={"target_modules": paths, "target_pattern": None})


def resolved_lora(lora: LoraSpec, model: Any, adapter: EarlierAdapter | None) -> LoraSpec:
    """Validates the LoRA settings against the model, and returns them.

    If the job continues an adapter, the result has that adapter's rank, alpha and layers.
    """
    layers = target_layers(model, None)
    for name in lora.target_modules or ():
        if not any(_is_named(path, {name}) for path in layers):
            known = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in layers))
            message = (
                f"no layer that LoRA can adapt is named {name!r}; choose from {known:.400}, or leave the field out"
            )
            raise JobError(Reason.INVALID_SPEC, message, NAMES_FIELD)
    if lora.train_modules and not chosen_layers(model, lora):
        message = "it leaves no layer to adapt; remove lora, and choose the weights to train with training.freeze"
        raise JobError(Reason.INVALID_SPEC, message, MODULES_FIELD)
    updates = _updates(adapter, model, lora.train_modules) if adapter else {}
    on_experts = {name for name, update in updates.items() if isinstance(update, ExpertLowRank)}
    if on_experts and lora.dropout:
        message = "the adapter adapts experts, for which PEFT has no dropout; leave the field out"
        raise JobError(Reason.INVALID_SPEC, message, "spec.lora.dropout")
    if lora.experts or on_experts:
        _check_experts(model)
    if adapter is None:
        return lora
    rank, scaling = next((update.rank, update.scaling) for update in updates.values())
    every_update = (*updates.values(), *tower_updates(adapter).values())
    if any(update.rank != rank or not math.isclose(update.scaling, scaling) for update in every_update):
        raise cannot_continue_adapter("its layers differ in their rank or alpha")
    own: dict[str, Any] = {"rank": rank, "alpha": rank * scaling}
    for field, value in own.items():
        # The API server fills in defaults, so a default cannot be told from a field that was left out.
        if getattr(lora, field) != getattr(LoraSpec(), field) and not math.isclose(getattr(lora, field), value):
            message = f"the adapter has {field} {value:g}; set that or leave the field out, or remove lora to merge it"
            raise JobError(Reason.INVALID_SPEC, message, f"spec.lora.{field}")
    adapted = [path for path in updates if path not in on_experts]
    paths = list(chosen_layers(model, lora)) if lora.target_modules else adapted
    if left_out := set(adapted) - set(paths):
        message = f"the adapter also adapts {min(left_out)}; add it to the list or the pattern, or leave the field out"
        raise JobError(Reason.INVALID_SPEC, message, NAMES_FIELD)
    return lora.model_copy(update=own | {"target_modules": paths, "experts": lora.experts or bool(on_experts)})


def _check_experts(model: Any) -> None:
    """Raises JobError unless the model has experts that LoRA can adapt.

    Experts that are separate modules consist of linear layers, so they need no special support.
    """
    stacks = expert_stacks(model).values()
    kinds = {type(experts).__name__ for experts, _ in stacks if not (is_routed(experts) or is_batched(experts))}
    as_layers = any(".experts." in path for path in target_layers(model, None))
    if not has_experts(model):
        raise JobError(Reason.INVALID_SPEC, "the model has no experts; leave the field out", "spec.lora.experts")
    if kinds or not (stacks or as_layers):
        message = "this model holds its experts in a form that cannot be adapted; leave the field out"
        raise JobError(Reason.MODEL_UNSUPPORTED, message, "spec.lora.experts")


def without_unloadable(lora: LoraSpec, model: Any) -> LoraSpec:
    """Returns `lora` without the layers whose adapter PEFT could not load under any name.

    PEFT renames an adapter's tensors with the rules meant for the base's files. A rule that appends `.weight` to a
    layer's path corrupts the name of every adapter tensor of that layer.
    """
    rules = [rule for rule in get_model_conversion_mapping(model, add_legacy=False) if isinstance(rule, WeightRenaming)]
    layers = chosen_layers(model, lora)
    loadable = [path for path in layers if ".weight.lora_A" not in apply_renamings(f"{path}.lora_A.weight", rules)]
    if len(loadable) == len(layers):
        return lora
    if lora.target_modules:
        message = f"PEFT could not load an adapter on {min(layers.keys() - loadable)}; leave that layer out"
        raise JobError(Reason.INVALID_SPEC, message, NAMES_FIELD)
    return lora.model_copy(update={"target_modules": loadable})


def without_shared(lora: LoraSpec, model: Any) -> LoraSpec:
    """Returns `lora` without the layers that share a weight.

    Each would get its own adapter, and a merge would add all of them to the one weight.
    """
    shared = _shared_layers(lora, model)
    if not shared:
        return lora
    if lora.target_modules:
        cause = f"{shared[0]} shares its weight with another layer, so its adapter could not be merged"
        raise JobError(Reason.INVALID_SPEC, f"{cause}; leave that layer out", NAMES_FIELD)
    return lora.model_copy(
        update={"target_modules": [path for path in target_layers(model, None) if path not in shared]}
    )


def _shared_layers(lora: LoraSpec, model: Any) -> list[str]:
    uses = Counter(layer.weight for layer in target_layers(model, None).values())
    return [path for path, layer in chosen_layers(model, lora).items() if uses[layer.weight] > 1]


def check_mergeable(lora: LoraSpec, model: Any) -> None:
    """Raises JobError if an adapted layer shares its weight, as it can in a run that began with such adapters."""
    if tied := _shared_layers(lora, model):
        cause = f"{tied[0]} shares its weight with another layer, so its adapter cannot be merged"
        message = f"{cause}; serve the adapter, or name only other layers in lora.targetModules"
        raise JobError(Reason.MODEL_UNSUPPORTED, message, "spec.output.merged")


def for_miniature(lora: LoraSpec) -> LoraSpec:
    """Returns LoRA settings for a miniature, without layer numbers and without dropout.

    A miniature numbers its layers differently, and two runs with dropout could not be compared.
    """
    names = lora.target_modules and sorted({_UP_TO_LAST_NUMBER.sub("", name) for name in lora.target_modules})
    return lora.model_copy(update={"target_modules": names, "dropout": 0})


def tower_updates(adapter: EarlierAdapter) -> dict[str, LowRank]:
    """Returns the adapter's updates to tower layers, by path. They stay frozen, and are exported unchanged."""
    updates = {}
    for name, changes in adapter.tower_changes.items():
        path = name.rpartition(".")[0]
        match changes:
            case [LowRank() as update] if isinstance(adapter.empty_base.get_submodule(path), nn.Linear):
                updates[path] = update
            case _:
                raise cannot_continue_adapter(f"it also trains {name}")
    return updates


def _updates(adapter: EarlierAdapter, model: Any, whole: Collection[str] | None) -> dict[str, LowRank | ExpertLowRank]:
    layers, tables = target_layers(model, None), (model.get_input_embeddings(), model.get_output_embeddings())
    updates: dict[str, LowRank | ExpertLowRank] = {}
    for name, changes in adapter.changes.items():
        path = name.removesuffix(".weight")
        is_table = name != path and model.get_submodule(path) in tables
        match changes:
            case [Replacement()] | [TokenRows()] | [Replacement(), TokenRows()] if is_within(name, whole):
                pass
            case _ if is_within(name, whole):
                raise JobError(Reason.INVALID_SPEC, f"the adapter adapts {path}; leave that out", MODULES_FIELD)
            case [LowRank() as update] if path in layers:
                updates[path] = update
            case [ExpertLowRank() as update] if update.transposed == _is_transposed(model, name):
                updates[name] = update
            # PEFT also saves an embedding or head just because it was resized. Such a copy equals the base's, apart
            # from embedding rows that LoRA can train.
            case [TokenRows()] | [Replacement(is_own_copy=False)] | [Replacement(is_own_copy=False), TokenRows()] if (
                is_table
            ):
                pass
            case [ExpertLowRank() | PerExpertLowRank()]:
                raise cannot_continue_adapter("it adapts the experts in the form of an older PEFT")
            case [*_, Magnitudes()]:
                raise cannot_continue_adapter("it uses DoRA")
            case _:
                raise cannot_continue_adapter(f"it also trains {name}")
    if not updates:
        raise cannot_continue_adapter("it adapts no linear layer")
    return updates


def _is_transposed(model: Any, stack: str) -> bool:
    return getattr(model.get_submodule(stack.rpartition(".")[0]), "is_transposed", False)


def cannot_continue_adapter(cause: str) -> JobError:
    message = f"this adapter cannot be trained further, because {cause}; remove lora to merge it and train all weights"
    return JobError(Reason.MODEL_UNSUPPORTED, message, "spec.lora")


def _is_named(path: str, names: set[str]) -> bool:
    parts = path.split(".")
    return any(".".join(parts[start:]) in names for start in range(len(parts)))


def _is_plain_linear(module: nn.Module) -> bool:
    """Returns whether the module acts as a plain linear layer.

    Falcon's subclass of nn.Linear does. A router that returns its choices, or a grouped projection, does not.
    """
    if isinstance(module, Conv1D) or type(module).forward is nn.Linear.forward:
        return True
    if not isinstance(module, nn.Linear):
        return False
    empty = {name: parameter.to("meta") for name, parameter in module.named_parameters()}
    try:
        output = torch.func.functional_call(module, empty, empty["weight"].new_empty(1, 7, module.in_features))
    except (RuntimeError, TypeError):
        return False  # It needs the input's values, or another shape.
    return isinstance(output, torch.Tensor) and output.shape == (1, 7, module.out_features)


def _mamba_output_projections(model: nn.Module) -> set[object]:
    """Returns the Mamba mixers' output projections, which PEFT refuses to adapt.

    Mamba's fused kernel reads their weights directly, and would bypass an adapter.
    """
    mixers = (
        module for module in model.modules() if "Mamba" in type(module).__name__ or "Mixer" in type(module).__name__
    )
    return {getattr(mixer, "out_proj", None) for mixer in mixers}
