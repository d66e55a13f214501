"""Chooses the weights to quantize: those of linear layers and experts, except in the head, routers and towers."""

import re
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from finetune_api.spec.sources import Quantization
from finetune_trainer.base.liveness import report_alive
from finetune_trainer.kernels.quantized_formats import FORMATS
from finetune_trainer.model.experts import expert_stacks, routers
from finetune_trainer.model.heads.modules import head_layers
from finetune_trainer.model.parameters import Slot, named_slots, slots
from finetune_trainer.model.stored_names import StoredNames
from finetune_trainer.model.towers import tower_paths


class QuantizedTargets(NamedTuple):
    slots: list[Slot]
    left_out: dict[str, int]
    """The parameter count of each weight that stays unquantized because the block size does not divide its width."""


def quantized_targets(model: Any, quantization: Quantization, unquantized: Collection[str] = ()) -> QuantizedTargets:
    """Returns the weights to quantize.

    The choice is the same in every precision, so a weight that the model keeps in fp32 in any precision is left out.
    `unquantized` holds the stored names of further weights to leave out.
    """
    names = StoredNames(model, dict(model.named_parameters(remove_duplicate=False)))
    kept = {names.loaded_name(name.removeprefix("thinker.")).name for name in unquantized}
    uses = Counter(getattr(*slot) for slot in slots(model))
    skipped = {model.get_output_embeddings(), *head_layers(model), *routers(model)}
    skipped.update(module for path in tower_paths(model) for module in model.get_submodule(path).modules())
    stacks = set(expert_stacks(model).values())
    in_fp32 = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    targets = QuantizedTargets([], {})
    for path, slot in named_slots(model).items():
        (module, name), weight = slot, getattr(*slot)
        is_linear = isinstance(module, nn.Linear | Conv1D) and name == "weight"
        if not (is_linear or slot in stacks) or module in skipped or uses[weight] > 1:
            continue
        if path in kept or any(re.search(part.replace("*", ".*"), path) for part in in_fp32):
            continue
        if in_quantized_layout(module, weight).size(-1) % FORMATS[quantization].width_multiple:
            targets.left_out[path] = weight.numel()
        else:
            targets.slots.append(slot)
    return targets


def unquantized_layers(
    model: Any, quantization: Quantization, prefix: str = "", whole: Collection[str] = ()
) -> tuple[str, ...]:
    """Returns the `llm_int8_skip_modules` with which transformers quantizes the same linear layers as a job.

    It is empty if only the language head is left out, which is transformers' default. Paths are shortened to their last
    part where no quantized layer ends in that. `prefix` is the model's path in the class that is loaded, and
    `whole` names the weights that are trained in full.
    """
    quantized = {module for module, _ in quantized_targets(model, quantization, whole).slots}
    layers = {path: module for path, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)}
    kept = [path for path, module in layers.items() if module not in quantized]
    if all(layers[path] is model.get_output_embeddings() for path in kept):
        return ()
    others = layers.keys() - kept
    towers = tuple(f"{tower}." for tower in tower_paths(model))
    endings = {path: path.rpartition(".")[2] for path in kept if not f"{path}.".startswith(towers)}
    usable = {ending for ending in set(endings.values()) if not any(path.endswith(ending) for path in others)}
    names = {ending if ending in usable else path for path, ending in endings.items()}
    return tuple(sorted(names | {prefix + tower for tower in tower_paths(model)}))


def is_quantized_transposed(module: nn.Module) -> bool:
    """Returns whether the weight is transposed before it is quantized.

    GPT-2's layers hold [inputs, outputs], but bitsandbytes quantizes them in the layout of any other linear layer.
    """
    return isinstance(module, Conv1D)


def in_quantized_layout(module: nn.Module, weight: Tensor) -> Tensor:
    return weight.T if is_quantized_transposed(module) else weight


@torch.no_grad()
def round_weights(
    model: Any, quantization: Quantization, loaded_as: torch.dtype, unquantized: Collection[str] = ()
) -> None:
    """Rounds a stock model's weights in place to the quantized values that a job in the precision `loaded_as` uses."""
    for module, name in quantized_targets(model, quantization, unquantized).slots:
        weight = getattr(module, name)
        quantized = FORMATS[quantization].quantize(in_quantized_layout(module, weight).to(loaded_as))
        weight.data = in_quantized_layout(module, quantized.dequantize(weight.dtype)).contiguous()
        report_alive()
