"""Llama 4's experts with a LoRA adapter for each. Every token passes through every expert, so nothing is sorted."""

from typing import Any

from torch import Tensor

from finetune_trainer.kernels.experts.routed import Adapters


def batched_forward(experts: Any, adapters: Adapters, hidden_states: Tensor) -> Tensor:
    def project(states: Tensor, name: str) -> Tensor:
        output: Tensor = states.bmm(getattr(experts, name))
        adapter = adapters[name]
        if adapter.disable_adapters:
            return output
        # The stack's update is `down @ up * scaling`.
        down, up, scaling = adapter.get_delta_factors(*adapter.active_adapters)
        return output.add_((states.bmm(down) * scaling).bmm(up))

    gate, up = project(hidden_states.view(len(experts.down_proj), -1, experts.hidden_size), "gate_up_proj").chunk(2, -1)
    return project(up * experts.act_fn(gate), "down_proj").view(-1, experts.hidden_size)
