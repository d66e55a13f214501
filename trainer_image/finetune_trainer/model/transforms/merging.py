"""A job without LoRA that starts from an adapter first merges it into the weights."""

import torch

from finetune_trainer.model.build import ModelBuild
from finetune_trainer.model.parameters import gathered, local_shard, named_slots
from finetune_trainer.model.roles import Adapted
from finetune_trainer.model.ties import has_own_head, untie_head


@torch.no_grad()
def merge_earlier_adapter(build: ModelBuild) -> None:
    """Collective. Merges the adapter into the loaded weights, gathering one weight at a time."""
    settings, adapter = build.settings, build.settings.earlier_adapter
    if adapter is None or isinstance(settings.role, Adapted):
        return
    model = build.hf_model
    if adapter.unties_head and not has_own_head(model):
        untie_head(model)
        head = model.get_output_embeddings(), "weight"
        build.values[head] = build.values[head].detach().clone()
    slots = named_slots(model)
    # A weight that is tied has the same changes under each of its names, and gets them once.
    for shard, name in {build.values[slots[name]]: name for name in adapter.changes}.items():
        shard.copy_(local_shard(adapter.applied_to(name, gathered(shard)), settings.base_mesh))
