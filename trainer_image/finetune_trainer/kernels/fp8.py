"""A linear layer whose output and input gradient are multiplied in FP8, with torchao's row-wise recipe.

Each token and each row of the weight has its own scale, so a token's result does not depend on the others in its pack.
The weight's gradient is a sum over tokens. In FP8 its scales would span the pack, so it stays in bf16.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from finetune_api.process import import_torchao
from finetune_trainer.kernels.layers.compiled import TokenwiseKernel

WIDTH_MULTIPLE = 16
"""FP8 matmuls need both sides of a weight to be a multiple of this."""


def _output(x: Tensor, weight: Tensor) -> Tensor:
    return _product(x, weight.T, backward=False)


def _input_gradient(d_output: Tensor, weight: Tensor) -> Tensor:
    return _product(d_output, weight, backward=True)


def _product(rows: Tensor, columns: Tensor, *, backward: bool) -> Tensor:
    """On the CPU, torchao rounds both operands to FP8 in the same way, and multiplies them in fp32."""
    from torchao.float8 import GemmInputRole, LinearMMConfig, ScaledMMConfig, ScalingGranularity
    from torchao.float8.config import e4m3_dtype
    from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic

    role = GemmInputRole.GRAD_OUTPUT if backward else GemmInputRole.INPUT
    accurate = ScaledMMConfig(emulate=not rows.is_cuda)
    config = LinearMMConfig(output=accurate._replace(use_fast_accum=True), grad_input=accurate)
    scaling = {"scaling_granularity": ScalingGranularity.AXISWISE, "round_scales_to_power_of_2": True}
    left = hp_tensor_to_float8_dynamic(rows, e4m3_dtype, config, gemm_input_role=role, axiswise_dim=-1, **scaling)
    right = hp_tensor_to_float8_dynamic(
        columns, e4m3_dtype, config, gemm_input_role=GemmInputRole.WEIGHT, axiswise_dim=0, **scaling
    )
    return torch.mm(left, right)


# Without the compiler, a cast takes about ten passes over its tensor, which would cost more than FP8 saves.
_OUTPUT = TokenwiseKernel(_output)
_INPUT_GRADIENT = TokenwiseKernel(_input_gradient)


def output(x: Tensor, weight: Tensor) -> Tensor:
    """Returns `x @ weight.T`, outside of autograd."""
    import_torchao()
    result: Tensor = (_OUTPUT if x.is_cuda else _output)(x, weight)
    return result


def input_gradient(d_output: Tensor, weight: Tensor) -> Tensor:
    """Returns `d_output @ weight`, outside of autograd."""
    import_torchao()
    result: Tensor = (_INPUT_GRADIENT if d_output.is_cuda else _input_gradient)(d_output, weight)
    return result


def multiply_in_fp8(layer: nn.Linear) -> None:
    """Changes only the layer's forward, so its parameters, their names and their types stay as they are."""
    # As part of a compiled block, the layer might keep a copy of its gathered weight for the backward pass.
    forward = partial(torch.compiler.disable(_forward), layer)
    vars(layer).update(forward=forward, trains_in_fp8=True)


def is_in_fp8(layer: nn.Module) -> bool:
    """Only training steps use FP8. Evaluation and generation run in bf16, as the exported model will."""
    return "trains_in_fp8" in vars(layer) and torch.is_grad_enabled()


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    if not is_in_fp8(layer):
        return nn.Linear.forward(layer, x)
    flat: Tensor = _Linear.apply(x.reshape(-1, x.size(-1)), layer.weight)  # type: ignore[no-untyped-call]
    product = flat.view(*x.shape[:-1], layer.out_features)
    return product if layer.bias is None else product + layer.bias


class _Linear(torch.autograd.Function):
    """torchao's own layer computes the gradient of a frozen weight too, and keeps the input for it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return output(x, weight)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Any) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), (d_output,) = ctx.saved_tensors, d_outputs
        d_x = input_gradient(d_output, weight) if ctx.needs_input_grad[0] else None
        return d_x, None if x is None else d_output.T @ x
