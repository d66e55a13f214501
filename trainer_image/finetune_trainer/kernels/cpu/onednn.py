"""Runs fp32 matmuls through oneDNN, on the CPUs where that is much faster than torch's default.

torch uses MKL, which reaches less than half the possible speed on an AMD processor with AVX-512. oneDNN ships with
torch too, but no setting selects it for exact fp32, so the kernels are replaced for the whole process.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

# For smaller or thinner products, calling oneDNN costs more than it saves.
_MIN_MULTIPLICATIONS, _MIN_DIMENSION = 2**23, 32
# oneDNN cannot accumulate in place. Adding in chunks avoids a temporary as large as the LM head's gradient.
_ROWS_ADDED_AT_ONCE = 2048
_MAX_THIN_ROWS, _MIN_THIN_WEIGHT = 256, 2**16

_Suits = Callable[[torch.Tensor, torch.Tensor], bool]


@cache
def onednn_is_faster() -> bool:
    """Returns whether oneDNN is faster than MKL here for large products.

    The processor's type decides, and not a timing, so that a resumed run rounds as it did before.
    """
    return _is_amd_with_both() and bool(torch.cpu.get_capabilities().get("avx512_f"))


@cache  # The cache also keeps the Library alive. Its kernels are unregistered when it is freed.
def use_onednn() -> torch.library.Library:
    return _replace_matmuls(_is_large)


@contextmanager
def thin_matmuls() -> Iterator[None]:
    """Multiplies a few rows by a weight with oneDNN during the block. On AMD that makes decoding much faster."""
    library = _replace_matmuls(_is_thin) if _is_amd_with_both() else None
    try:
        yield
    finally:
        del library


def _is_amd_with_both() -> bool:
    both_built_in = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return bool(both_built_in and "AMD" in torch.cpu.get_capabilities().get("cpu_name", ""))


def _is_large(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.numel() * b.size(1) >= _MIN_MULTIPLICATIONS and min(*a.shape, *b.shape) >= _MIN_DIMENSION


def _is_thin(a: torch.Tensor, b: torch.Tensor) -> bool:
    return 0 < len(a) <= _MAX_THIN_ROWS and b.numel() >= _MIN_THIN_WEIGHT and b.T.is_contiguous()


def _replace_matmuls(suits: _Suits) -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    kernels: dict[str, Callable[..., Any]] = {"mm": _mm, "mm.out": _mm_out, "addmm": _addmm, "addmm_": _addmm_}
    with warnings.catch_warnings(action="ignore"):  # torch warns that kernels are being overridden.
        for name, kernel in kernels.items():
            default = torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed
            library.impl(name, partial(_choose, suits, kernel, default), "CPU", with_keyset=True, allow_override=True)
    return library


def _choose(
    suits: _Suits, kernel: Callable[..., Any], default: Callable[..., Any], keys: Any, *tensors: Any, **options: Any
) -> Any:
    a, b = tensors[-2:]
    if a.ndim == b.ndim == 2 and suits(a, b):
        scaled = "alpha" in options or "beta" in options
        if not scaled and all(tensor.dtype == torch.float32 for tensor in tensors):
            return kernel(*tensors, **options)
    return default(keys, *tensors, **options)


def _mm(a: torch.Tensor, b: torch.Tensor) -> Any:
    # A weight's gradient has this layout. The kernel below would have to transpose `a` first.
    if a.stride(0) == 1 and b.is_contiguous():
        return torch.ops.aten.mkldnn_linear_backward_weights(a.T.to_mkldnn(), b.to_mkldnn(), b, False)[0]
    # With other strides, oneDNN would fall back to a slow generic kernel.
    weight = b.T if b.T.is_contiguous() else b.contiguous().T
    return torch.ops.mkldnn._linear_pointwise(a.contiguous(), weight, None, "none", [], "")


def _mm_out(a: torch.Tensor, b: torch.Tensor, *, out: torch.Tensor) -> torch.Tensor:
    """Implements `mm.out`, which is the overload that compiled blocks call."""
    return out.resize_(a.size(0), b.size(1)).copy_(_mm(a, b))


def _addmm(base: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> Any:
    return _mm(a, b).add_(base)


def _addmm_(base: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    for part, rows in zip(base.split(_ROWS_ADDED_AT_ONCE), a.split(_ROWS_ADDED_AT_ONCE), strict=True):
        part.add_(_mm(rows, b))
    return base
