"""A frozen linear layer and its LoRA adapter as one operation.

PEFT scales the adapter's full-width output and adds it in passes of their own. Here the narrow middle is scaled, and
the second matmul adds into the base layer's result.
"""

from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners import lora
from torch import nn
from torch.nn import functional

from finetune_trainer.kernels.layers.fusing import SAMPLE_WIDTH, Fusion


def _applies(layer: Any) -> bool:
    return type(layer) is lora.Linear and type(layer.base_layer) is nn.Linear


def _forward(layer: Any, x: torch.Tensor) -> Any:
    (adapter,) = layer.active_adapters
    base, down, up = layer.base_layer, layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
    if not x.dtype == base.weight.dtype == down.dtype or torch.is_autocast_enabled(x.device.type):
        return lora.Linear.forward(layer, x)  # It knows what to cast.
    rows = _AdaptedLinear.apply(  # type: ignore[no-untyped-call]
        x.reshape(-1, x.size(-1)), base.weight, base.bias, down, up, layer.scaling[adapter]
    )
    return rows.view(*x.shape[:-1], rows.size(-1))


def _sample() -> Any:
    config = LoraConfig(r=8, lora_alpha=24, target_modules=["0"])
    return inject_adapter_in_model(config, nn.Sequential(nn.Linear(SAMPLE_WIDTH, 32)))[0]


ADAPTED_LINEAR = Fusion(_applies, _forward, _sample)


class _AdaptedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        down: torch.Tensor,
        up: torch.Tensor,
        scale: float,
    ) -> torch.Tensor:
        middle = (x @ down.T).mul_(scale)
        ctx.save_for_backward(x, middle, weight, down, up)
        ctx.scale = scale
        return functional.linear(x, weight, bias).addmm_(middle, up.T)

    @staticmethod
    def backward(ctx: Any, *outer: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, middle, weight, down, up = ctx.saved_tensors
        d_output = outer[0].contiguous()
        d_middle = (d_output @ up).mul_(ctx.scale)
        d_x = (d_output @ weight).addmm_(d_middle, down) if ctx.needs_input_grad[0] else None
        return d_x, None, None, d_middle.T @ x, (middle.T @ d_output).T, None
