"""Fused experts with a LoRA adapter for each expert.

PEFT adds the update to the whole stack of experts in every forward pass, and keeps that copy for the backward pass.
Here each token is multiplied by its expert's two low-rank factors instead.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.integrations.moe import _grouped_mm, _unsort, _weighted_sum

Adapters = Mapping[str, Any]
"""PEFT's wrapper of each adapted stack, by the stack's name."""

_ALIGNED_RANK = 8
"""The multiple to which the LoRA rank is padded, because a grouped matmul needs 16-byte aligned strides."""


def routed_forward(
    experts: Any, adapters: Adapters, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    tokens, top_k = top_k_index.shape
    expert_ids, order = top_k_index.flatten().sort()
    all_ids = torch.arange(experts.num_experts, device=expert_ids.device)
    ends = torch.searchsorted(expert_ids, all_ids, right=True, out_int32=True)

    def project(states: Tensor, name: str) -> Tensor:
        multiply = partial(_grouped_mm, offs=ends)
        output = _adapted_product(states, experts, name, adapters[name], multiply, inputs_first=experts.is_transposed)
        return output.add_(getattr(experts, f"{name}_bias")[expert_ids]) if experts.has_bias else output

    states = hidden_states[order // top_k]
    if experts.has_gate:
        states = experts._apply_gate(project(states, "gate_up_proj"))
    else:
        states = experts.act_fn(project(states, "up_proj"))
    states = project(states, "down_proj")
    if experts.has_post_expert_norm:
        states = experts._apply_post_expert_norm(states, expert_ids)
    states = _unsort(states, order)
    output: Tensor = _weighted_sum(states.view(tokens, top_k, -1), top_k_weights)
    return output.to(hidden_states.dtype)


def batched_forward(experts: Any, adapters: Adapters, hidden_states: Tensor) -> Tensor:
    def project(states: Tensor, name: str) -> Tensor:
        return _adapted_product(states, experts, name, adapters[name], torch.bmm, inputs_first=True)

    gate, up = project(hidden_states.view(experts.num_experts, -1, experts.hidden_size), "gate_up_proj").chunk(2, -1)
    return project(up * experts.act_fn(gate), "down_proj").view(-1, experts.hidden_size)


def _adapted_product(
    states: Tensor,
    experts: Any,
    name: str,
    adapter: Any,
    multiply: Callable[[Tensor, Tensor], Tensor],
    *,
    inputs_first: bool,
) -> Tensor:
    """Multiplies the tokens by the expert stack `name`, and adds the adapter's output.

    `inputs_first` means that the stack is [experts, inputs, outputs].
    """
    stack = getattr(experts, name)
    output = multiply(states, stack if inputs_first else stack.mT)
    if adapter.disable_adapters:
        return output
    # The stack's update is `left @ right * scaling`.
    left, right, scaling = adapter.get_delta_factors(*adapter.active_adapters)
    down, up = (left, right) if inputs_first else (right.mT, left.mT)
    padding = -down.size(-1) % _ALIGNED_RANK
    down, up = functional.pad(down, (0, padding)).contiguous(), functional.pad(up, (0, 0, 0, padding)).contiguous()
    return output.add_(multiply(multiply(states, down) * scaling, up))
