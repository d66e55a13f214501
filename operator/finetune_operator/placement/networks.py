"""Finds a node's fast network, from its allocatable resources and the chart's gpus.networks."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from finetune_operator.placement.quantities import parse_quantity
from finetune_operator.placement.settings import NetworkSettings

EFA = "vpc.amazonaws.com/efa"

_DEVICE = re.compile(rf"{re.escape(EFA)}|rdma/.+|nvidia\.com/(hostdev|mlnxnics|rdma.*)")
_MAX_CARDS_PER_GPU = 2


class FastNetwork(NamedTuple):
    devices: tuple[tuple[str, int], ...]
    """Each RDMA or EFA resource, and the node's units of it."""
    name: str | None
    """The entry of gpus.networks that applies."""

    def __str__(self) -> str:
        names = [resource for resource, _ in self.devices]
        if self.name:
            names.append(f"gpus.networks.{self.name}")
        return ", ".join(names)


def read_network(
    labels: Mapping[str, str], allocatable: Mapping[str, Any], networks: Mapping[str, NetworkSettings]
) -> FastNetwork | None:
    offered = {name: int(parse_quantity(units)) for name, units in allocatable.items() if _DEVICE.fullmatch(name)}
    devices = tuple(sorted((name, units) for name, units in offered.items() if units))
    for name, network in networks.items():
        has_labels = network.node_selector.items() <= labels.items()
        has_resources = all(
            parse_quantity(allocatable.get(resource)) >= parse_quantity(amount)
            for resource, amount in network.resources.items()
        )
        if has_labels and has_resources and (devices or network.node_selector):
            return FastNetwork(devices, name)
    return FastNetwork(devices, None) if devices else None


def network_resources(
    network: FastNetwork, gpus: int, node_gpus: int, networks: Mapping[str, NetworkSettings]
) -> dict[str, str]:
    """Returns the network resources to request for a pod that uses `gpus` of its node's GPUs.

    The pod gets a proportional number of the cards, or one unit of a shared device.
    """
    resources = {}
    for name, units in network.devices:
        # The shared device plugin advertises how many pods may use the cards, and one unit gives a pod all of them.
        shared = name.startswith("rdma/") and ("shared" in name or units > _MAX_CARDS_PER_GPU * node_gpus)
        resources[name] = "1" if shared else str(max(1, units * gpus // node_gpus))
    if network.name:
        resources |= {name: str(amount) for name, amount in networks[network.name].resources.items()}
    return resources
