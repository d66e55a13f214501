"""How the CPU computes an operation's values. For most it runs its own kernel, and the exceptions are here."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch._ops import OpOverload

from cuda_standin import experts
from cuda_standin.attention import Attention

_MATMULS = frozenset({"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"})


def formula_for(operation: OpOverload[Any, Any]) -> Callable[..., Any]:
    """It takes the operation's arguments on the CPU. Its results may have a wider type than the operation's."""
    name = operation.overloadpacket.__name__
    if operation.namespace == "finetune":
        return experts.FORMULAS[name]
    if name in _MATMULS:
        return partial(_matmul_in_fp32, operation)
    if name in _ATTENTION:
        return partial(_by_name, _ATTENTION[name], [argument.name for argument in operation._schema.arguments])
    return _OTHER_TYPES.get(name, operation)


def _matmul_in_fp32(operation: OpOverload[Any, Any], *args: Any, **kwargs: Any) -> Any:
    """Tensor cores add up 16-bit products in fp32, and round once. The caller does that rounding.

    The CPU's own 16-bit matmul is also many times slower than this on a processor without AVX-512.
    """

    def widened(value: Any) -> Any:
        is_half = isinstance(value, torch.Tensor) and value.dtype in (torch.bfloat16, torch.float16)
        return value.float() if is_half else value

    # Only CUDA has the overloads with an `out_dtype`.
    operands = [widened(value) for value in args if not isinstance(value, torch.dtype)]
    return operation.overloadpacket(*operands, **{name: widened(value) for name, value in kwargs.items()})


# The CUDA kernels of these take mixed types, or types that the CPU's do not, or save nothing for the backward pass.
_OTHER_TYPES: dict[str, Callable[..., Any]] = {
    "_softmax": lambda x, dim, _: x.float().softmax(dim),
    "_log_softmax": lambda x, dim, _: x.float().log_softmax(dim),
    "_softmax_backward_data": lambda d_y, y, dim, _: torch._softmax_backward_data(
        d_y.float(), y.float(), dim, torch.float32
    ),
    "_log_softmax_backward_data": lambda d_y, y, dim, _: torch._log_softmax_backward_data(
        d_y.float(), y.float(), dim, torch.float32
    ),
    "log_sigmoid_backward": lambda d_y, x, _: d_y * torch.sigmoid(-x),
    "histc": lambda x, *options: torch.histc(x.float(), *options),
}


def _by_name(formula: Callable[[SimpleNamespace], Any], names: list[str], *args: Any, **kwargs: Any) -> Any:
    """The dispatcher leaves out arguments that have their default, and for attention every default means "none"."""
    return formula(SimpleNamespace(**dict.fromkeys(names) | dict(zip(names, args, strict=False)) | kwargs))


def _dense(call: SimpleNamespace) -> Attention:
    bias = getattr(call, "attn_bias", None)
    return Attention(call.scale, bool(call.is_causal), bias=bias, dropout=call.dropout_p or 0.0)


def _packed(call: SimpleNamespace) -> Attention:
    return Attention(call.scale, bool(call.is_causal), call.window_size or (None, None))


_ATTENTION: dict[str, Callable[[SimpleNamespace], Any]] = {
    "_scaled_dot_product_flash_attention": lambda call: _dense(call).forward(call.query, call.key, call.value),
    "_scaled_dot_product_efficient_attention": lambda call: _dense(call).forward(call.query, call.key, call.value),
    "_scaled_dot_product_flash_attention_backward": lambda call: _dense(call).backward(
        call.grad_out, call.query, call.key, call.value
    ),
    "_scaled_dot_product_efficient_attention_backward": lambda call: _dense(call).backward(
        call.grad_out_, call.query, call.key, call.value
    ),
    "_varlen_attn": lambda call: _packed(call).packed_forward(
        call.query, call.key, call.value, call.cu_seq_q, call.cu_seq_k
    ),
    "_varlen_attn_backward": lambda call: _packed(call).packed_backward(
        call.grad_out, call.query, call.key, call.value, call.cu_seq_q, call.cu_seq_k
    ),
}
