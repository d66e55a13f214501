"""How context parallelism divides the heads of a recurrent layer. The trainer follows it, and the planner counts it."""

import math
from typing import NamedTuple


class RankHeads(NamedTuple):
    heads: int
    groups: int


def rank_heads(heads: int, groups: int, ranks: int) -> RankHeads:
    """Returns how many heads each rank scans, and how many groups those belong to.

    The heads of a group share some inputs: B and C in Mamba-2, and the queries and keys in linear attention. The
    kernels need groups of one size, so a rank takes either whole groups or a part of one. Where that leaves the last
    ranks short of heads, they are padded.
    """
    in_group, own = heads // groups, math.ceil(heads / ranks)
    while groups > 1 and own % in_group and in_group % own:
        own += 1
    return RankHeads(own, math.ceil(own / in_group))
