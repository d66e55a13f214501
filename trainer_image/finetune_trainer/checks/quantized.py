"""Checks a format's kernels on this device against its definition in plain torch on the CPU."""

import torch
from torch.nn import functional

from finetune_api.facts import NF4_BLOCK
from finetune_api.spec.sources import Quantization
from finetune_trainer.base.comparison import CheckFailed, gradients_of, random_input, require_close, under_test
from finetune_trainer.kernels.int8 import LARGEST_CODE
from finetune_trainer.kernels.quantized_formats import FORMATS
from finetune_trainer.kernels.quantized_weight import QuantizedWeight

_TAIL = 0.9677083
"""The quantile of the normal distribution that NF4's largest value stands for."""
_OUTPUTS, _INPUTS, _TOKENS = 96, 4 * NF4_BLOCK, 33
_TIE = 1e-5


def check_quantization(quantization: Quantization, device: torch.device, dtype: torch.dtype) -> str:
    """Returns a description of what passed, or raises CheckFailed."""
    weight = random_input(_OUTPUTS, _INPUTS, device=device, dtype=dtype, seed=1).detach()
    x = random_input(_TOKENS, _INPUTS, device=device, dtype=dtype)
    with under_test():
        held = QuantizedWeight(FORMATS[quantization].quantize(weight), dtype)
        found = gradients_of(functional.linear(x, held), {"its input": x})
        values = QuantizedWeight(held.quantized, torch.float32).dequantized().cpu()

    if quantization == "nf4":
        blocks, levels = weight.float().cpu().view(-1, NF4_BLOCK), _nf4_levels()
    else:
        blocks, levels = weight.cpu().half().float(), torch.linspace(-1, 1, 2 * LARGEST_CODE + 1)
    scales = blocks.abs().amax(dim=1, keepdim=True)
    nearest = ((blocks / scales)[..., None] - levels).abs().amin(dim=-1)
    # A value halfway between two levels may get either, so distances are compared and not codes.
    error = ((blocks - values.view_as(blocks)) / scales).abs()
    if not ((error - nearest).abs() <= _TIE).all():
        raise CheckFailed(f"a weight is not rounded to the nearest {quantization.upper()} value")
    require_close(found, gradients_of(functional.linear(x, values.to(weight)), {"its input": x}), dtype)
    return f"values, output and gradient match {quantization.upper()}'s definition"


def _nf4_levels() -> torch.Tensor:
    """Returns NF4's 16 levels: zero, and 7 negative and 8 positive evenly spaced normal quantiles."""
    below, above = (torch.special.ndtri(torch.linspace(_TAIL, 0.5, count + 1)[:-1]) for count in (7, 8))
    levels: torch.Tensor = torch.cat([-below, torch.zeros(1), above]) / above.max()
    return levels
