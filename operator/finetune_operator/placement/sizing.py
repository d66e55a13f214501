"""The fewest devices on which a workload fits, and the fastest layout on them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

from finetune_api.spec.hardware import Switch
from finetune_operator.placement.memory import Estimate, Layout, Workload, estimate

MAX_AUTO_RANKS = 1024
_GPU_MICRO_BATCHES = (16384, 8192, 4096, 2048, 1024, 512, 256)
_CPU_MICRO_BATCHES = (1024, 512, 256)
_BUSY_GPU_TOKENS = 2048
"""With smaller micro-batches a GPU loses more than recomputing activations costs."""
_LEANER = 0.8


class Shape(NamedTuple):
    nodes: int
    per_node: int
    budget: float
    """The bytes that each rank's tensors may take."""

    @property
    def ranks(self) -> int:
        return self.nodes * self.per_node


@dataclass(frozen=True)
class Freedom:
    """What the spec leaves open."""

    context_parallel: Literal["auto"] | int
    checkpointing: Switch
    on_cpu: bool


class Sizing(NamedTuple):
    shape: Shape
    layout: Layout
    estimate: Estimate


@lru_cache(maxsize=1024)
def size(workload: Workload, freedom: Freedom, shapes: tuple[Shape, ...], out_of_memory: int = 0) -> Sizing | None:
    """The first shape that fits. Each out-of-memory failure asks for clearly less than the plan before it."""
    sizing = _first_fit(workload, freedom, shapes, math.inf)
    for _ in range(out_of_memory):
        if sizing is None:
            break
        failed = sizing.estimate.total
        sizing = _first_fit(workload, freedom, shapes, failed * _LEANER)
        if sizing is None and (last := leanest(workload, freedom, shapes)).estimate.total < failed:
            sizing = last if last.estimate.total <= last.shape.budget else None
    return sizing


def leanest(workload: Workload, freedom: Freedom, shapes: Iterable[Shape]) -> Sizing:
    """The least memory that any of the shapes allows, whether or not it fits."""
    sizings = (
        Sizing(shape, layout, estimate(workload, layout))
        for shape in shapes
        for degree in _degrees(freedom, shape)
        for layout in (_leanest_layout(workload, freedom, shape, degree),)
    )
    return min(sizings, key=lambda sizing: sizing.estimate.total)


def _first_fit(workload: Workload, freedom: Freedom, shapes: Iterable[Shape], ceiling: float) -> Sizing | None:
    for shape in shapes:
        budget = min(shape.budget, ceiling)
        for degree in _degrees(freedom, shape):
            if estimate(workload, _leanest_layout(workload, freedom, shape, degree)).total > budget:
                continue
            for layout in _layouts(workload, freedom, shape, degree):
                if (expected := estimate(workload, layout)).total <= budget:
                    return Sizing(shape, layout, expected)
    return None


def _degrees(freedom: Freedom, shape: Shape) -> list[int]:
    """A group of ranks that share examples lies inside a node, or takes whole nodes."""
    if freedom.context_parallel != "auto":
        return [freedom.context_parallel]
    return [*divisors(shape.per_node), *(shape.per_node * nodes for nodes in divisors(shape.nodes)[1:])]


def _leanest_layout(workload: Workload, freedom: Freedom, shape: Shape, degree: int) -> Layout:
    return Layout(shape.ranks, degree, _micro_batches(workload, freedom, shape)[-1], freedom.checkpointing != "never")


def _layouts(workload: Workload, freedom: Freedom, shape: Shape, degree: int) -> Iterator[Layout]:
    """Fastest first: no recomputation, then weights sharded over the fewest nodes, then the largest micro-batch."""
    sizes = _micro_batches(workload, freedom, shape)
    busy = [tokens for tokens in sizes if tokens >= min(_BUSY_GPU_TOKENS, sizes[0]) or freedom.on_cpu]
    rounds = {
        "auto": [(False, busy), (True, busy), (True, sizes)],
        "always": [(True, busy), (True, sizes)],
        "never": [(False, busy), (False, sizes)],
    }
    for checkpointing, micro_batches in rounds[freedom.checkpointing]:
        for nodes in divisors(shape.nodes):
            for tokens in micro_batches:
                yield Layout(nodes * shape.per_node, degree, tokens, checkpointing)


def _micro_batches(workload: Workload, freedom: Freedom, shape: Shape) -> list[int]:
    """Leaves out sizes that a rank's share of a step could never fill by half."""
    sizes = _CPU_MICRO_BATCHES if freedom.on_cpu else _GPU_MICRO_BATCHES
    return [tokens for tokens in sizes if tokens < 2 * workload.step_tokens / shape.ranks] or [sizes[-1]]


@lru_cache(maxsize=1024)
def divisors(number: int) -> tuple[int, ...]:
    return tuple(divisor for divisor in range(1, number + 1) if number % divisor == 0)
