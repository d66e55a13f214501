"""The grouped matmuls as one Triton launch each, on NVIDIA and AMD, with no wait for the device.

They are registered as torch operations, so that a quantized stack is dequantized for them as for any other matmul.

No library serves here. Liger's fused MoE reads a size back from the device, adds floats atomically and has neither
adapters nor biases, and Inductor's grouped matmul needs Hopper.
"""

from types import ModuleType

import torch
from torch import Tensor

from finetune_trainer.kernels.experts.grouped import GroupedMatmuls, Routing, Rows


class TritonMatmuls(GroupedMatmuls):
    def route(self, top_k_index: Tensor, experts: int) -> Routing:
        slots, tokens, ends = _sort_by_expert(top_k_index.contiguous(), experts)
        return Routing(slots, tokens, ends, len(top_k_index))

    def gather(self, tokens: Tensor, routing: Routing) -> Rows:
        return Rows(tokens, routing.tokens)

    def multiply(
        self,
        rows: Rows,
        stack: Tensor,
        routing: Routing,
        *,
        scale: float = 1,
        low_rank: tuple[Tensor, Tensor] | None = None,
        bias: Tensor | None = None,
        unsort: bool = False,
    ) -> Tensor:
        low, up = low_rank or (None, None)
        output: Tensor = _grouped_matmul(
            *rows, stack, routing.ends, scale, low, up, bias, routing.slots if unsort else None
        )
        return output

    def outer(self, left: Rows, right: Rows, routing: Routing) -> Tensor:
        output: Tensor = _grouped_outer(*left, *right, routing.ends)
        return output


def _kernels() -> ModuleType:
    from finetune_trainer.kernels.experts import triton_kernels  # The CPU build of torch comes without Triton.

    return triton_kernels


@torch.library.custom_op("finetune::sort_by_expert", mutates_args=())
def _sort_by_expert(top_k_index: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    results: tuple[Tensor, Tensor, Tensor] = _empty_routing(top_k_index, experts)
    _kernels().sort_by_expert(top_k_index, *results)
    return results


@_sort_by_expert.register_fake
def _empty_routing(top_k_index: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    slots, tokens = (top_k_index.new_empty(top_k_index.numel(), dtype=torch.int64) for _ in range(2))
    return slots, tokens, top_k_index.new_empty(experts, dtype=torch.int32)


@torch.library.custom_op("finetune::grouped_matmul", mutates_args=())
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
    output: Tensor = _empty_product(x, index, stack)
    _kernels().grouped_matmul(x, index, stack, ends, scale, low, up, bias, output_index, output)
    return output


@_grouped_matmul.register_fake
def _empty_product(x: Tensor, index: Tensor | None, stack: Tensor, *_: object) -> Tensor:
    return x.new_empty((x if index is None else index).size(0), stack.size(2))


@torch.library.custom_op("finetune::grouped_outer", mutates_args=())
def _grouped_outer(
    left: Tensor, left_index: Tensor | None, right: Tensor, right_index: Tensor | None, ends: Tensor
) -> Tensor:
    output: Tensor = _empty_stack(left, left_index, right, right_index, ends)
    _kernels().grouped_outer(left, left_index, right, right_index, ends, output)
    return output


@_grouped_outer.register_fake
def _empty_stack(left: Tensor, _: Tensor | None, right: Tensor, __: Tensor | None, ends: Tensor) -> Tensor:
    return left.new_empty(ends.size(0), left.size(1), right.size(1))
