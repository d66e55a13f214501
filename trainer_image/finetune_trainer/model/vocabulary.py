"""Resizes the embedding and the head, for new tokens or to the size that an earlier adapter was trained with."""

from typing import Any

import torch

from finetune_trainer.model.build import BuildSettings
from finetune_trainer.model.loading import LoadedModel
from finetune_trainer.model.parameters import gathered, local_shard, named_slots


def resize_vocabulary(loaded: LoadedModel, settings: BuildSettings) -> LoadedModel:
    """Collective. Resizes the embedding and the head.

    Each new embedding row starts as the mean of the old ones, which barely changes the base's predictions.
    """
    if settings.vocabulary_size is None:
        return loaded
    model: Any = loaded.model
    before = named_slots(model)
    # The model is on the meta device, so this changes only shapes and the config. transformers knows which other
    # tensors of each model family depend on the vocabulary size.
    model.resize_token_embeddings(settings.vocabulary_size, mean_resizing=False)
    after = named_slots(model)
    grown: dict[torch.Tensor, torch.Tensor] = {}
    values = {}
    for name, slot in after.items():
        if slot in loaded.quantized:
            continue
        value, empty = loaded.values[before[name]], getattr(*slot)
        if empty.shape != value.shape and value not in grown:
            grown[value] = local_shard(with_mean_rows(gathered(value), len(empty)), settings.base_mesh).clone()
        values[slot] = grown.get(value, value)
        empty.data = empty.data.to(value.dtype)
    kept_in_fp32 = {after[name] for name, slot in before.items() if slot in loaded.kept_in_fp32}
    return loaded._replace(values=values, kept_in_fp32=kept_in_fp32)


def with_mean_rows(table: torch.Tensor, rows: int) -> torch.Tensor:
    if rows <= len(table):
        return table[:rows]
    mean = table.mean(dim=0, keepdim=True, dtype=torch.float32).to(table.dtype)
    return torch.cat([table, mean.expand(rows - len(table), *table.shape[1:])])
