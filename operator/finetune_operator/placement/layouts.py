"""The layouts that a workload can have on given devices: the leanest of them, and the fastest that fits."""

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Literal, NamedTuple

from finetune_api.spec.hardware import Switch
from finetune_operator.placement.allocations import Allocation
from finetune_operator.placement.batches import Batch
from finetune_operator.placement.memory import MemoryEstimate, estimate
from finetune_operator.placement.rates import Rates
from finetune_operator.placement.timing import step_time
from finetune_operator.placement.workload import TrainingLayout, Workload

_MICRO_BATCHES = tuple(size << power for power in range(8) for size in (256, 384))
"""The sizes that are tried, in tokens: the powers of two and those halfway between, up to 49,152."""
_USUAL_MICRO_BATCH = 16_384
_GAIN_FOR_MORE = 1.05
"""A micro-batch above the usual size seldom gains enough to be worth its memory, so it must be this much faster."""
_GAIN_FOR_TWICE_THE_NODES = 1.01
"""Shards on twice as many nodes depend more on a network whose speed is a guess, so they must be this much faster."""


@dataclass(frozen=True)
class LayoutOptions:
    """The limits within which a layout is chosen, and what its time depends on."""

    context_parallel: Literal["auto"] | int
    checkpointing: Switch
    batch: Batch
    rates: Rates
    max_micro_batch: int = _MICRO_BATCHES[-1]
    longest_computed: int | None = None
    """Tokens in the longest pair if its prompt is computed once. Unlike the workload's, this holds after an OOM too."""
    partial_checkpointing: bool = True
    """Whether `auto` may recompute only some of the blocks."""


class Sizing(NamedTuple):
    allocation: Allocation
    layout: TrainingLayout
    estimate: MemoryEstimate

    @property
    def has_margin(self) -> bool:
        return self.estimate.total <= self.allocation.budget


def leanest_on(
    workload: Workload, options: LayoutOptions, allocation: Allocation, degree: int, most_shards: int
) -> Sizing:
    """Shards are not always leanest: FSDP's buffers for a large embedding can outweigh what a few ranks save."""
    tokens, checkpointing = _smallest_micro_batch(workload, options, degree), options.checkpointing != "never"
    layouts = (
        TrainingLayout(shard_size, degree, tokens, checkpointing, keep_gathered)
        for shard_size, keep_gathered in [(most_shards, False), *_unsharded_weights(workload, allocation)]
    )
    sizings = (Sizing(allocation, layout, estimate(workload, layout, allocation.ranks)) for layout in layouts)
    return min(sizings, key=lambda sizing: sizing.estimate.total)


def fastest_on(
    workload: Workload,
    options: LayoutOptions,
    allocation: Allocation,
    degrees: Sequence[int],
    most_shards: int,
    budget: float,
) -> Sizing | None:
    """The layout with the shortest step among those that fit `budget`. Of equals, it takes the largest micro-batch."""

    def cost(layout: TrainingLayout) -> float:
        seconds = step_time(workload, layout, allocation, options.batch, options.rates).seconds
        seconds *= math.pow(_GAIN_FOR_TWICE_THE_NODES, math.log2(max(1, layout.shard_size // allocation.per_node)))
        usual = max(_USUAL_MICRO_BATCH, workload.longest_share(layout.context_parallel))
        return seconds * _GAIN_FOR_MORE if layout.micro_batch_tokens > usual else seconds

    # Recomputation only adds time, so a layout's cost without it is a lower bound, and few need their memory searched.
    bounds = [
        (cost(layout), layout) for layout in _layouts(workload, options, allocation, degrees, most_shards, budget)
    ]
    best, lowest_cost = None, math.inf
    for bound, layout in sorted(bounds, key=lambda pair: pair[0]):
        if bound >= lowest_cost:
            break
        fitting = _with_least_recomputation(workload, options, layout, allocation.ranks, budget)
        if (own_cost := cost(fitting)) < lowest_cost:
            best, lowest_cost = fitting, own_cost
    return Sizing(allocation, best, estimate(workload, best, allocation.ranks)) if best else None


def context_parallel_degrees(options: LayoutOptions, allocation: Allocation) -> list[int]:
    """Lowest first. A context-parallel group lies inside one node, or takes whole nodes."""
    if options.context_parallel != "auto":
        return [options.context_parallel]
    inside_a_node = _divisors(math.gcd(allocation.per_node, allocation.node_gpus or allocation.per_node))
    across_nodes = [allocation.per_node * nodes for nodes in _divisors(allocation.nodes) if nodes > 1]
    return [*inside_a_node, *across_nodes]


def _layouts(
    workload: Workload,
    options: LayoutOptions,
    allocation: Allocation,
    degrees: Sequence[int],
    most_shards: int,
    budget: float,
) -> Iterator[TrainingLayout]:
    """The layouts that fit if they recompute all that they may. Each is yielded with the least that it may."""
    may_recompute, must_recompute = options.checkpointing != "never", options.checkpointing == "always"

    def is_too_large(layout: TrainingLayout) -> bool:
        return estimate(workload, layout, allocation.ranks).total > budget

    weights = dict.fromkeys(_unsharded_weights(workload, allocation) + _sharded_weights(workload, allocation))
    for degree, (shard_size, keep_gathered) in product(degrees, weights):
        if shard_size > most_shards:
            continue
        sizes = _micro_batches(workload, options, allocation, degree)
        layouts = [TrainingLayout(shard_size, degree, tokens, may_recompute, keep_gathered) for tokens in sizes]
        for layout in reversed(layouts[: bisect.bisect_left(layouts, True, key=is_too_large)]):
            yield layout._replace(activation_checkpointing=must_recompute)


def _with_least_recomputation(
    workload: Workload, options: LayoutOptions, layout: TrainingLayout, ranks: int, budget: float
) -> TrainingLayout:
    """`layout` is known to fit if every block is recomputed."""
    if estimate(workload, layout, ranks).total <= budget:
        return layout

    def recomputing(percent: int | None) -> TrainingLayout:
        return layout._replace(activation_checkpointing=True, recomputed_percent=percent)

    percents = _partial_percents(workload.block_kinds) if options.partial_checkpointing else ()
    first = bisect.bisect_left(
        percents, True, key=lambda percent: estimate(workload, recomputing(percent), ranks).total <= budget
    )
    return recomputing(percents[first] if first < len(percents) else None)


@lru_cache(maxsize=256)
def _partial_percents(block_kinds: tuple[int, ...]) -> tuple[int, ...]:
    """For each number of recomputed blocks short of all, the highest percentage that the trainer rounds up to it."""
    by_count = {sum(math.ceil(blocks * percent / 100) for blocks in block_kinds): percent for percent in range(1, 100)}
    return tuple(percent for count, percent in by_count.items() if count < sum(block_kinds))


def _unsharded_weights(workload: Workload, allocation: Allocation) -> list[tuple[int, bool]]:
    """The shard size and `keep_gathered` with which the trainer never gathers the base model, if there are any."""
    if allocation.ranks > 1:
        return [(1, True)] if workload.lora_rank else []
    # One rank needs FSDP only to cast all weights to half precision, unless it has room to keep a copy of them.
    casts_all_weights = workload.lora_rank is None and workload.half_precision
    return [(1, casts_all_weights)]


def _sharded_weights(workload: Workload, allocation: Allocation) -> list[tuple[int, bool]]:
    """Each shard size and `keep_gathered`, with shards on the fewest nodes first."""
    if allocation.ranks == 1:
        return [(1, False)]
    shard_sizes = [nodes * allocation.per_node for nodes in _divisors(allocation.nodes)]
    # FSDP fails when it defers the reduction of a unit that has never run, such as a block of a vision tower.
    keep_gathered = (False,) if workload.model.unused_parameters else (True, False)
    return list(product(shard_sizes, keep_gathered))


def _smallest_micro_batch(workload: Workload, options: LayoutOptions, degree: int) -> int:
    """The longest example is computed whole, so a micro-batch that is smaller than it would save no memory."""
    longest = options.longest_computed if degree == 1 and options.longest_computed else workload.longest_share(degree)
    return min(max(_MICRO_BATCHES[0], longest), options.max_micro_batch)


def _micro_batches(workload: Workload, options: LayoutOptions, allocation: Allocation, degree: int) -> list[int]:
    """Sizes in tokens, smallest first, up to the first that holds a rank's share of any step."""
    batch, groups = options.batch, allocation.ranks // degree
    # Examples are not cut, so the busiest rank can have up to one more than its even share.
    share = math.ceil(batch.most_tokens / batch.longest / groups) * workload.longest_share(degree)
    sizes = [_smallest_micro_batch(workload, options, degree)]
    for tokens in _MICRO_BATCHES:
        if sizes[-1] < min(tokens, share, options.max_micro_batch):
            sizes.append(min(tokens, options.max_micro_batch))
    return sizes


@lru_cache(maxsize=1024)
def _divisors(number: int) -> tuple[int, ...]:
    return tuple(divisor for divisor in range(1, number + 1) if number % divisor == 0)
