"""Finds the fewest devices on which a workload fits, and gives it the fastest layout on them."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import Literal, NamedTuple

from finetune_operator.placement.allocations import Allocation
from finetune_operator.placement.layouts import (
    LayoutOptions,
    Sizing,
    context_parallel_degrees,
    fastest_on,
    least_memory_on,
)
from finetune_operator.placement.memory import room_needed
from finetune_operator.placement.timing import step_time
from finetune_operator.placement.workload import Workload

FRACTION_WITH_HEADROOM = 0.93
"""The fraction of its budget that a plan uses if it can, so that a slightly low estimate does not cost a restart."""
_MAX_NODES_FACTOR = 2
"""How many times the fewest nodes a plan may take to keep its headroom, or to avoid context parallelism."""
FRACTION_AFTER_OOM = 0.8
"""The fraction of the failed plan's estimated memory that the next plan may use after an OOM."""


class _Search(NamedTuple):
    """The limits on the layouts that one pass over the allocations considers."""

    budget_fraction: float = 1.0
    split_sequences: Literal["never", "inside a node", "anywhere"] = "anywhere"
    shard_across_nodes: bool = True

    def max_shard_size(self, allocation: Allocation) -> int:
        return allocation.ranks if self.shard_across_nodes else allocation.per_node

    def degrees(self, options: LayoutOptions, allocation: Allocation) -> list[int]:
        degrees = context_parallel_degrees(options, allocation)
        highest = {"never": degrees[0], "inside a node": allocation.per_node, "anywhere": degrees[-1]}
        return [degree for degree in degrees if degree <= highest[self.split_sequences]]


@lru_cache(maxsize=1024)
def size(
    workload: Workload, options: LayoutOptions, allocations: tuple[Allocation, ...], out_of_memory: int = 0
) -> Sizing | None:
    """Returns the best allocation and layout that fit, or None.

    After each of the `out_of_memory` failures, the plan has to need clearly less memory than the one before it.
    The estimate cannot foresee uneven routing, so `auto` first goes through the plans without expert parallelism.
    """
    if not out_of_memory:
        return _best_fit(workload, options, allocations, math.inf)
    earlier = [size(workload, options, allocations, failures) for failures in range(out_of_memory)]
    if earlier[-1] is None:
        return None
    if options.expert_parallel == "auto":
        plain = replace(options, expert_parallel=1)
        # Where no smaller plain plan exists, the usual one may still be untried.
        for failures in (1, 0) if out_of_memory == 1 else (out_of_memory,):
            if (sizing := size(workload, plain, allocations, failures)) and sizing not in earlier:
                return sizing
    failed = min(filter(None, earlier), key=lambda sizing: sizing.estimate.total)
    # The estimate has proved too low, most likely for a block's activations, so partial checkpointing is no longer used
    # to fill spare memory.
    options = replace(options, partial_checkpointing=False)
    if sizing := _best_fit(workload, options, allocations, failed.estimate.total * FRACTION_AFTER_OOM):
        return sizing
    last = least_memory_sizing(workload, options, allocations)
    return last if last.estimate.total < failed.estimate.total and last.has_margin else None


def least_memory_sizing(workload: Workload, options: LayoutOptions, allocations: Iterable[Allocation]) -> Sizing:
    """Returns the sizing with the least memory on any of the allocations, whether or not it fits."""
    sizings = (
        least_memory_on(workload, options, allocation, degree, allocation.ranks)
        for allocation in allocations
        for degree in context_parallel_degrees(options, allocation)
    )
    return min(filter(None, sizings), key=lambda sizing: sizing.estimate.total)


def _best_fit(
    workload: Workload, options: LayoutOptions, allocations: tuple[Allocation, ...], ceiling: float
) -> Sizing | None:
    # `auto` divides the experts for speed or if nothing else fits, but never to save devices or to keep headroom.
    plain = replace(options, expert_parallel=1) if options.expert_parallel == "auto" else options
    found = _fewest_devices(workload, plain, allocations, ceiling)
    if found is None and plain != options:
        plain, found = options, _fewest_devices(workload, options, allocations, ceiling)
    if found is None:
        return None
    allocation, search = found
    searches = [search]
    # Context parallelism is never chosen for speed alone, because some models are refused under it. Once it is needed,
    # the estimated step time decides its degree.
    if search.split_sequences == "inside a node":
        searches = [search._replace(split_sequences="anywhere")]
    # Avoid sharding over TCP where possible, even if the estimated step is a little faster with it. TCP's speed is a
    # guess, and every evaluation would have to all-gather all weights over it.
    if options.rates.network == "tcp":
        searches.insert(0, search._replace(shard_across_nodes=False))
    for allowed, budget_fraction in product(searches, (FRACTION_WITH_HEADROOM, search.budget_fraction)):
        degrees, budget = allowed.degrees(options, allocation), min(allocation.budget * budget_fraction, ceiling)
        limits = allocation, degrees, allowed.max_shard_size(allocation), budget
        if sizing := fastest_on(workload, plain, *limits):
            rival = fastest_on(workload, options, *limits) if plain != options else None
            return (
                rival if rival and _seconds(workload, options, rival) < _seconds(workload, options, sizing) else sizing
            )
    return None


def _seconds(workload: Workload, options: LayoutOptions, sizing: Sizing) -> float:
    return step_time(workload, sizing.layout, sizing.allocation, options.batch, options.rates).seconds


def _fewest_devices(
    workload: Workload, options: LayoutOptions, allocations: tuple[Allocation, ...], ceiling: float
) -> tuple[Allocation, _Search] | None:
    """Finds the fewest devices on which the job fits at all, then checks whether a few more allow a simpler layout."""
    fewest = _first_fit(workload, options, allocations, ceiling, _Search())
    if fewest is None:
        return None
    near = [allocation for allocation in allocations if allocation.nodes <= _MAX_NODES_FACTOR * fewest.nodes]
    one_node = [allocation for allocation in near if allocation.nodes == 1]
    unsplit, split_inside_a_node = _Search(split_sequences="never"), _Search(split_sequences="inside a node")
    preferences = [(one_node, unsplit)]
    if options.rates.network == "tcp" and not workload.on_cpu:
        preferences.append((near, unsplit._replace(shard_across_nodes=False)))
    preferences += [(near, unsplit), (one_node, split_inside_a_node), (near, split_inside_a_node), (near, _Search())]
    for (candidates, preferred), budget_fraction in product(preferences, (FRACTION_WITH_HEADROOM, 1.0)):
        search = preferred._replace(budget_fraction=budget_fraction)
        if allocation := _first_fit(workload, options, candidates, ceiling, search):
            return allocation, search
    return fewest, _Search()


def _first_fit(
    workload: Workload, options: LayoutOptions, allocations: Iterable[Allocation], ceiling: float, search: _Search
) -> Allocation | None:
    for allocation in allocations:
        budget, max_shard_size = (
            min(allocation.budget * search.budget_fraction, ceiling),
            search.max_shard_size(allocation),
        )
        if workload.state_bytes > budget * max_shard_size:
            continue
        for degree in search.degrees(options, allocation):
            least = least_memory_on(workload, options, allocation, degree, max_shard_size)
            if least and room_needed(workload, least.layout, allocation.ranks) <= budget:
                return allocation
    return None
