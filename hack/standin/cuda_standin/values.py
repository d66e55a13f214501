"""True values on the stand-in device.

An operation on CUDA tensors first runs torch's CUDA code, which checks its arguments, allocates its results and
launches kernels that do nothing. The CPU then computes the values into that same memory. Collectives go over gloo.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack

from cuda_standin import runtime
from cuda_standin.formulas import formula_for
from cuda_standin.memory import fill, on_device, on_host, seed_of

Operation = OpOverload[Any, Any]
Handler = Callable[[Operation, Sequence[Any], dict[str, Any]], Any]

# These launch no kernel: they allocate, view or describe a tensor, or copy one number to the host.
_NO_KERNEL = frozenset(
    {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "set_", "resize_"}
    | {"resize_storage_bytes_", "_unsafe_view", "_reshape_alias", "_reinterpret_tensor", "unsafe_split"}
    | {"is_pinned", "_pin_memory", "record_stream", "is_same_size", "_has_compatible_shallow_copy_type"}
    | {"_fused_sdp_choice", "_local_scalar_dense"}
)
# The CUDA code of these reads back a number that one of its own kernels should have written, so it cannot run here.
_READ_BACK = frozenset(
    {"nonzero", "masked_select", "_unique2", "unique_consecutive", "unique_dim", "bincount", "equal", "allclose"}
)
_INDEXING = frozenset({"index", "index_put", "index_put_", "_index_put_impl_"})
_TRACING_TYPES = frozenset({"FakeTensor", "FunctionalTensor"})


def install(_: object) -> None:
    """Computes values from now on, in this thread and in those that start later."""
    # cuDNN has a CUDA runtime of its own linked in, which the stand-in cannot replace.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    _Values().__enter__()  # type: ignore[no-untyped-call]
    bootstrap = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def bootstrap_with_values(thread: threading.Thread) -> None:
        torch._C._push_on_torch_dispatch_stack(_Values())  # type: ignore[no-untyped-call]
        try:
            bootstrap(thread)
        finally:
            # Left to the thread's destructors, the mode could be freed after Python has ended, which aborts.
            torch._C._pop_torch_dispatch_stack(None)

    threading.Thread._bootstrap_inner = bootstrap_with_values  # type: ignore[attr-defined]


def without_values() -> AbstractContextManager[Any]:
    """Inside it only the host code runs. Kernels are really compiled, and their results hold arbitrary numbers."""
    context: AbstractContextManager[Any] = _disable_current_modes()
    return context


def computes_values() -> bool:
    return any(isinstance(mode, _Values) for mode in _get_current_dispatch_mode_stack())


class _Values(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch wraps every call to keep the compiler out, and every process imports the compiler."""
        return False

    def __torch_dispatch__(
        self, func: Any, types: Iterable[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        subclasses = {kind.__name__ for kind in types} - {"Tensor", "Parameter"}
        if subclasses & _TRACING_TYPES or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs)
        if subclasses:
            return NotImplemented  # A DTensor, for one, comes back here as operations on its local shard.
        handler, target = _handler_for(func), kwargs.get("device")
        if handler is None or (target and target.type == "meta") or not _has_cuda((*args, *kwargs.values())):
            return func(*args, **kwargs)
        return handler(func, args, kwargs)


def _has_cuda(values: Iterable[Any]) -> bool:
    for value in values:
        if isinstance(value, torch.Tensor):
            if value.is_cuda:
                return True
        elif isinstance(value, torch.device):
            if value.type == "cuda":
                return True
        elif isinstance(value, list | tuple) and _has_cuda(value):
            return True
    return False


@cache
def _handler_for(operation: Any) -> Handler | None:
    """None if the operation's CUDA code does all that it should without a kernel."""
    if not isinstance(operation, OpOverload):
        return None
    name = operation.overloadpacket.__name__
    if operation.is_view or name in _NO_KERNEL or torch.Tag.inplace_view in operation.tags:
        return None
    if operation.namespace == "c10d":
        return _collective
    if operation.namespace == "_c10d_functional":
        return _functional_collective
    if name in _READ_BACK:
        return _on_cpu_alone
    if name in _INDEXING:
        return _index
    if name == "repeat_interleave":
        return _repeat
    return _random if torch.Tag.nondeterministic_seeded in operation.tags else _launch_and_compute


def _launch_and_compute(operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    # Copies and fills do work on the stand-in, and would change an input before the CPU has read it.
    runtime.mute_writes(True)
    try:
        results = operation(*args, **kwargs)
    finally:
        runtime.mute_writes(False)
    options = {name: on_host(value) for name, value in kwargs.items() if name != "pin_memory"}
    fill(results, formula_for(operation)(*on_host(args), **options))
    return results


def _random(operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The numbers follow from the state of the device's generator, and the CPU's generator is left as it was."""
    seed = seed_of(torch.cuda.default_generators[torch.cuda.current_device()])
    state = torch.get_rng_state()
    torch.default_generator.manual_seed(seed)
    try:
        return _launch_and_compute(operation, args, kwargs)
    finally:
        torch.set_rng_state(state)


def _on_cpu_alone(operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    runtime.waits.value += 1
    values = operation(*on_host(args), **on_host(kwargs))
    return args[0] if operation.overloadpacket.__name__.endswith("_") else on_device(values)


def _index(operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The size of a mask's selection is read back."""
    has_mask = any(index is not None and index.dtype == torch.bool for index in args[1])
    return (_on_cpu_alone if has_mask else _launch_and_compute)(operation, args, kwargs)


def _repeat(operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The size of the result is read back, unless the caller gives it."""
    return (_on_cpu_alone if kwargs.get("output_size") is None else _launch_and_compute)(operation, args, kwargs)


def _collective(operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The trainer's process groups send CPU tensors over gloo. It must finish while the memory is still held."""
    result = operation(*on_host(args), **kwargs)
    work = result[-1] if isinstance(result, tuple) else result
    torch.distributed.Work.unbox(work).wait()
    return (args[0], work) if isinstance(result, tuple) else work


def _functional_collective(operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = operation.overloadpacket.__name__
    if name in ("wait_tensor", "_wrap_tensor_autograd"):
        return args[0]
    result = torch.ops._c10d_functional.wait_tensor(operation(*on_host(args), **kwargs))
    return args[0] if name.endswith("_") else on_device(result)
