"""Merges the adapter that a job starts from into the towers, which stay frozen."""

from functools import partial

import torch
from torch import Tensor

from finetune_trainer.model.earlier_adapter import EarlierAdapter
from finetune_trainer.model.images import Tower
from finetune_trainer.model.rounding import add_and_round
from finetune_trainer.model.weight_changes import Replacement


def merged_weight(adapter: EarlierAdapter, name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a tower weight with the adapter merged in, on the CPU so that training and the export round alike."""
    weight = weight.cpu()
    exact = adapter.applied_to(name, weight)
    if dtype == torch.float32 or isinstance(adapter.tower_changes[name][-1], Replacement):
        return exact.to(dtype)
    return add_and_round(weight, exact - weight, dtype)


@torch.no_grad()
def merge_into_tower(tower: Tower, adapter: EarlierAdapter) -> None:
    """Merges the adapter in place into a tower from `load_tower`, which is a partial over the base model."""
    assert isinstance(tower, partial)
    (base_model,) = tower.args
    for name in adapter.tower_changes:
        path = name.removeprefix(f"{adapter.empty_base.base_model_prefix}.")
        if getattr(base_model, path.partition(".")[0]) is None:
            continue  # An audio tower is not loaded. The export merges its changes.
        weight = base_model.get_parameter(path)
        weight.copy_(merged_weight(adapter, name, weight, weight.dtype))
