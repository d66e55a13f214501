"""Small functions of rows, each turned into one GPU kernel by torch.compile.

Autograd never sees them. Each fused layer calls one in its forward pass and one in its backward pass, so what a layer
keeps between the two does not depend on the compiler.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

# A function is compiled for each width and option that it meets, in the start-up check's miniature and in the model.
_MOST_VARIANTS = 64


class RowKernel:
    """Wraps a function whose matrices all have a row for each token. One compilation serves any number of rows."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *arguments: Any) -> Any:
        return self.launch(*map(_normalized, arguments))

    def launch(self, *arguments: Any) -> Any:
        # The limit is set for each call, because the backward pass runs on another thread, with settings of its own.
        with torch.compiler.config.patch(recompile_limit=_MOST_VARIANTS):  # type: ignore[attr-defined]
            return self._compiled(*arguments)

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        # By default each rank would start a pool of compiler processes, which a handful of kernels does not repay.
        return torch.compile(self.function, fullgraph=True, dynamic=False, options={"compile_threads": 1})


def _normalized(argument: Any) -> Any:
    """Other strides, or a wish for a gradient, would each be compiled separately."""
    if not isinstance(argument, torch.Tensor):
        return argument
    tensor = argument.detach().contiguous()
    if tensor.ndim > 1:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor
