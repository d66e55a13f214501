"""Searches a workload's layouts on given devices, for the one with the least memory and the fastest that fits."""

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
from finetune_operator.placement.memory import MemoryEstimate, estimate, room_needed
from finetune_operator.placement.rates import Rates
from finetune_operator.placement.shared_prompts import group_tokens
from finetune_operator.placement.timing import step_time
from finetune_operator.placement.workload import TrainingLayout, Workload

_MICRO_BATCHES = tuple(size << power for power in range(8) for size in (256, 384))
"""The sizes that are tried, in tokens: the powers of two and those halfway between, up to 49,152."""
_USUAL_MICRO_BATCH = 16_384
_MIN_GAIN_FOR_LARGE_MICRO_BATCH = 1.05
"""The speed-up that a micro-batch above the usual size must bring, because it seldom repays its memory."""
_MIN_GAIN_PER_NODE_DOUBLING = 1.01
"""The speed-up that sharding over twice as many nodes must bring, because the network's speed is only a guess."""
_MIN_GAIN_FOR_EXPERT_PARALLEL = 1.05
"""The speed-up that expert parallelism must bring, because how evenly tokens are routed is only a guess."""


@dataclass(frozen=True)
class LayoutOptions:
    """The limits within which a layout is chosen, and what its time depends on."""

    context_parallel: Literal["auto"] | int
    checkpointing: Switch
    batch: Batch
    rates: Rates
    max_micro_batch: int = _MICRO_BATCHES[-1]
    longest_computed: int | None = None
    """The tokens in the longest preference pair if its prompt is computed once.

    Unlike `Workload.longest_computed`, this stays set after an OOM.
    """
    partial_checkpointing: bool = True
    """Whether `auto` may recompute only some of the blocks."""
    expert_parallel: Literal["auto"] | int = 1


class Sizing(NamedTuple):
    allocation: Allocation
    layout: TrainingLayout
    estimate: MemoryEstimate

    @property
    def has_margin(self) -> bool:
        return self.estimate.total <= self.allocation.budget


def least_memory_on(
    workload: Workload, options: LayoutOptions, allocation: Allocation, degree: int, max_shard_size: int
) -> Sizing | None:
    """Returns the layout that needs the least memory on this allocation, or None if experts need more shards.

    Sharding does not always win, because FSDP's buffers for a large embedding can outweigh what a few ranks save. And
    more shards than a layer has experts only add padding.
    """
    weights = [(max_shard_size, False), *_unsharded_weights(workload, allocation)]
    if (mixture := workload.sublayers.experts) and max_shard_size > mixture.count:
        weights += [(size, False) for size, _ in _sharded_weights(workload, allocation) if size <= mixture.count][-1:]
    tokens, checkpointing = _smallest_micro_batch(workload, options, degree), options.checkpointing != "never"
    layouts = (
        TrainingLayout(shard_size, degree, tokens, checkpointing, keep_gathered, expert_parallel=experts)
        for shard_size, keep_gathered in weights
        for experts in _expert_parallel_degrees(workload, options, allocation, shard_size)
    )
    least = min(layouts, key=lambda layout: room_needed(workload, layout, allocation.ranks), default=None)
    return least and Sizing(allocation, least, estimate(workload, least, allocation.ranks))


def fastest_on(
    workload: Workload,
    options: LayoutOptions,
    allocation: Allocation,
    degrees: Sequence[int],
    max_shard_size: int,
    budget: float,
) -> Sizing | None:
    """Returns the layout with the shortest step among those that fit `budget`. Ties go to the largest micro-batch."""

    def cost(layout: TrainingLayout) -> float:
        seconds = step_time(workload, layout, allocation, options.batch, options.rates).seconds
        seconds *= math.pow(_MIN_GAIN_PER_NODE_DOUBLING, math.log2(max(1, layout.shard_size // allocation.per_node)))
        seconds *= _MIN_GAIN_FOR_EXPERT_PARALLEL if layout.expert_parallel > 1 else 1
        usual = max(_USUAL_MICRO_BATCH, workload.longest_per_rank(layout.context_parallel))
        return seconds * _MIN_GAIN_FOR_LARGE_MICRO_BATCH if layout.micro_batch_tokens > usual else seconds

    # Recomputation only adds time, so a layout's cost without it is a lower bound. That bound spares most layouts the
    # search for how many blocks to recompute.
    bounds = [
        (cost(layout), layout) for layout in _layouts(workload, options, allocation, degrees, max_shard_size, budget)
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
    """Returns the possible context-parallel degrees, lowest first. A group fits in one node or takes whole nodes."""
    if options.context_parallel != "auto":
        return [options.context_parallel]
    inside_a_node = _divisors(math.gcd(allocation.per_node, allocation.node_gpus or allocation.per_node))
    across_nodes = [allocation.per_node * nodes for nodes in _divisors(allocation.nodes) if nodes > 1]
    return [*inside_a_node, *across_nodes]


def _expert_parallel_degrees(
    workload: Workload, options: LayoutOptions, allocation: Allocation, shard_size: int
) -> list[int]:
    """Returns the possible expert-parallel degrees. With `auto`, a group leaves its node only over a fast network."""
    if options.expert_parallel != "auto":
        return [] if shard_size % options.expert_parallel else [options.expert_parallel]
    assert workload.sublayers.experts is not None
    per_node, is_fast = allocation.per_node, options.rates.network != "tcp"
    degrees = _divisors(math.gcd(shard_size, workload.sublayers.experts.count))
    return [degree for degree in degrees if per_node % degree == 0 or (is_fast and degree % per_node == 0)]


def _layouts(
    workload: Workload,
    options: LayoutOptions,
    allocation: Allocation,
    degrees: Sequence[int],
    max_shard_size: int,
    budget: float,
) -> Iterator[TrainingLayout]:
    """Yields the layouts that fit `budget` with as much activation checkpointing as the spec allows.

    Each is yielded with as little checkpointing as the spec allows, so it may not fit as it is.
    """
    may_recompute, must_recompute = options.checkpointing != "never", options.checkpointing == "always"

    def is_too_large(layout: TrainingLayout) -> bool:
        return room_needed(workload, layout, allocation.ranks) > budget

    weights = dict.fromkeys(_unsharded_weights(workload, allocation) + _sharded_weights(workload, allocation))
    for degree, (shard_size, keep_gathered) in product(degrees, weights):
        if shard_size > max_shard_size:
            continue
        sizes = _micro_batches(workload, options, allocation, degree)
        for experts in _expert_parallel_degrees(workload, options, allocation, shard_size):
            layouts = [
                TrainingLayout(shard_size, degree, tokens, may_recompute, keep_gathered, expert_parallel=experts)
                for tokens in sizes
            ]
            for layout in reversed(layouts[: bisect.bisect_left(layouts, True, key=is_too_large)]):
                yield layout._replace(activation_checkpointing=must_recompute)


def _with_least_recomputation(
    workload: Workload, options: LayoutOptions, layout: TrainingLayout, ranks: int, budget: float
) -> TrainingLayout:
    """Returns the layout with the fewest recomputed blocks that fits. It must fit with every block recomputed."""
    if room_needed(workload, layout, ranks) <= budget:
        return layout

    def recomputing(percent: int | None) -> TrainingLayout:
        return layout._replace(activation_checkpointing=True, recomputed_percent=percent)

    percents = _partial_percents(workload.block_kinds) if options.partial_checkpointing else ()
    first = bisect.bisect_left(
        percents, True, key=lambda percent: room_needed(workload, recomputing(percent), ranks) <= budget
    )
    return recomputing(percents[first] if first < len(percents) else None)


@lru_cache(maxsize=256)
def _partial_percents(block_kinds: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the percentages to try for partial activation checkpointing, lowest first.

    For each number of recomputed blocks short of all, this is the highest percentage that the trainer rounds up to that
    number.
    """
    by_count = {sum(math.ceil(blocks * percent / 100) for blocks in block_kinds): percent for percent in range(1, 100)}
    return tuple(percent for count, percent in by_count.items() if count < sum(block_kinds))


def _unsharded_weights(workload: Workload, allocation: Allocation) -> list[tuple[int, bool]]:
    """Returns the (shard size, `keep_gathered`) options, if any, with which the base model is never all-gathered."""
    if allocation.ranks > 1:
        return [(1, True)] if workload.frozen_base else []
    # One rank needs FSDP only to cast all weights to half precision, unless it has room to keep a copy of them.
    casts_all_weights = not workload.frozen_base and workload.half_precision
    return [(1, casts_all_weights)]


def _sharded_weights(workload: Workload, allocation: Allocation) -> list[tuple[int, bool]]:
    """Returns the (shard size, `keep_gathered`) options that use FSDP, with the smallest shard group first."""
    if allocation.ranks == 1:
        return [(1, False)]
    shard_sizes = [nodes * allocation.per_node for nodes in _divisors(allocation.nodes)]
    # FSDP fails when it defers the reduction of a unit that has never run, such as a block of a vision tower.
    keep_gathered = (False,) if workload.model.unused_parameters or workload.only_evaluates else (True, False)
    return list(product(shard_sizes, keep_gathered))


def _smallest_micro_batch(workload: Workload, options: LayoutOptions, degree: int) -> int:
    """Returns the smallest micro-batch size to try, in tokens.

    The longest example is computed whole, so a smaller micro-batch would save no memory.
    """
    longest = (
        options.longest_computed if degree == 1 and options.longest_computed else workload.longest_per_rank(degree)
    )
    return min(max(_MICRO_BATCHES[0], longest), options.max_micro_batch)


def _micro_batches(workload: Workload, options: LayoutOptions, allocation: Allocation, degree: int) -> list[int]:
    """Returns the micro-batch sizes to try, in tokens, up to the first that holds a rank's part of any step."""
    batch, groups = options.batch, allocation.ranks // degree
    # Examples are assigned whole, so the busiest rank can get up to one more than an even split would give it.
    rank_tokens = math.ceil(batch.most_tokens / batch.longest / groups) * workload.longest_per_rank(degree)
    sizes = [_smallest_micro_batch(workload, options, degree)]
    group = group_tokens(workload, batch, degree)
    for tokens in sorted((*_MICRO_BATCHES, group)) if group else _MICRO_BATCHES:
        if sizes[-1] < min(tokens, rank_tokens, options.max_micro_batch):
            sizes.append(min(tokens, options.max_micro_batch))
    return sizes


@lru_cache(maxsize=1024)
def _divisors(number: int) -> tuple[int, ...]:
    return tuple(divisor for divisor in range(1, number + 1) if number % divisor == 0)
