"""Gives PEFT-wrapped experts a forward pass that does not copy their weights."""

from collections import defaultdict
from functools import partial
from typing import Any

from peft.tuners.lora import ParamWrapper

from finetune_trainer.kernels.layers.adapted_experts import batched_forward, routed_forward
from finetune_trainer.model.build import ModelBuild
from finetune_trainer.model.experts import expert_stacks, is_routed
from finetune_trainer.model.roles import Adapted

_NOT_ADAPTED = "LoRA does not adapt this model's experts, which are most of its weights."


def adapt_experts(build: ModelBuild) -> None:
    role = build.settings.role
    if not isinstance(role, Adapted):
        return
    if not role.lora.experts and expert_stacks(build.hf_model):
        build.notes.append(f"{_NOT_ADAPTED} Set lora.experts to true to adapt them too.")
    wrappers: dict[Any, dict[str, Any]] = defaultdict(dict)
    for module in build.hf_model.modules():
        if isinstance(module, ParamWrapper):
            wrappers[module.get_base_layer()][module.parameter_name] = module
    for experts, adapters in wrappers.items():
        experts.forward = partial(routed_forward if is_routed(experts) else batched_forward, experts, adapters)
        for wrapper in adapters.values():
            wrapper.forward = wrapper.base_layer.__call__
