"""Quantization to 8 bits with one scale for each row, which gives the weights of bitsandbytes' `load_in_8bit`.

Activations are not rounded. LLM.int8() picks outlier columns for each batch, so its result would depend on the layout.

bitsandbytes' CUDA kernel is not used, because it divides approximately and so may round a tie the other way than its
CPU kernel. The checks of a step and of an export rely on every device giving the same codes.
"""

from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor

from finetune_trainer.kernels.quantized_data import QuantizedData

LARGEST_CODE = 127
_VALUES_AT_ONCE = 2**24
"""This limits the size of temporary copies in fp32."""


class Int8Data(QuantizedData):
    """A signed byte for each value, and a scale for each row."""

    width_multiple = 1

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @classmethod
    def empty(cls, shape: torch.Size, device: torch.device) -> Self:
        codes = torch.empty(shape, dtype=torch.int8, device=device)
        return cls(codes, torch.empty(*shape[:-1], 1, dtype=torch.int32, device=device))

    @classmethod
    @torch.no_grad()
    def quantize(cls, weight: Tensor) -> Self:
        quantized = cls.empty(weight.shape, weight.device)
        for rows, codes, scales in _in_parts(weight, *quantized):
            values = rows.half().float()  # bitsandbytes quantizes from fp16, whatever the model's type is.
            largest = values.abs().amax(dim=1, keepdim=True)
            # A row of zeros gives 0 times infinity.
            codes.copy_(values.mul_(LARGEST_CODE / largest).round_().nan_to_num_(0))
            scales.copy_(largest.view(torch.int32))
        return quantized

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        weight = torch.empty_like(self.codes, dtype=dtype)
        tensors = self.codes, self.scales.view(torch.float32) * (1 / LARGEST_CODE), weight
        # The product is taken in fp32 and rounded once. A GPU converts each value on the way, but a CPU makes copies.
        for codes, steps, rows in _in_parts(*tensors) if weight.is_cpu else [tensors]:
            torch.mul(codes, steps, out=rows)
        return weight


def _in_parts(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yields the same few rows of each tensor. They are views if the tensor is contiguous."""
    rows = max(1, _VALUES_AT_ONCE // tensors[0].size(-1))
    return zip(*(tensor.flatten(end_dim=-2).split(rows) for tensor in tensors), strict=True)
