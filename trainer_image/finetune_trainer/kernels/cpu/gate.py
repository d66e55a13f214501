"""Llama's gated feed-forward layer, computing its activation again in the backward pass instead of keeping it."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

from finetune_trainer.kernels.layers.fusing import SAMPLE_WIDTH, Fusion, has_forward_of


def _applies(mlp: Any) -> bool:
    return has_forward_of(LlamaMLP, mlp) and type(mlp.act_fn) in (SiLUActivation, nn.SiLU)


def _forward(mlp: Any, x: torch.Tensor) -> Any:
    return mlp.down_proj(_SiluGate.apply(mlp.gate_proj(x), mlp.up_proj(x)))  # type: ignore[no-untyped-call]


def _sample() -> Any:
    return LlamaMLP(LlamaConfig(hidden_size=SAMPLE_WIDTH, intermediate_size=32, num_attention_heads=1))


SILU_GATE = Fusion(_applies, _forward, _sample)


class _SiluGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(gate, up)
        return functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, *outer: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        gate, up = ctx.saved_tensors
        d_gate = outer[0] * up
        torch.ops.aten.silu_backward(d_gate, gate, grad_input=d_gate)
        return d_gate, functional.silu(gate).mul_(outer[0])
