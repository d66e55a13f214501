"""A frozen weight that is dequantized for each operation, so that autograd saves only its codes and scales."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from finetune_trainer.kernels.quantized_data import QuantizedData

aten = torch.ops.aten


class QuantizedWeight(Tensor):
    """A tensor subclass with the shape and dtype of the dequantized weight, so model code can use it freely.

    Transposing it or selecting one expert does not dequantize, because autograd would save that result.
    """

    quantized: QuantizedData
    transposed: bool
    """Whether the last two dimensions are swapped relative to `quantized`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, quantized: QuantizedData, dtype: torch.dtype, transposed: bool = False) -> "QuantizedWeight":
        *experts, rows, columns = quantized.shape
        shape, strides = ((columns, rows), (1, columns)) if transposed else ((rows, columns), (columns, 1))
        weight = Tensor._make_wrapper_subclass(
            cls,
            (*experts, *shape),
            (*(rows * columns for _ in experts), *strides),
            dtype=dtype,
            device=quantized.codes.device,
        )
        weight.quantized, weight.transposed = quantized, transposed
        return weight

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"QuantizedWeight({list(self.shape)}, {self.dtype})"

    def dequantized(self) -> Tensor:
        weight = self.quantized.dequantize(self.dtype)
        return weight.mT if self.transposed else weight

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if isinstance(args[0], cls) and (view := args[0]._view(func, *args[1:])) is not None:
            return view
        args, kwargs = tree_map_only(cls, cls.dequantized, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _view(self, func: Callable[..., Any], *args: Any) -> "QuantizedWeight | None":
        if func in (aten.detach.default, aten.alias.default):
            return QuantizedWeight(self.quantized, self.dtype, self.transposed)
        if func is aten.select.int and self.ndim > 2 and args[0] == 0:
            expert = type(self.quantized)(*(part[args[1]] for part in self.quantized))
            return QuantizedWeight(expert, self.dtype, self.transposed)
        if self._swaps_last_two(func, *args):
            return QuantizedWeight(self.quantized, self.dtype, not self.transposed)
        return None

    def _swaps_last_two(self, func: Callable[..., Any], *args: Any) -> bool:
        *leading, row, column = range(self.ndim)
        if func is aten.transpose.int:
            return {dim % self.ndim for dim in args} == {row, column}
        if func is aten.permute.default:
            return [dim % self.ndim for dim in args[0]] == [*leading, column, row]
        return func is aten.t.default
