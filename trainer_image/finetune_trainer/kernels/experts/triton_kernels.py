"""The Triton source of the grouped matmuls, and their launches.

One program writes each result and adds its terms in a fixed order, so the results are reproducible. The tile sizes are
fixed for the same reason, and no kernel is specialized on the number of rows or of experts, so each is compiled once.
Offsets into a stack and into the rows are 64-bit, because either can have more than 2**31 elements.
"""

# Triton reads a kernel's annotations as types of its own, so the arguments cannot have Python's. It also turns a
# kernel's Python numbers into tensors.
# mypy: disable-error-code="no-untyped-def, untyped-decorator, attr-defined"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_SORT_BLOCK = 4096
_ROW_TILES_PER_GROUP = tl.constexpr(8)
"""Neighbouring programs share this many row tiles and a few column tiles, so that both stay in the L2 cache."""
_EXPERT_BLOCK = tl.constexpr(256)


def sort_by_expert(top_k_index: Tensor, slots: Tensor, tokens: Tensor, ends: Tensor) -> None:
    sizes = top_k_index.numel(), top_k_index.size(1)
    _sort[(len(ends),)](top_k_index, slots, tokens, ends, *sizes, block=_SORT_BLOCK, num_warps=8)


def grouped_matmul(
    x: Tensor,
    index: Tensor | None,
    stack: Tensor,
    ends: Tensor,
    scale: float,
    low: Tensor | None,
    up: Tensor | None,
    bias: Tensor | None,
    output_index: Tensor | None,
    output: Tensor,
) -> None:
    experts, inputs, outputs = stack.shape
    rank, up_strides = (0, (0, 0, 0)) if up is None else (up.size(1), up.stride())
    tiles = _tiles(x.dtype, None, outputs)
    # The host does not know the groups' sizes, so it allows each expert one partly filled tile.
    groups = triton.cdiv(len(output) // tiles["block_m"] + experts, _ROW_TILES_PER_GROUP.value)
    programs = groups * _ROW_TILES_PER_GROUP.value * triton.cdiv(outputs, tiles["block_n"])
    x, low, bias = (None if own is None else own.contiguous() for own in (x, low, bias))  # type: ignore[assignment]
    tensors = x, index, stack, ends, low, up, bias, output_index, output
    sizes = experts, inputs, outputs, rank, *stack.stride(), *up_strides
    _matmul[(programs,)](*tensors, float(scale), *sizes, block_rank=16, **tiles)


def grouped_outer(
    left: Tensor, left_index: Tensor | None, right: Tensor, right_index: Tensor | None, ends: Tensor, output: Tensor
) -> None:
    experts, height, width = output.shape
    tiles = _tiles(left.dtype, height, width)
    grid = triton.cdiv(height, tiles["block_m"]) * triton.cdiv(width, tiles["block_n"]), experts
    _outer[grid](left.contiguous(), left_index, right.contiguous(), right_index, ends, output, height, width, **tiles)


def _tiles(dtype: torch.dtype, height: int | None, width: int) -> dict[str, Any]:
    """Returns the launch options for a result of this size.

    A pipeline stage takes at most 32 KiB of shared memory. sm_86 and sm_89 have 99 KiB, and AMD's GPUs have 64 KiB.
    """
    side, depth = (64, 32) if dtype == torch.float32 else (128, 64)
    block_m, block_n = (min(side, max(16, triton.next_power_of_2(size))) for size in (height or side, width))
    warps = 8 if block_m * block_n == 128 * 128 else 4
    stages = 2 if torch.version.hip else 3
    return {"block_m": block_m, "block_n": block_n, "block_k": depth, "num_warps": warps, "num_stages": stages}


@triton.jit(do_not_specialize=["count", "top_k"], do_not_specialize_on_alignment=["ids"])
def _sort(ids, slots, tokens, ends, count, top_k, block: tl.constexpr):
    """A stable counting sort with one program for each expert, where torch's sort takes a dozen launches."""
    expert = tl.program_id(0)
    position = 0
    for start in range(0, count, block):
        slot = start + tl.arange(0, block)
        position += tl.sum((tl.load(ids + slot, slot < count, expert) < expert).to(tl.int32))
    for start in range(0, count, block):
        slot = start + tl.arange(0, block)
        is_own = tl.load(ids + slot, slot < count, -1) == expert
        place = position + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(slots + place, slot, is_own)
        tl.store(tokens + place, slot // top_k, is_own)
        position += tl.sum(is_own.to(tl.int32))
    tl.store(ends + expert, position)


@triton.jit(do_not_specialize=["experts"])
def _matmul(
    x, index, stack, ends, low, up, bias, output_index, output, scale,
    experts, inputs, outputs, rank, stack_e, stack_k, stack_n, up_e, up_k, up_n,
    block_rank: tl.constexpr, block_m: tl.constexpr, block_n: tl.constexpr, block_k: tl.constexpr,
):  # fmt: skip
    program, column_tiles = tl.program_id(0), tl.cdiv(outputs, block_n)
    tile = program // (_ROW_TILES_PER_GROUP * column_tiles) * _ROW_TILES_PER_GROUP + program % _ROW_TILES_PER_GROUP
    columns = program // _ROW_TILES_PER_GROUP % column_tiles * block_n + tl.arange(0, block_n)

    # Expert e's tiles are numbered from `start // block_m + e`, which leaves room for all of them before the next's.
    expert = 0
    for first in range(0, experts, _EXPERT_BLOCK):
        others = first + tl.arange(0, _EXPERT_BLOCK)
        next_tiles = tl.load(ends + others, others < experts, 0) // block_m + others + 1
        expert += tl.sum(((next_tiles <= tile) & (others < experts)).to(tl.int32))
    if expert == experts:
        return
    start, end = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    start += (tile - start // block_m - expert) * block_m
    if start >= end:
        return

    rows = start + tl.arange(0, block_m)
    has_row, has_column = rows < end, columns < outputs
    own = expert.to(tl.int64)
    total = tl.zeros((block_m, block_n), tl.float32)
    x_rows, stack_columns = x + _looked_up(index, rows, has_row) * inputs, stack + own * stack_e + columns * stack_n
    total = _add_product(total, x_rows, has_row, stack_columns, has_column, stack_k, inputs, block_k) * scale
    if low is not None:
        low_rows, up_columns = low + rows.to(tl.int64) * rank, up + own * up_e + columns * up_n
        total = _add_product(total, low_rows, has_row, up_columns, has_column, up_k, rank, block_rank)
    if bias is not None:
        total += tl.load(bias + own * outputs + columns, has_column, 0).to(tl.float32)[None, :]
    targets = output + _looked_up(output_index, rows, has_row)[:, None] * outputs + columns[None, :]
    tl.store(targets, total.to(output.dtype.element_ty), has_row[:, None] & has_column[None, :])


@triton.jit
def _add_product(total, rows, has_row, columns, has_column, stride, depth, block: tl.constexpr):
    """`rows` and `columns` point to first elements. A row is contiguous, and a column's elements are `stride` apart."""
    steps = tl.arange(0, block)
    left, right = rows[:, None] + steps[None, :], columns[None, :] + steps[:, None] * stride
    for done in range(0, depth, block):
        inside = steps < depth - done
        a = tl.load(left, has_row[:, None] & inside[None, :], 0)
        b = tl.load(right, inside[:, None] & has_column[None, :], 0)
        total = tl.dot(a, b, total, input_precision="ieee")  # By default fp32 would be rounded to TF32.
        left += block
        right += block * stride
    return total


@triton.jit
def _outer(
    left, left_index, right, right_index, ends, output, height, width,
    block_m: tl.constexpr, block_n: tl.constexpr, block_k: tl.constexpr,
):  # fmt: skip
    program, expert = tl.program_id(0), tl.program_id(1)
    tiles_m, tiles_n = tl.cdiv(height, block_m), tl.cdiv(width, block_n)
    tile_m, tile_n = tl.swizzle2d(program // tiles_n, program % tiles_n, tiles_m, tiles_n, _ROW_TILES_PER_GROUP)
    m, n = tile_m * block_m + tl.arange(0, block_m), tile_n * block_n + tl.arange(0, block_n)
    start, end = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    total = tl.zeros((block_m, block_n), tl.float32)
    for first in range(start, end, block_k):
        rows = first + tl.arange(0, block_k)
        has_row = rows < end
        left_rows = left + _looked_up(left_index, rows, has_row) * height
        right_rows = right + _looked_up(right_index, rows, has_row) * width
        a = tl.load(left_rows[None, :] + m[:, None], has_row[None, :] & (m < height)[:, None], 0)
        b = tl.load(right_rows[:, None] + n[None, :], has_row[:, None] & (n < width)[None, :], 0)
        total = tl.dot(a, b, total, input_precision="ieee")
    targets = output + (expert.to(tl.int64) * height + m[:, None]) * width + n[None, :]
    tl.store(targets, total.to(output.dtype.element_ty), (m < height)[:, None] & (n < width)[None, :])


@triton.jit
def _looked_up(index, rows, has_row):
    if index is not None:
        rows = tl.load(index + rows, has_row, 0)
    return rows.to(tl.int64)
