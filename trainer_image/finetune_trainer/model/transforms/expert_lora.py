"""Gives stacked experts the trainer's own forward pass, which includes their adapters and copies no weights."""

from collections import defaultdict
from functools import partial
from typing import Any

from peft.tuners.lora import ParamWrapper
from torch import nn

from finetune_trainer.kernels.experts.batched import batched_forward
from finetune_trainer.kernels.experts.routed import RoutedForward
from finetune_trainer.model.build import ModelBuild
from finetune_trainer.model.experts import expert_stacks, is_routed
from finetune_trainer.model.roles import Adapted

_NOT_ADAPTED = "LoRA does not adapt this model's experts, which are most of its weights."


def adapt_experts(build: ModelBuild) -> None:
    role = build.settings.role
    if isinstance(role, Adapted) and not role.lora.experts and expert_stacks(build.hf_model):
        build.notes.append(f"{_NOT_ADAPTED} Set lora.experts to true to adapt them too.")
    replace_experts_forward(build.hf_model)


def replace_experts_forward(model: nn.Module) -> None:
    wrappers: dict[Any, dict[str, Any]] = defaultdict(dict)
    for module in model.modules():
        if isinstance(module, ParamWrapper):
            wrappers[module.get_base_layer()][module.parameter_name] = module
            module.forward = module.base_layer.__call__
    for module in model.modules():
        if is_routed(module):
            module.forward = RoutedForward(module, wrappers[module])
        elif module in wrappers:
            module.forward = partial(batched_forward, module, wrappers[module])
