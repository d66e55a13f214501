"""flash-attn 4 on the stand-in. Its interface always checks the arguments and chooses a kernel, and never launches it.

With values, the results come from the definition and the kernel is not compiled. Without values it is compiled.
"""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest import mock

from cuda_standin import runtime
from cuda_standin.attention import Attention
from cuda_standin.memory import fill, on_host
from cuda_standin.values import computes_values, without_values


def patch_interface(interface: Any) -> None:
    interface.is_fake_mode = lambda: True  # This is flash-attn's own switch for compiling without a card.
    interface._flash_attn_fwd = _with_values(interface, interface._flash_attn_fwd, _forward)
    interface._flash_attn_bwd = _with_values(interface, interface._flash_attn_bwd, _backward)


def _with_values(interface: Any, function: Any, formula: Callable[[SimpleNamespace], Any]) -> Callable[..., Any]:
    signature = inspect.signature(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        runtime.launches.value += 1
        if not computes_values():
            return function(*args, **kwargs)
        arguments = signature.bind(*args, **kwargs)
        arguments.apply_defaults()
        with without_values(), mock.patch.object(interface.cute, "compile", _skip_compiling):
            results = function(*args, **kwargs)
            fill(results, formula(SimpleNamespace(**on_host(arguments.arguments))))
        return results

    vars(call).update(vars(function))  # The function finds its compile cache through its own global name.
    return call


def _skip_compiling(*_: Any, **__: Any) -> SimpleNamespace:
    """The result takes a kernel's place in flash-attn's caches, and writes nothing to the one on disk."""
    return SimpleNamespace(export_to_c=lambda **_: None)


def _attention(call: SimpleNamespace) -> Attention:
    window = call.window_size_left, call.window_size_right
    return Attention(call.softmax_scale, call.causal, window, softcap=call.softcap, sinks=call.learnable_sink)


def _forward(call: SimpleNamespace) -> Any:
    return _attention(call).packed_forward(call.q, call.k, call.v, call.cu_seqlens_q, call.cu_seqlens_k)


def _backward(call: SimpleNamespace) -> Any:
    return _attention(call).packed_backward(call.dout, call.q, call.k, call.v, call.cu_seqlens_q, call.cu_seqlens_k)
