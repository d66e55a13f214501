"""Dequantizes the weights of a quantized checkpoint, where possible only for the shard that a rank asks for."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from finetune_trainer.data.sources.quantized_files import Scheme
from finetune_trainer.kernels.nf4 import bitsandbytes

Parts = dict[str, Tensor]
"""The tensors that store one quantized weight, keyed by the suffix that each adds to the weight's name."""

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_E8M0_BIAS = 127
_VALUES_AT_ONCE = 2**24


def plain_shape(scheme: Scheme, parts: Parts) -> list[int]:
    if scheme.method == "bitsandbytes":
        return list(_quant_state(parts).shape)
    if scheme.method == "mxfp4":
        experts, outputs, blocks, block_bytes = parts["_blocks"].shape
        return [experts, 2 * blocks * block_bytes, outputs]
    if "_packed" not in parts:
        return list(parts[""].shape)
    *rows, width = parts["_packed"].shape
    return [*rows, 2 * width] if parts["_packed"].dtype == torch.uint8 else parts["_shape"].tolist()


def dequantize(scheme: Scheme, parts: Parts, rows: range, dtype: torch.dtype) -> Tensor:
    """Returns the dequantized slice `rows` of a weight's first dimension."""
    if scheme.method == "bitsandbytes":
        state = _quant_state(parts)
        state.dtype = dtype
        # bitsandbytes' blocks cross the matrix's rows, and its kernel is fast, so dequantize the whole weight.
        whole: Tensor = bitsandbytes().functional.dequantize_4bit(parts[""], state)
        return whole[rows.start : rows.stop].clone()
    shape = plain_shape(scheme, parts)
    decode: Callable[[slice], Tensor] = _Mxfp4(parts) if scheme.method == "mxfp4" else _Scaled(scheme, parts, shape)
    weight = torch.empty(len(rows), *shape[1:], dtype=dtype)
    step = max(1, _VALUES_AT_ONCE // math.prod(shape[1:]))
    for start in range(0, len(rows), step):
        own = rows[start : start + step]
        weight[start : start + step] = decode(slice(own.start, own.stop))
    return weight


def _quant_state(parts: Parts) -> Any:
    state = {name.removeprefix("."): tensor for name, tensor in parts.items() if name}
    return bitsandbytes().functional.QuantState.from_dict(state, torch.device("cpu"))


class _Mxfp4:
    """Decodes gpt-oss's MXFP4 experts.

    Each block of 32 inputs shares a power-of-two scale, and the model holds each expert transposed.
    """

    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    def __call__(self, rows: slice) -> Tensor:
        scales = _as_factors(self._parts["_scales"][rows])
        return (_from_e2m1(self._parts["_blocks"][rows]) * scales[..., None]).flatten(-2).mT


class _Scaled:
    """Decodes a weight as (code - zero point) x scale, where a grid of scales covers it in equal blocks."""

    def __init__(self, scheme: Scheme, parts: Parts, shape: list[int]) -> None:
        self._parts = parts
        self._shape = shape
        self._block_shapes = scheme.block_shapes
        self._scales = _as_factors(parts["_scale_inv"] if "_scale_inv" in parts else parts["_scale"])
        if "_global_scale" in parts:
            self._scales = self._scales / parts["_global_scale"].float()
        self._bits = 0
        if "_packed" in parts and parts["_packed"].dtype == torch.int32:
            self._bits = 4 if parts["_packed"].size(-1) == math.ceil(shape[-1] / 8) else 8
        self._zero_points = parts.get("_zero_point")
        if self._zero_points is not None and self._zero_points.dtype == torch.int32:
            self._zero_points = _from_words(self._zero_points.mT, self._bits, shape[-2]).mT

    def __call__(self, rows: slice) -> Tensor:
        codes = self._codes(rows)
        if self._zero_points is not None:
            codes = codes - self._spread(self._zero_points.float(), rows)
        return codes * self._spread(self._scales, rows)

    def _codes(self, rows: slice) -> Tensor:
        if "_packed" not in self._parts:
            return self._parts[""][rows].float()
        stored = self._parts["_packed"][rows]
        return _from_words(stored, self._bits, self._shape[-1]).float() if self._bits else _from_e2m1(stored)

    def _spread(self, grid: Tensor, rows: slice) -> Tensor:
        """Expands a grid of per-block values so that it broadcasts to the slice `rows` of the weight."""
        grid = grid.reshape(*grid.shape, *[1] * (len(self._shape) - grid.ndim))
        for dim, size in enumerate(self._shape):
            if grid.size(dim) == 1:
                continue
            cells = torch.arange(size) // self._block_size(dim, grid.size(dim))
            # With activation ordering, each column names its own group.
            if dim == len(self._shape) - 1 and "_g_idx" in self._parts and self._parts["_g_idx"].min() >= 0:
                cells = self._parts["_g_idx"]
            grid = grid.index_select(dim, cells[rows] if dim == 0 else cells)
        return grid

    def _block_size(self, dim: int, cells: int) -> int:
        """Returns the block size along `dim`.

        The config's size is preferred, because the shapes do not determine it when the last block is partial.
        """
        size, from_end = self._shape[dim], dim - len(self._shape)
        stated = [shape[from_end] for shape in self._block_shapes if from_end >= -2]
        return next((block for block in stated if math.ceil(size / block) == cells), math.ceil(size / cells))


def _as_factors(scales: Tensor) -> Tensor:
    """Returns the scales as fp32 factors. A uint8 scale is an E8M0 exponent."""
    return (scales.float() - _E8M0_BIAS).exp2() if scales.dtype == torch.uint8 else scales.float()


def _from_e2m1(stored: Tensor) -> Tensor:
    """Decodes two E2M1 floats from each byte, low nibble first."""
    return _E2M1[torch.stack([stored & 0xF, stored >> 4], dim=-1).flatten(-2).int()]


def _from_words(stored: Tensor, bits: int, width: int) -> Tensor:
    """Decodes the signed integers in each int32, lowest bits first. They are stored offset by half their range."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32)
    codes: Tensor = (stored[..., None] >> shifts) & (2**bits - 1)
    return codes.flatten(-2)[..., :width] - (1 << (bits - 1))
