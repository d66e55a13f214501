"""NF4 quantization in blocks of 64, through bitsandbytes' kernels.

bitsandbytes' layers are not used. On some CPUs they change the layout of their weights during an evaluation, and later
gradients are then wrong.
"""

import importlib
import logging
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor

from finetune_api.facts import NF4_BLOCK
from finetune_trainer.kernels.quantized_data import QuantizedData

# Work in chunks, because the CPU's quantization kernel makes several fp32 copies, and the GPU's kernels use 32-bit
# element counts.
_QUANTIZED_AT_ONCE, _DEQUANTIZED_AT_ONCE = 2**24, 2**30


class Nf4Data(QuantizedData):
    """Two 4-bit codes in each byte, and a scale for each block."""

    width_multiple = NF4_BLOCK

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.codes.shape[:-1], 2 * self.codes.size(-1)))

    @classmethod
    def empty(cls, shape: torch.Size, device: torch.device) -> Self:
        *rows, width = shape
        codes = torch.empty(*rows, width // 2, dtype=torch.uint8, device=device)
        return cls(codes, torch.empty(*rows, width // NF4_BLOCK, dtype=torch.int32, device=device))

    @classmethod
    @torch.no_grad()
    def quantize(cls, weight: Tensor) -> Self:
        bitsandbytes()
        quantized = cls.empty(weight.shape, weight.device)
        values = weight.reshape(-1)
        for start in range(0, len(values), _QUANTIZED_AT_ONCE):
            part = values[start : start + _QUANTIZED_AT_ONCE]
            codes, scales = torch.ops.bitsandbytes.quantize_4bit(part, NF4_BLOCK, "nf4", torch.uint8)
            quantized.codes.view(-1).narrow(0, start // 2, len(codes)).copy_(codes.view(-1))
            quantized.scales.view(-1).narrow(0, start // NF4_BLOCK, len(scales)).copy_(scales.view(torch.int32))
        return quantized

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        bitsandbytes()
        codes, scales = self.codes.view(-1, NF4_BLOCK // 2), self.scales.view(-1).view(torch.float32)
        blocks = _DEQUANTIZED_AT_ONCE // NF4_BLOCK
        if len(scales) <= blocks:
            return _dequantize_blocks(codes, scales, dtype).view(self.shape)
        weight = codes.new_empty(len(scales), NF4_BLOCK, dtype=dtype)
        for start in range(0, len(scales), blocks):
            part = slice(start, start + blocks)
            weight[part] = _dequantize_blocks(codes[part], scales[part], dtype)
        return weight.view(self.shape)


@cache
def bitsandbytes() -> Any:
    """Imports and returns bitsandbytes, which registers its kernels with torch."""
    # On some CPUs the import advises installing a kernel for inference, which training never calls.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    return importlib.import_module("bitsandbytes")


def _dequantize_blocks(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    shape = (len(scales), NF4_BLOCK)
    weight: Tensor = torch.ops.bitsandbytes.dequantize_4bit.default(codes, scales, NF4_BLOCK, "nf4", shape, dtype)
    return weight
