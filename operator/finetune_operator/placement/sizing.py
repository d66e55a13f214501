"""Finds the fewest devices on which a workload fits, and gives it the fastest layout on them."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import Literal, NamedTuple

from finetune_operator.placement.allocations import Allocation
from finetune_operator.placement.layouts import LayoutOptions, Sizing, context_parallel_degrees, fastest_on, leanest_on
from finetune_operator.placement.workload import Workload

SHARE_WITH_HEADROOM = 0.93
"""The share of its budget that a plan takes where it can, so that a slightly low estimate does not cost a restart."""
_MAX_NODES_FACTOR = 2
"""A plan takes up to this many times the fewest nodes to keep its headroom, or to do without context parallelism."""
_SHARE_AFTER_OOM = 0.8
"""After an OOM, the next plan may take this share of the memory that was estimated for the failed one."""


class _Search(NamedTuple):
    """One pass over the allocations, which admits only some layouts."""

    share: float = 1.0
    split_sequences: Literal["never", "inside a node", "anywhere"] = "anywhere"
    shard_across_nodes: bool = True

    def most_shards(self, allocation: Allocation) -> int:
        return allocation.ranks if self.shard_across_nodes else allocation.per_node

    def degrees(self, options: LayoutOptions, allocation: Allocation) -> list[int]:
        degrees = context_parallel_degrees(options, allocation)
        highest = {"never": degrees[0], "inside a node": allocation.per_node, "anywhere": degrees[-1]}
        return [degree for degree in degrees if degree <= highest[self.split_sequences]]


@lru_cache(maxsize=1024)
def size(
    workload: Workload, options: LayoutOptions, allocations: tuple[Allocation, ...], out_of_memory: int = 0
) -> Sizing | None:
    """The best allocation that fits. Each out-of-memory failure asks for clearly less than the plan before it."""
    if not out_of_memory:
        return _best_fit(workload, options, allocations, math.inf)
    failed = size(workload, options, allocations, out_of_memory - 1)
    if failed is None:
        return None
    # The estimate has proved too low, most likely in what a block keeps, so no block is left plain to fill the memory.
    options = replace(options, partial_checkpointing=False)
    if sizing := _best_fit(workload, options, allocations, failed.estimate.total * _SHARE_AFTER_OOM):
        return sizing
    last = leanest(workload, options, allocations)
    return last if last.estimate.total < failed.estimate.total and last.has_margin else None


def leanest(workload: Workload, options: LayoutOptions, allocations: Iterable[Allocation]) -> Sizing:
    """The least memory that any of the allocations allows, whether or not it fits."""
    sizings = (
        leanest_on(workload, options, allocation, degree, allocation.ranks)
        for allocation in allocations
        for degree in context_parallel_degrees(options, allocation)
    )
    return min(sizings, key=lambda sizing: sizing.estimate.total)


def _best_fit(
    workload: Workload, options: LayoutOptions, allocations: tuple[Allocation, ...], ceiling: float
) -> Sizing | None:
    found = _fewest_devices(workload, options, allocations, ceiling)
    if found is None:
        return None
    allocation, search = found
    searches = [search]
    # Context parallelism is never taken for speed alone, because some models are refused under it. Once it is
    # needed, time decides its degree.
    if search.split_sequences == "inside a node":
        searches = [search._replace(split_sequences="anywhere")]
    # Shards stay off TCP wherever they can, even if a step is estimated to be a little faster with them. TCP's speed
    # is a guess, and every evaluation would have to gather all weights over it.
    if options.rates.network == "tcp":
        searches.insert(0, search._replace(shard_across_nodes=False))
    for admitted, share in product(searches, (SHARE_WITH_HEADROOM, search.share)):
        degrees, budget = admitted.degrees(options, allocation), min(allocation.budget * share, ceiling)
        if sizing := fastest_on(workload, options, allocation, degrees, admitted.most_shards(allocation), budget):
            return sizing
    return None


def _fewest_devices(
    workload: Workload, options: LayoutOptions, allocations: tuple[Allocation, ...], ceiling: float
) -> tuple[Allocation, _Search] | None:
    """Finds the fewest devices that fit in any way, and then looks a little above them for a plainer plan."""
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
    for (candidates, preferred), share in product(preferences, (SHARE_WITH_HEADROOM, 1.0)):
        search = preferred._replace(share=share)
        if allocation := _first_fit(workload, options, candidates, ceiling, search):
            return allocation, search
    return fewest, _Search()


def _first_fit(
    workload: Workload, options: LayoutOptions, allocations: Iterable[Allocation], ceiling: float, search: _Search
) -> Allocation | None:
    for allocation in allocations:
        budget, most_shards = min(allocation.budget * search.share, ceiling), search.most_shards(allocation)
        if workload.state_bytes > budget * most_shards:
            continue
        for degree in search.degrees(options, allocation):
            if leanest_on(workload, options, allocation, degree, most_shards).estimate.total <= budget:
                return allocation
    return None
