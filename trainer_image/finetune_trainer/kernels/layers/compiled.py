"""Small per-token functions, each compiled into one GPU kernel by torch.compile.

Autograd never sees them. Each fused layer calls one in its forward pass and one in its backward pass, so the tensors
that a layer saves between the two do not depend on the compiler.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch._functorch import config as functorch_config

# A function is compiled for each width and option that it meets, in the start-up check's miniature and in the model.
_MAX_VARIANTS = 64
_INDUCTOR_OPTIONS: dict[str, Any] = {
    # By default each rank would start a pool of compiler processes, which is not worth it for a few kernels.
    "compile_threads": 1,
    # This optimization depends on the number of tokens. With it, the norm's backward pass would recompile for a larger
    # micro-batch, and the job would train with a kernel that was never checked.
    "triton.mix_order_reduction": False,
    # A graph gets only contiguous tensors of the shapes that the guards have seen, so it need not check them again.
    "size_asserts": False,
}


_Graph = Callable[[list[Any]], Sequence[Any]]
"""The function that Inductor generates. It empties the list of inputs that it is given."""


class _GraphCall(NamedTuple):
    """A call that torch.compile has made to one of its compiled graphs."""

    graph: _Graph
    inputs: Sequence[Any]
    outputs: Sequence[Any]


class TokenwiseKernel:
    """Compiles a function whose matrix arguments, including the first argument, have tokens as dimension 0.

    One compilation serves any number of tokens, so training uses the same kernel that the check has tested.

    Dispatching through torch.compile costs several times as much host time as launching the graph. So only the first
    call with given shapes is dispatched and has its guards checked. Later calls go directly to that graph.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._direct_calls: dict[Hashable, Callable[[Sequence[Any]], Any]] = {}
        self._graph_calls: list[_GraphCall] = []

    def __call__(self, *arguments: Any) -> Any:
        return self.launch(*[value.contiguous() if isinstance(value, torch.Tensor) else value for value in arguments])

    def launch(self, *arguments: Any) -> Any:
        signature = tuple([(v.shape, v.dtype, v.device) if isinstance(v, torch.Tensor) else v for v in arguments])
        if direct_call := self._direct_calls.get(signature):
            return direct_call(arguments)
        # torch.compile specializes on sizes 0 and 1, and would build a kernel that has not been checked.
        if len(arguments[0]) < 2:
            return self.function(*arguments)
        if len(self._direct_calls) == _MAX_VARIANTS:
            # Nearly every pack has a different length, so the cache would grow without limit.
            self._direct_calls.clear()
        marked = list(map(_with_dynamic_token_count, arguments))
        # Set the limit on each call, because the backward pass runs on another thread with its own settings.
        with torch.no_grad(), torch.compiler.config.patch(recompile_limit=_MAX_VARIANTS):  # type: ignore[attr-defined]
            result = self._compiled(*marked)
        if self._graph_calls:  # The list is empty if TORCH_COMPILE_DISABLE made the function run eagerly.
            self._direct_calls[signature] = _direct_call_for(self._graph_calls.pop(), marked, result)
        return result

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        return torch.compile(self.function, backend=self._recording_inductor, fullgraph=True, dynamic=False)

    def _recording_inductor(self, module: torch.fx.GraphModule, examples: list[Any]) -> Any:
        from torch._inductor import compile_fx  # Importing it takes seconds, and most CPU jobs never need it.

        def compile_graph(*args: Any, **kwargs: Any) -> Any:
            compiled: Any = compile_fx.compile_fx_inner(*args, **kwargs)
            compiled.current_callable = partial(self._record, compiled.current_callable)
            return compiled

        # A hit in AOTAutograd's cache would skip `compile_graph`. Inductor's own cache still holds the kernels.
        with functorch_config.patch(enable_autograd_cache=False):
            return compile_fx.compile_fx(module, examples, compile_graph, config_patches=_INDUCTOR_OPTIONS)

    def _record(self, graph: _Graph, inputs: list[Any]) -> Sequence[Any]:
        outputs = graph(list(inputs))
        self._graph_calls.append(_GraphCall(graph, inputs, outputs))
        return outputs


def _with_dynamic_token_count(argument: Any) -> Any:
    if not isinstance(argument, torch.Tensor):
        return argument
    # A change of `requires_grad`, of the storage offset or of the stride in a dimension of size 1 causes a recompile.
    tensor = argument.detach()
    tensor = (tensor.clone() if tensor.storage_offset() else tensor).view(-1).view(tensor.shape).detach()
    if tensor.ndim > 1:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


def _direct_call_for(call: _GraphCall, arguments: Sequence[Any], result: Any) -> Callable[[Sequence[Any]], Any]:
    """Returns a function that repeats `call` on other arguments of the same shapes.

    It keeps no reference to this call's tensors.
    """
    graph, is_tuple = call.graph, isinstance(result, tuple)
    inputs_from = _selector(call.inputs, arguments)
    results_from = _selector(result if is_tuple else [result], call.outputs)

    def repeat(others: Sequence[Any]) -> Any:
        results = results_from(graph(inputs_from(others)))
        return tuple(results) if is_tuple else results[0]

    return repeat


def _selector(chosen: Sequence[Any], offered: Sequence[Any]) -> Callable[[Sequence[Any]], list[Any]]:
    """Returns a function that picks from a list the items at the indices where `offered` has `chosen`'s tensors.

    Items of `chosen` that are not tensors, such as sizes and None, are kept as constants.
    """
    index_of = {id(value): index for index, value in enumerate(offered)}
    sources = [(index_of[id(value)], None) if isinstance(value, torch.Tensor) else (None, value) for value in chosen]
    return lambda others: [constant if index is None else others[index] for index, constant in sources]
