"""Dealing a step's documents into packs of even cost, the same number for every rank.

Rank r of n takes packs r, r + n, r + 2n and so on. Ranks wait for each other after every round, so a round's packs
should cost the same.
"""

import bisect
import heapq
import math
from dataclasses import dataclass

import numpy as np

from finetune_trainer.packing.documents import Indices

PackAssignment = list[list[int]]

# A shared prefix is stored once, but one layer at a time copies its keys for each document that sees it.
_MAX_KEYS_PER_ROW = 8


@dataclass(frozen=True)
class Table:
    """Who is dealt to, and what a document costs."""

    ranks: int
    capacity: int
    """The most tokens in a pack. A longer document goes alone."""
    pair_cost: float
    """The work of one query and key, relative to the work of a token outside attention."""

    def costs(self, lengths: Indices, skipped: Indices | int = 0) -> list[float]:
        rows = lengths - skipped
        costs: list[float] = (rows * (1 + self.pair_cost * (lengths + skipped) / 2)).tolist()
        return costs


def assign_singly(lengths: Indices, ranks: int) -> PackAssignment:
    return _fill_last_round([[index] for index in np.argsort(-lengths, kind="stable").tolist()], ranks)


def balance_by_cost(lengths: Indices, table: Table) -> PackAssignment:
    """Longest first, each into the cheapest pack, in the fewest rounds that keep packs within capacity."""
    order = np.argsort(-lengths, kind="stable").tolist()
    sizes, costs = np.minimum(lengths, table.capacity).tolist(), table.costs(lengths)
    rounds = math.ceil(sum(sizes) / (table.capacity * table.ranks))
    while (deal := _try_dealing(order, sizes, costs, rounds * table.ranks, table.capacity)) is None:
        rounds += math.ceil(rounds / 16)
    return deal


def balance_by_prefix(lengths: Indices, shared: Indices, table: Table) -> PackAssignment:
    """Cut sorted documents into runs. `shared[i]` is the prefix that document i has in common with the one before."""
    columns = (lengths.tolist(), shared.tolist(), table.costs(lengths), table.costs(lengths, shared))
    documents = list(zip(*columns, strict=True))

    def cut(cost_limit: float) -> PackAssignment:
        deal: PackAssignment = []
        rows = keys = cost = math.inf
        for index, (length, prefix, cost_alone, cost_after) in enumerate(documents):
            rows, keys, cost = rows + length - prefix, keys + length, cost + cost_after
            if rows > table.capacity or keys > _MAX_KEYS_PER_ROW * table.capacity or cost > cost_limit:
                deal.append([])
                rows, keys, cost = length, length, cost_alone
            deal[-1].append(index)
        return deal

    packs = len(_fill_last_round(cut(math.inf), table.ranks))
    total = sum(table.costs(lengths))
    limits = np.geomspace(total / packs / _MAX_KEYS_PER_ROW, total * 1.01, 512)
    lowest = bisect.bisect_left(limits, True, key=lambda limit: len(cut(limit)) <= packs)
    return _fill_last_round(cut(limits[lowest]), table.ranks)


def _try_dealing(
    order: list[int], sizes: list[int], costs: list[float], packs: int, capacity: int
) -> PackAssignment | None:
    deal: PackAssignment = [[] for _ in range(packs)]
    cheapest = [(0.0, 0, pack) for pack in range(packs)]
    for index in order:
        cost, size, pack = cheapest[0]
        if size + sizes[index] > capacity:
            return None
        deal[pack].append(index)
        heapq.heapreplace(cheapest, (cost + costs[index], size + sizes[index], pack))
    return [deal[pack] for _, _, pack in sorted(cheapest, reverse=True)]


def _fill_last_round(deal: PackAssignment, ranks: int) -> PackAssignment:
    return deal + [[] for _ in range(-len(deal) % ranks)]
