"""Freezes a model that is only used for inference, or the weights of training.freeze. PEFT freezes an adapted base."""

import torch
from torch import Tensor

from finetune_trainer.model.build import ModelBuild
from finetune_trainer.model.parameters import slots
from finetune_trainer.model.roles import Frozen, Trained


def freeze(build: ModelBuild) -> None:
    role = build.settings.role
    if isinstance(role, Frozen):
        build.hf_model.requires_grad_(False)
    elif isinstance(role, Trained):
        for name in role.frozen:
            build.hf_model.get_parameter(name).requires_grad_(False)


def cast_frozen_weights(build: ModelBuild) -> None:
    """Casts to the job's precision each weight that was loaded in fp32 because it might have been trained.

    That happens to an embedding and a head, since only their values tell whether they are tied.
    """
    dtype, cast = build.settings.dtype, dict[Tensor, Tensor]()
    for slot in slots(build.hf_model):
        empty, value = getattr(*slot), build.values.get(slot)
        if value is None or empty.requires_grad or slot in build.kept_in_fp32 or value.dtype != torch.float32:
            continue
        if value not in cast:
            cast[value] = value.detach().to(dtype)
        build.values[slot], empty.data = cast[value], empty.data.to(dtype)
