"""The values of the trainer's Triton kernels for experts, from their definitions in fp32."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor


def _sort_by_expert(top_k_index: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    slots = top_k_index.flatten().argsort(stable=True)
    return slots, slots // top_k_index.size(1), top_k_index.flatten().bincount(minlength=experts).cumsum(0)


def _grouped_matmul(
    x: Tensor,
    index: Tensor | None,
    stack: Tensor,
    ends: Tensor,
    scale: float,
    low: Tensor | None,
    up: Tensor | None,
    bias: Tensor | None,
    output_index: Tensor | None,
) -> Tensor:
    products = [scale * rows @ matrix.float() for rows, matrix in zip(_by_expert(x, index, ends), stack, strict=True)]
    for expert, product in enumerate(products):
        if low is not None and up is not None:
            product += _by_expert(low, None, ends)[expert] @ up[expert].float()
        if bias is not None:
            product += bias[expert]
    output = torch.cat(products)
    return output if output_index is None else output[output_index.argsort()]


def _grouped_outer(
    left: Tensor, left_index: Tensor | None, right: Tensor, right_index: Tensor | None, ends: Tensor
) -> Tensor:
    pairs = zip(_by_expert(left, left_index, ends), _by_expert(right, right_index, ends), strict=True)
    return torch.stack([own_left.T @ own_right for own_left, own_right in pairs])


def _by_expert(values: Tensor, index: Tensor | None, ends: Tensor) -> list[Tensor]:
    rows = (values if index is None else values[index]).float()
    return [rows[start:end] for start, end in pairwise([0, *ends.tolist()])]


FORMULAS: dict[str, Callable[..., Any]] = {
    "sort_by_expert": _sort_by_expert,
    "grouped_matmul": _grouped_matmul,
    "grouped_outer": _grouped_outer,
}
