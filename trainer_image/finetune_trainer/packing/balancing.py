"""Assigns a step's examples to micro-batches of even cost, with the same number for every data-parallel rank.

Rank r of n takes micro-batches r, r + n, r + 2n and so on. Ranks wait for each other after every round of n, so the
micro-batches of one round should cost the same.
"""

import bisect
import heapq
import math
from dataclasses import dataclass

import numpy as np

from finetune_api.plan import MAX_KEYS_PER_TOKEN
from finetune_trainer.packing.documents import Indices

MicroBatchIndices = list[list[int]]
"""The indices of the examples in each micro-batch."""


@dataclass(frozen=True)
class PackingBudget:
    """The data-parallel ranks, and the cost model that balances packs among them."""

    ranks: int
    capacity: int
    """The most tokens in a pack. A longer example gets a pack to itself."""
    query_key_cost: float
    """The FLOPs of one query attending to one key, relative to the FLOPs of a token outside attention."""

    def costs(self, lengths: Indices, skipped: Indices | int = 0) -> list[float]:
        """Returns each example's cost, given that its first `skipped` tokens are a prefix shared with another."""
        tokens = lengths - skipped
        mean_keys = (lengths + skipped) / 2
        costs: list[float] = (tokens * (1 + self.query_key_cost * mean_keys)).tolist()
        return costs


def assign_singly(lengths: Indices, ranks: int) -> MicroBatchIndices:
    return _fill_last_round([[index] for index in _longest_first(lengths)], ranks)


def balance_by_cost(lengths: Indices, budget: PackingBudget) -> MicroBatchIndices:
    """Puts each example, longest first, into the cheapest pack, in the fewest rounds that keep within capacity."""
    order = _longest_first(lengths)
    sizes = np.minimum(lengths, budget.capacity).tolist()
    costs = budget.costs(lengths)
    rounds = math.ceil(sum(sizes) / (budget.capacity * budget.ranks))
    while (groups := _try_to_fit(order, sizes, costs, rounds * budget.ranks, budget.capacity)) is None:
        rounds += math.ceil(rounds / 16)
    return groups


def balance_by_prefix(lengths: Indices, shared: Indices, budget: PackingBudget) -> MicroBatchIndices:
    """Splits sorted examples into contiguous groups of even cost.

    `shared[i]` is the length of the prefix that example i has in common with the one before it.
    """
    columns = (lengths.tolist(), shared.tolist(), budget.costs(lengths), budget.costs(lengths, shared))
    examples = list(zip(*columns, strict=True))

    def split(cost_limit: float) -> MicroBatchIndices:
        groups: MicroBatchIndices = []
        tokens = keys = cost = math.inf
        for index, (length, prefix, cost_alone, cost_when_sharing) in enumerate(examples):
            tokens += length - prefix
            keys += length
            cost += cost_when_sharing
            if tokens > budget.capacity or keys > MAX_KEYS_PER_TOKEN * budget.capacity or cost > cost_limit:
                groups.append([])
                tokens, keys, cost = length, length, cost_alone
            groups[-1].append(index)
        return groups

    # The lowest cost limit that needs no further round gives the most even packs.
    packs = len(_fill_last_round(split(math.inf), budget.ranks))
    total = sum(budget.costs(lengths))
    limits = np.geomspace(total / packs / MAX_KEYS_PER_TOKEN, total * 1.01, 512)
    lowest = bisect.bisect_left(limits, True, key=lambda limit: len(split(limit)) <= packs)
    return _fill_last_round(split(limits[lowest]), budget.ranks)


def balance_whole_groups(
    lengths: Indices, shared: Indices, groups: Indices, budget: PackingBudget
) -> MicroBatchIndices | None:
    """Puts each group of sorted examples into one pack, so that its prefix is computed only once.

    Returns None if a group fits in no pack, or if some ranks would then be idle.
    """
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    tokens = np.add.reduceat(lengths - shared, starts) + shared[starts]
    sizes = np.maximum(tokens, -(-np.add.reduceat(lengths, starts) // MAX_KEYS_PER_TOKEN))
    if len(starts) < budget.ranks or sizes.max() > budget.capacity:
        return None
    members = np.split(np.arange(len(lengths)), starts[1:])
    return [
        [int(index) for group in sorted(pack) for index in members[group]] for pack in balance_by_cost(sizes, budget)
    ]


def _longest_first(lengths: Indices) -> list[int]:
    order: list[int] = np.argsort(-lengths, kind="stable").tolist()
    return order


def _try_to_fit(
    order: list[int], sizes: list[int], costs: list[float], packs: int, capacity: int
) -> MicroBatchIndices | None:
    groups: MicroBatchIndices = [[] for _ in range(packs)]
    cheapest = [(0.0, 0, pack) for pack in range(packs)]
    for index in order:
        cost, size, pack = cheapest[0]
        if size + sizes[index] > capacity:
            return None
        groups[pack].append(index)
        heapq.heapreplace(cheapest, (cost + costs[index], size + sizes[index], pack))
    return [groups[pack] for _, _, pack in sorted(cheapest, reverse=True)]


def _fill_last_round(groups: MicroBatchIndices, ranks: int) -> MicroBatchIndices:
    missing = -len(groups) % ranks
    return groups + [[] for _ in range(missing)]
