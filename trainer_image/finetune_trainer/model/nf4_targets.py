"""Which weights a 4-bit base holds in NF4: those of linear layers and experts, but no head's, router's or tower's."""

import re
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from finetune_api.facts import NF4_BLOCK
from finetune_trainer.base.liveness import report_alive
from finetune_trainer.kernels.nf4 import pack, unpack
from finetune_trainer.model.experts import expert_stacks, routers
from finetune_trainer.model.parameters import Slot, named_slots, slots
from finetune_trainer.model.stored_names import StoredNames
from finetune_trainer.model.towers import tower_paths


class Nf4Targets(NamedTuple):
    slots: list[Slot]
    left_out: dict[str, int]
    """The parameters of each weight whose rows are no whole number of blocks."""


def nf4_targets(model: Any, unquantized: Collection[str] = ()) -> Nf4Targets:
    """The same in every precision, so a weight that the model wants in fp32 in any of them is not quantized.

    `unquantized` are the names, in the files, of further weights that stay as they are.
    """
    names = StoredNames(model, dict(model.named_parameters(remove_duplicate=False)))
    kept = {names.loaded_name(name.removeprefix("thinker.")).name for name in unquantized}
    uses = Counter(getattr(*slot) for slot in slots(model))
    passed_over = {model.get_output_embeddings(), *routers(model)}
    passed_over.update(module for path in tower_paths(model) for module in model.get_submodule(path).modules())
    stacks = set(expert_stacks(model).values())
    in_fp32 = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    targets = Nf4Targets([], {})
    for path, slot in named_slots(model).items():
        (module, name), weight = slot, getattr(*slot)
        is_linear = isinstance(module, nn.Linear | Conv1D) and name == "weight"
        if not (is_linear or slot in stacks) or module in passed_over or uses[weight] > 1:
            continue
        if path in kept or any(re.search(part.replace("*", ".*"), path) for part in in_fp32):
            continue
        if as_packed(module, weight).size(-1) % NF4_BLOCK:
            targets.left_out[path] = weight.numel()
        else:
            targets.slots.append(slot)
    return targets


def is_packed_transposed(module: nn.Module) -> bool:
    """GPT-2's layers hold [inputs, outputs]. bitsandbytes packs them as it does any other linear layer."""
    return isinstance(module, Conv1D)


def as_packed(module: nn.Module, weight: Tensor) -> Tensor:
    return weight.T if is_packed_transposed(module) else weight


@torch.no_grad()
def round_to_nf4(model: Any, loaded_as: torch.dtype, unquantized: Collection[str] = ()) -> None:
    """Gives a stock model, at its full size, the values that a job in the precision `loaded_as` trains on."""
    for module, name in nf4_targets(model, unquantized).slots:
        weight = getattr(module, name)
        rounded = unpack(pack(as_packed(module, weight).to(loaded_as)), weight.dtype)
        weight.data = as_packed(module, rounded).contiguous()
        report_alive()
