"""Splits a pool into domains: the groups of nodes over which one attempt may spread.

RDMA does not cross zones, NVLink does not leave its domain, and pods that ask for a network's devices run only on
nodes that have them.
"""

from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from finetune_operator.placement.networks import FastNetwork
from finetune_operator.placement.pools import NodeSelection, Pool
from finetune_operator.placement.rates import Network
from finetune_operator.placement.selectors import Requirement, Term
from finetune_operator.placement.settings import CLIQUE_LABEL

_NVLINK_ACROSS_NODES = ("GB200", "GB300")


class Domain(NamedTuple):
    pins: Term
    network: FastNetwork | None
    nvlink: bool
    selection: NodeSelection
    uncovered: tuple[str, ...] = ()
    """The network devices that the nodes have, but that the job's queue does not cover."""

    @property
    def is_fast(self) -> bool:
        return self.nvlink or self.network is not None

    @property
    def network_kind(self) -> Network:
        if self.nvlink:
            return "nvlink"
        return "rdma" if self.network else "tcp"

    @property
    def name(self) -> str | None:
        return ",".join(f"{pin.key}={pin.values[0]}" for pin in self.pins if pin.values) or None


@lru_cache(maxsize=64)
def split_into_domains(pool: Pool, selection: NodeSelection, labels: tuple[str, ...]) -> list[Domain]:
    """Groups the selected nodes into domains, by the values of `labels` and by their fast network.

    Where only some nodes of a zone have a fast network, those form one domain, and all of its nodes form another.
    """
    nodes = [pool.nodes[name] for name in sorted(selection.names)]
    keys = [key for key in labels if any(key in node.labels for node in nodes)]
    has_nvlink = pool.kind.gpu is not None and pool.kind.gpu.name in _NVLINK_ACROSS_NODES
    if CLIQUE_LABEL in keys and not has_nvlink:
        cliques = [node.labels[CLIQUE_LABEL] for node in nodes if CLIQUE_LABEL in node.labels]
        if len(set(cliques)) == len(cliques):  # No two nodes share an NVLink clique, so the label does not group them.
            keys.remove(CLIQUE_LABEL)
    groups: defaultdict[Term, defaultdict[FastNetwork | None, set[str]]] = defaultdict(lambda: defaultdict(set))
    for node in nodes:
        pins = tuple(_same_value(key, node.labels.get(key)) for key in keys)
        groups[pins][node.network].add(node.name)
    domains = []
    for pins, by_network in groups.items():
        if len(by_network) > 1:
            by_network[None] = set().union(*by_network.values())
        for network, names in by_network.items():
            nvlink = has_nvlink and (pool.kind.declared is not None or CLIQUE_LABEL in pool.nodes[min(names)].labels)
            domains.append(Domain(pins, network, nvlink, pool.selection_of(frozenset(names), selection.excluded)))
    return domains


def _same_value(key: str, value: str | None) -> Requirement:
    return Requirement(key, "DoesNotExist") if value is None else Requirement(key, "In", (value,))
