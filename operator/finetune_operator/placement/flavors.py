"""Matches the flavors of a Kueue queue with pools, and keeps Kueue from admitting a plan on any other flavor."""

from collections.abc import Sequence, Set

from finetune_api.plan import GpuToleration
from finetune_api.spec.pod import PodSpec, Toleration
from finetune_operator.placement.pools import Pool
from finetune_operator.placement.queues import Flavor, Queue
from finetune_operator.placement.selectors import Requirement, Term, term_for_labels, untolerated

REQUIRED_TOPOLOGY = "kueue.x-k8s.io/podset-required-topology"
UNCONSTRAINED_TOPOLOGY = "kueue.x-k8s.io/podset-unconstrained-topology"
_TOPOLOGY_REQUESTS = (
    REQUIRED_TOPOLOGY,
    UNCONSTRAINED_TOPOLOGY,
    "kueue.x-k8s.io/podset-preferred-topology",
    "kueue.x-k8s.io/podset-slice-required-topology",
)


def asks_for_topology(pod: PodSpec) -> bool:
    return any(key in pod.annotations for key in _TOPOLOGY_REQUESTS)


def flavors_for(
    pool: Pool, queue: Queue, pod: PodSpec, tolerations: Sequence[Toleration | GpuToleration]
) -> list[Flavor]:
    """Returns the flavors in which Kueue could admit the job on some of the pool's nodes, in the queue's order."""
    # The quota for a DeviceClass may have any name. If no quota looks like one for GPUs, every flavor is assumed to
    # have quota.
    unknown_quota = pool.kind.claim and not any(flavor.quota_for(pool.kind) for flavor in queue.flavors)
    usable = []
    for flavor in queue.flavors:
        quota = flavor.quota_for(pool.kind)
        has_quota = unknown_quota or (quota is not None and quota.limit > 0)
        has_nodes = all(pool.names_with(pin.key, pin.values[0]) for pin in node_labels_of(flavor, pool))
        tolerated = untolerated(flavor.taints, (*tolerations, *flavor.tolerations)) is None
        if has_quota and has_nodes and tolerated and (flavor.topology_aware or not asks_for_topology(pod)):
            usable.append(flavor)
    return usable


def node_labels_of(flavor: Flavor, pool: Pool) -> Term:
    """Returns the flavor's node labels as requirements on the pool's nodes.

    The nodes of a declared pool will have more labels than it declares, so only the declared ones are compared.
    """
    if pool.kind.declared is None:
        return term_for_labels(flavor.labels)
    declared = {pin.key for pin in pool.kind.pins}
    return term_for_labels({key: value for key, value in flavor.labels.items() if key in declared})


def flavor_pins(chosen: Sequence[Flavor], queue: Queue, pool: Pool, names: Set[str]) -> Term:
    """Returns node affinity that lets Kueue admit the job only in the chosen flavors, whose nodes are `names`.

    Kueue compares a pod's affinity with a flavor only on that flavor's own label keys. The pool's labels therefore do
    not exclude other flavors, and each of those has to be excluded by one of its own labels.
    """
    pins = []
    for key in sorted(set.intersection(*(set(flavor.labels) for flavor in chosen))):
        pins.append(Requirement(key, "In", tuple(sorted({flavor.labels[key] for flavor in chosen}))))
    for other in queue.flavors:
        if other in chosen or not all(pin.accepts(other.labels[pin.key]) for pin in pins if pin.key in other.labels):
            continue
        for key, value in other.labels.items():
            ours = any(flavor.labels.get(key) == value for flavor in chosen)
            if not ours and names.isdisjoint(pool.names_with(key, value)):
                pins.append(Requirement(key, "NotIn", (value,)))
                break
    return tuple(pins)


def flavor_tolerations(flavor: Flavor | None) -> list[GpuToleration]:
    """Returns the flavor's tolerations.

    Kueue adds them to the pods that it admits, but the prepare pod does not go through the job's queue.
    """
    return [
        GpuToleration(key=given.key, operator=given.operator or "Equal", value=given.value, effect=given.effect or None)
        for given in (flavor.tolerations if flavor else ())
        if given.key
    ]
