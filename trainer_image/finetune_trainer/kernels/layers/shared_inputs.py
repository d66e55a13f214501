"""Finds the children that a module calls with the same input, such as the query, key and value projections.

Names are not enough: in cross-attention, `k_proj` and `q_proj` read different tensors. So the source of the module's
`forward` is parsed. Tracing a first pass instead would make that pass differ from later ones, which activation
checkpointing does not allow, and a resumed run would round differently.
"""

import ast
import inspect
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any

_SIMPLE_STATEMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return)
_MAY_NOT_RUN = (ast.IfExp, ast.BoolOp, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@cache
def children_with_shared_input(module_class: Any) -> list[list[str]]:
    """Returns groups of child names, in call order, that get the same variable with no branch in between."""
    try:
        source = inspect.getsource(module_class.forward)
    except (OSError, TypeError):
        return []  # It is not a Python function that was defined in a file.
    # A method's source is indented, and dedenting it fails if it holds a string with unindented lines.
    nodes = list(ast.walk(ast.parse(f"if True:\n{source}" if source[0].isspace() else source)))
    calls = Counter(_called_child(node) for node in nodes)
    blocks = [block for node in nodes for _, block in ast.iter_fields(node) if _is_block(block)]
    groups = [[name for name in group if calls[name] == 1] for block in blocks for group in _groups_in(block)]
    return [group for group in groups if len(group) > 1]


def _is_block(field: Any) -> bool:
    return isinstance(field, list) and any(isinstance(item, ast.stmt) for item in field)


def _groups_in(block: list[ast.stmt]) -> Iterator[list[str]]:
    readers: dict[str, list[str]] = {}
    for statement in block:
        if isinstance(statement, _SIMPLE_STATEMENTS):
            for child, variable in _certain_calls(statement):
                readers.setdefault(variable, []).append(child)
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                yield readers.pop(node.id, [])
            elif isinstance(node, ast.Return | ast.Break | ast.Continue):
                yield from readers.values()
                readers = {}
    yield from readers.values()


def _certain_calls(node: ast.AST) -> Iterator[tuple[str, str]]:
    """Yields the child and the variable of each `self.child(variable)` that runs whenever `node` does."""
    if isinstance(node, _MAY_NOT_RUN):
        return
    for inner in ast.iter_child_nodes(node):
        yield from _certain_calls(inner)
    match node:
        case ast.Call(args=[ast.Name(id=variable)], keywords=[]) if child := _called_child(node):
            yield child, variable


def _called_child(node: ast.AST) -> str | None:
    match node:
        case ast.Call(func=ast.Attribute(value=ast.Name(id="self"), attr=child)):
            return child
    return None
