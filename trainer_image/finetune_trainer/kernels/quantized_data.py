"""What the formats of model.quantization have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class QuantizedData(ABC):
    """A quantized weight. Each subclass is one format.

    Values that share a scale lie along the last dimension, so slicing both tensors along the first dimension slices the
    weight.
    """

    codes: Tensor
    scales: Tensor
    """The largest magnitude in each group of values. They are fp32 viewed as int32, which FSDP does not cast."""

    width_multiple: ClassVar[int]
    """A weight can be quantized only if this divides its last dimension."""

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.codes, self.scales))

    @property
    @abstractmethod
    def shape(self) -> torch.Size:
        """The shape of the dequantized weight."""

    @classmethod
    @abstractmethod
    def empty(cls, shape: torch.Size, device: torch.device) -> Self: ...

    @classmethod
    @abstractmethod
    def quantize(cls, weight: Tensor) -> Self: ...

    @abstractmethod
    def dequantize(self, dtype: torch.dtype) -> Tensor: ...
