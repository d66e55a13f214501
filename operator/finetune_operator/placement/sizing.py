"""The fewest devices on which a workload fits, and the fastest layout on them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import count, product, takewhile
from typing import Literal, NamedTuple

from finetune_api.spec.hardware import Switch
from finetune_operator.placement.memory import Estimate, Layout, Workload, estimate

MAX_AUTO_RANKS = 1024
_SMALLEST_MICRO_BATCH = 256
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
    """What the spec leaves open, and what is worth choosing."""

    context_parallel: Literal["auto"] | int
    checkpointing: Switch
    step_tokens: int
    """The most tokens that a step can hold."""
    fastest_tokens: int
    """The size of micro-batch beyond which nothing is gained."""
    busy_tokens: int
    """The size below which a device loses more than recomputing activations costs."""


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
        Sizing(shape, layout, estimate(workload, layout, shape.ranks))
        for shape in shapes
        for degree in _degrees(freedom, shape)
        for layout in (_leanest_layout(freedom, shape, degree),)
    )
    return min(sizings, key=lambda sizing: sizing.estimate.total)


def _first_fit(workload: Workload, freedom: Freedom, shapes: Iterable[Shape], ceiling: float) -> Sizing | None:
    for shape in shapes:
        budget = min(shape.budget, ceiling)
        if workload.state_bytes > budget * shape.ranks:
            continue
        for degree in _degrees(freedom, shape):
            if estimate(workload, _leanest_layout(freedom, shape, degree), shape.ranks).total > budget:
                continue
            for layout in _layouts(freedom, shape, degree):
                if (expected := estimate(workload, layout, shape.ranks)).total <= budget:
                    return Sizing(shape, layout, expected)
    return None


def _degrees(freedom: Freedom, shape: Shape) -> list[int]:
    """A group of ranks that share examples lies inside a node, or takes whole nodes."""
    if freedom.context_parallel != "auto":
        return [freedom.context_parallel]
    return [*divisors(shape.per_node), *(shape.per_node * nodes for nodes in divisors(shape.nodes)[1:])]


def _leanest_layout(freedom: Freedom, shape: Shape, degree: int) -> Layout:
    return Layout(shape.ranks, degree, _SMALLEST_MICRO_BATCH, freedom.checkpointing != "never")


def _layouts(freedom: Freedom, shape: Shape, degree: int) -> Iterator[Layout]:
    """Fastest first: no recomputation, shards on the fewest nodes, least traffic, and the largest micro-batch."""
    sizes = _micro_batches(freedom, shape)
    busy = [tokens for tokens in sizes if tokens >= min(freedom.busy_tokens, sizes[0])]
    rounds = {
        "auto": [(False, busy), (True, busy), (True, sizes)],
        "always": [(True, busy), (True, sizes)],
        "never": [(False, busy), (False, sizes)],
    }
    for checkpointing, micro_batches in rounds[freedom.checkpointing]:
        for nodes, keep_gathered, tokens in product(divisors(shape.nodes), (True, False), micro_batches):
            if nodes * shape.per_node > 1 or not keep_gathered:
                yield Layout(nodes * shape.per_node, degree, tokens, checkpointing, keep_gathered)


def _micro_batches(freedom: Freedom, shape: Shape) -> list[int]:
    """Halves from the fastest size, leaving out those that a rank's share of a step could never fill by half."""
    halves = takewhile(lambda tokens: tokens > _SMALLEST_MICRO_BATCH, (freedom.fastest_tokens >> n for n in count()))
    return [*(tokens for tokens in halves if tokens < 2 * freedom.step_tokens / shape.ranks), _SMALLEST_MICRO_BATCH]


@lru_cache(maxsize=1024)
def divisors(number: int) -> tuple[int, ...]:
    return tuple(divisor for divisor in range(1, number + 1) if number % divisor == 0)
