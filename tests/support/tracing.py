"""Letting torch.compile trace as usual, and running the traced graphs as they are, which needs no compiler."""

from torch._inductor import compile_fx
from torch._inductor.output_code import OutputCode


class _TracedGraph(OutputCode):
    def __init__(self, module):
        self._boxed_call = True
        self.current_callable = lambda inputs: module(*inputs)

    def __call__(self, inputs):
        return self.current_callable(inputs)


def skip_code_generation(monkeypatch):
    """Returns a list that gets every graph for which Inductor would have generated code."""
    graphs = []

    def compile_graph(module, *_, **__):
        graphs.append(module)
        return _TracedGraph(module)

    monkeypatch.setattr(compile_fx, "compile_fx_inner", compile_graph)
    return graphs
