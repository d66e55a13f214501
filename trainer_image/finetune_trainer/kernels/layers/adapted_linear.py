"""A frozen linear layer and its LoRA adapter as one operation.

PEFT scales the adapter's full-width output and adds it in passes of their own. Here the narrow middle is scaled, and
the base layer's matmul adds into the adapter's result.
"""

from collections.abc import Hashable
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners import lora
from torch import nn
from torch.nn import functional

from finetune_trainer.base.comparison import Tensors, gradients_of, random_input, randomize
from finetune_trainer.kernels.layers.fusion import Fusion, sample_rows

_SAMPLE_WIDTH = 48


class FusedLora(Fusion):
    name = "lora"

    def variant(self, layer: Any) -> Hashable | None:
        return self.name if type(layer) is lora.Linear and type(layer.base_layer) is nn.Linear else None

    def forward(self, layer: Any, x: torch.Tensor) -> Any:
        (adapter,) = layer.active_adapters
        base, down, up = layer.base_layer, layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
        needs_casts = not x.dtype == base.weight.dtype == down.dtype or torch.is_autocast_enabled(x.device.type)
        has_dropout = layer.training and not isinstance(layer.lora_dropout[adapter], nn.Identity)
        if needs_casts or has_dropout or layer.disable_adapters or layer.merged or layer.lora_variant:
            return lora.Linear.forward(layer, x)
        rows = _AdaptedLinear.apply(  # type: ignore[no-untyped-call]
            x.reshape(-1, x.size(-1)), base.weight, base.bias, down, up, layer.scaling[adapter]
        )
        return rows.view(*x.shape[:-1], rows.size(-1))

    def sample(self, layer: Any, device: torch.device, dtype: torch.dtype, *, fused: bool) -> Tensors:
        """These are torch's own matmuls, so a small layer stands for all."""
        config = LoraConfig(r=8, lora_alpha=24, target_modules=["0"])
        (small,) = inject_adapter_in_model(config, nn.Sequential(nn.Linear(_SAMPLE_WIDTH, 32)))
        randomize(small)
        small.to(device, dtype)
        x = random_input(1, sample_rows(device), _SAMPLE_WIDTH, device=device, dtype=dtype)
        trained = {name: weight for name, weight in small.named_parameters() if weight.requires_grad}
        return gradients_of(self.forward(small, x) if fused else small(x), {"its input": x, **trained})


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
        # Added to a result that is already rounded to half precision, a young adapter's output would round away.
        return functional.linear(middle, up, bias).addmm_(x, weight.T)

    @staticmethod
    def backward(ctx: Any, *d_outputs: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, middle, weight, down, up = ctx.saved_tensors
        d_output = d_outputs[0].contiguous()
        d_middle = (d_output @ up).mul_(ctx.scale)
        d_x = (d_output @ weight).addmm_(d_middle, down) if ctx.needs_input_grad[0] else None
        return d_x, None, None, d_middle.T @ x, (middle.T @ d_output).T, None
