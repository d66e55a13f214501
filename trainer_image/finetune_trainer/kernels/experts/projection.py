"""One matrix of every expert, with its bias and its LoRA adapter, as one differentiable operation.

PEFT adds the update to the whole stack of experts in every forward pass, and keeps that copy for the backward pass.
Here each row is multiplied by its expert's two low-rank factors instead. Only the input is saved, so the copy of a
token for each of its experts never outlives a pass.
"""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from finetune_trainer.kernels.experts.grouped import GroupedMatmuls, Routing, Rows

_ALIGNED_WIDTH = 16
"""The multiple to which thin matrices are padded, because a grouped matmul needs aligned rows."""


class Weights(NamedTuple):
    """An expert computes `x @ stack + scale * x @ down @ up + bias`. Each tensor has the experts as dimension 0."""

    stack: Tensor
    bias: Tensor | None = None
    down: Tensor | None = None
    up: Tensor | None = None
    scale: float = 1

    def with_adapter(self, down: Tensor, up: Tensor, scale: float) -> "Weights":
        """PEFT's B has the experts as its innermost dimension, so it is copied. Its A is used in place."""
        down, up = down.mT, up.mT
        if padding := -up.size(2) % _ALIGNED_WIDTH:
            down, up = torch.constant_pad_nd(down, (0, 0, 0, padding)), torch.constant_pad_nd(up, (0, padding))
        return self._replace(down=down.contiguous().mT, up=up.contiguous().mT, scale=scale)


Tokens = Literal["input", "output"] | None
"""The side of a projection that has a row for each token and not for each sorted slot. An output sums its slots."""


def project(matmuls: GroupedMatmuls, x: Tensor, weights: Weights, routing: Routing, tokens: Tokens) -> Tensor:
    output: Tensor = _Projection.apply(x, *weights, matmuls, routing, tokens)  # type: ignore[no-untyped-call]
    return output


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *arguments: Any) -> Tensor:
        stack, bias, down, up, scale, matmuls, routing, tokens = arguments
        rows = matmuls.gather(x, routing) if tokens == "input" else Rows(x)
        low = None if down is None else matmuls.multiply(rows, down, routing, scale=scale)
        is_trained = ctx.needs_input_grad[1] or ctx.needs_input_grad[3]
        ctx.save_for_backward(x if is_trained else None, stack, down, up, low, *routing[:3])
        ctx.options = scale, matmuls, tokens, routing.token_count
        low_rank = None if low is None else (low, up)
        output: Tensor = matmuls.multiply(rows, stack, routing, low_rank=low_rank, bias=bias, unsort=tokens == "output")
        return _summed_by_token(output, routing.token_count) if tokens == "output" else output

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        x, stack, down, up, low, slots, slot_tokens, ends = ctx.saved_tensors
        scale, matmuls, tokens, token_count = ctx.options
        routing, d_output = Routing(slots, slot_tokens, ends, token_count), d_outputs[0].contiguous()
        needs_x, needs_stack, needs_bias, needs_down, needs_up = ctx.needs_input_grad[:5]
        d_x = d_stack = d_bias = d_down = d_up = None

        d_rows = matmuls.gather(d_output, routing) if tokens == "output" else Rows(d_output)
        d_low = None if up is None else matmuls.multiply(d_rows, up.mT, routing, scale=scale)

        def gradient_of(weight: Tensor, inputs: Rows, d_products: Rows) -> Any:
            """It is computed in the weight's own memory layout, or autograd would copy it."""
            if weight.stride(2) == 1:
                return matmuls.outer(inputs, d_products, routing)
            return matmuls.outer(d_products, inputs, routing).mT

        if x is not None:
            rows = matmuls.gather(x, routing) if tokens == "input" else Rows(x)
            d_stack = gradient_of(stack, rows, d_rows) if needs_stack else None
            d_down = gradient_of(down, rows, Rows(d_low)) if needs_down else None  # type: ignore[arg-type]
            del rows
        if needs_up:
            d_up = gradient_of(up, Rows(low), d_rows)
        if needs_bias:
            ones = d_output.new_ones(len(routing.slots), _ALIGNED_WIDTH)
            d_bias = matmuls.outer(Rows(ones), d_rows, routing)[:, 0]
        if needs_x:
            low_rank = None if d_low is None else (d_low, down.mT)
            d_x = matmuls.multiply(d_rows, stack.mT, routing, low_rank=low_rank, unsort=tokens == "input")
            d_x = _summed_by_token(d_x, token_count) if tokens == "input" else d_x
        return d_x, d_stack, d_bias, d_down, d_up, None, None, None, None


def _summed_by_token(slots: Tensor, tokens: int) -> Tensor:
    """torch adds in fp32 and in a fixed order, which an `index_add_` would not."""
    return slots if len(slots) == tokens else slots.view(tokens, -1, slots.size(1)).sum(1)
