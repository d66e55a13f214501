"""Reading and writing CUDA tensors from the CPU, which works because the stand-in's device memory is host memory."""

from typing import Any

import torch

_CPU = torch.device("cpu")


def on_host(value: Any) -> Any:
    """The CPU's counterpart of an operation's argument. A tensor's counterpart shares its memory."""
    if isinstance(value, torch.Tensor):
        return _alias(value) if value.is_cuda else value
    if isinstance(value, list | tuple):
        return [on_host(item) for item in value]
    if isinstance(value, dict):
        return {name: on_host(item) for name, item in value.items()}
    if isinstance(value, torch.device):
        return _CPU
    if isinstance(value, torch.Generator) and value.device.type == "cuda":
        return torch.Generator().manual_seed(seed_of(value))
    return value


def seed_of(generator: torch.Generator) -> int:
    """A CUDA generator's state is a seed and an offset. Recomputation needs equal states to give equal numbers."""
    return hash((generator.initial_seed(), generator.get_offset())) % 2**63


def on_device(value: Any) -> Any:
    """Copies a CPU result, or a tuple of them, into new device memory."""
    if isinstance(value, tuple):
        return tuple(map(on_device, value))
    if not isinstance(value, torch.Tensor):
        return value
    result = torch.empty_like(value, device="cuda")
    _alias(result).copy_(value)
    return result


def fill(results: Any, values: Any) -> None:
    """Writes `values` into `results`. Results beyond them, such as a kernel's workspace, stay as they are."""
    if isinstance(results, list | tuple):
        for result, value in zip(results, values if isinstance(values, list | tuple) else [values], strict=False):
            fill(result, value)
    elif isinstance(results, torch.Tensor) and results.numel() and values is not None:
        written_in_place = results.data_ptr() == values.data_ptr()
        if not written_in_place:
            on_host(results).copy_(values)


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=_CPU)
    storage = tensor.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())
    empty = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    return empty.set_(same, tensor.storage_offset(), tensor.shape, tensor.stride())
