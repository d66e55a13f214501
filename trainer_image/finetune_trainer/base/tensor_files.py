"""Writes a safetensors file one tensor at a time. The library's own writer needs all of them in memory."""

import json
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class TensorHeader(NamedTuple):
    dtype: str
    shape: list[int]
    size: int
    """The size in bytes."""

    @classmethod
    def of(cls, shape: list[int], dtype: torch.dtype) -> "TensorHeader":
        return cls(DTYPE_NAMES[dtype], shape, math.prod(shape) * dtype.itemsize)


def file_order(headers: Mapping[str, TensorHeader]) -> list[str]:
    """Returns the tensors' names in the order in which they are written.

    Wider dtypes come first, which aligns every tensor. Sorting by name after that keeps a block's tensors together.
    """

    def item_size(name: str) -> int:
        return headers[name].size // max(1, math.prod(headers[name].shape))

    return sorted(headers, key=lambda name: (-item_size(name), name))


def file_start(headers: Mapping[str, TensorHeader]) -> bytes:
    """Returns the file's header and its length prefix. The tensors' bytes must follow in `file_order`."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name in file_order(headers):
        dtype, shape, size = headers[name]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, start + size]}
        start += size
    content = json.dumps(entries, separators=(",", ":")).encode()
    content += b" " * (-len(content) % 8)
    return len(content).to_bytes(8, "little") + content


def tensor_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
