"""Which nodes a plan's pods may run on: their node affinity and tolerations."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from finetune_api.plan import GpuToleration, NodeRequirement
from finetune_operator.placement.candidates import Candidate, Limits
from finetune_operator.placement.flavors import REQUIRED_TOPOLOGY, flavor_pins, flavor_tolerations
from finetune_operator.placement.fleet import Fleet
from finetune_operator.placement.options import PoolOption
from finetune_operator.placement.selectors import HOSTNAME_LABEL, Requirement, Term, term_for_labels
from finetune_operator.placement.settings import ZONE_LABEL
from finetune_operator.placement.taints import gpu_tolerations


class Affinity(NamedTuple):
    pins: Term
    shared_labels: list[str]
    """The labels whose value the scheduler chooses, by pod affinity."""
    domain: str | None
    """The name of the domain, if the pins allow only one."""
    flavors: list[str]


def node_affinity(best: PoolOption, options: Sequence[PoolOption], fleet: Fleet, limits: Limits) -> Affinity:
    pool = best.candidate.pool
    # By the time that Kueue admits the job, another flavor or domain may have room, so the affinity allows all that are
    # equally good.
    equals = [option for option in options if _interchangeable(option, best)] if limits.queue else [best]
    pins, shared_labels, domain = _domain_affinity(best, equals, fleet)
    if domain:
        equals = [option for option in equals if option.candidate.domain and option.candidate.domain.name == domain]
    flavors = list({one.name: one for option in equals if (one := option.candidate.flavor)}.values())
    if limits.queue:
        names = frozenset[str]().union(*(option.candidate.selection.names for option in equals))
        pins += flavor_pins(flavors, limits.queue, pool, names)
    if limits.avoided_nodes:
        pins += (on_nodes(limits.avoided_nodes, fleet)._replace(operator="NotIn"),)
    return Affinity(fleet.pins(pool) + pins, shared_labels, domain, [flavor.name for flavor in flavors])


def on_nodes(names: Iterable[str], fleet: Fleet) -> Requirement:
    hostnames = (fleet.nodes[name].labels.get(HOSTNAME_LABEL, name) if name in fleet.nodes else name for name in names)
    return Requirement(HOSTNAME_LABEL, "In", tuple(sorted(hostnames)))


def _interchangeable(option: PoolOption, best: PoolOption) -> bool:
    def traits(candidate: Candidate) -> tuple[object, ...]:
        flavor, domain = candidate.flavor, candidate.domain
        network = (domain.network, domain.nvlink, [pin[:2] for pin in domain.pins]) if domain else None
        return candidate.pool, flavor and flavor.topology_aware, network

    return option.job.sizing == best.job.sizing and traits(option.candidate) == traits(best.candidate)


def _domain_affinity(
    best: PoolOption, equals: Sequence[PoolOption], fleet: Fleet
) -> tuple[Term, list[str], str | None]:
    domain, flavor = best.candidate.domain, best.candidate.flavor
    if domain is None or best.allocation.nodes == 1:
        return (), [], None
    network_name = domain.network.name if domain.network else None
    pins = term_for_labels(fleet.settings.gpus.networks[network_name].node_selector) if network_name else ()
    if flavor and flavor.topology_aware:
        # Kueue assigns the nodes without reading pod affinity, so the domain is pinned unless the job names a level.
        if REQUIRED_TOPOLOGY in best.job.request.spec.pod.annotations:
            return pins, [], None
        return pins + domain.pins, [], domain.name
    if best.candidate.pool.kind.declared and not domain.pins:
        return pins, _zone_if_labelled(fleet), None
    domains = {option.candidate.domain.pins for option in equals if option.candidate.domain}
    if len(domains) == 1:
        return pins + domain.pins, [], domain.name
    any_of_them = tuple(_any_of(same_key) for same_key in zip(*domains, strict=True))
    return pins + any_of_them, [pin.key for pin in domain.pins if pin.values], None


def _zone_if_labelled(fleet: Fleet) -> list[str]:
    """Returns the zone label as a topology key for a declared pool, if its nodes are likely to have it.

    Those nodes do not exist yet, so they are assumed to get a zone if any existing node has one.
    """
    labelled = any(ZONE_LABEL in node.labels for node in fleet.nodes.values())
    return [ZONE_LABEL] if labelled and ZONE_LABEL in fleet.settings.gpus.domain_labels else []


def _any_of(pins: Sequence[Requirement]) -> Requirement:
    return pins[0]._replace(values=tuple(sorted({value for pin in pins for value in pin.values})))


def as_requirements(pins: Iterable[Requirement]) -> list[NodeRequirement]:
    return [
        NodeRequirement.model_validate({"key": pin.key, "operator": pin.operator, "values": pin.values or None})
        for pin in dict.fromkeys(pins)
    ]


def tolerations_for(candidate: Candidate, fleet: Fleet) -> list[GpuToleration]:
    tolerations = [*gpu_tolerations(candidate.pool.kind, fleet.settings), *flavor_tolerations(candidate.flavor)]
    return list(dict.fromkeys(tolerations))
