"""The cluster's nodes, grouped into pools as they come and go, and the GPUs in use on them."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from finetune_api.plan import Plan
from finetune_operator.placement.nodes import Node, PoolKind, declared_nodes, is_gpu_resource, read_node
from finetune_operator.placement.pools import NodeSelection, Pool
from finetune_operator.placement.quantities import parse_quantity
from finetune_operator.placement.selectors import Requirement, Term, satisfies
from finetune_operator.placement.settings import PlacementSettings

_HOSTNAME = "kubernetes.io/hostname"


class Fleet:
    def __init__(self, settings: PlacementSettings) -> None:
        self.settings = settings
        self.nodes: dict[str, Node] = {}
        self._pools: dict[PoolKind, Pool] = {}
        self._pins: dict[str, Term] = {}
        self._pods: dict[str, tuple[str, dict[str, int]]] = {}
        self._used: Counter[tuple[str, str | None]] = Counter()
        self._expected: dict[str, tuple[str | None, int]] = {}
        self._expected_gpus: Counter[str | None] = Counter()
        for declared in settings.gpus.pools:
            for node in declared_nodes(declared, settings):
                self._join_pools(node)

    @property
    def pools(self) -> list[Pool]:
        return sorted(self._pools.values(), key=lambda pool: pool.id)

    def put_node(self, raw: Mapping[str, Any]) -> bool:
        """Adds or updates a Node object, and returns whether that can change a plan."""
        node = read_node(raw, self.settings)
        if self.nodes.get(node.name) == node:
            return False
        self.drop_node(node.name)
        self.nodes[node.name] = node
        self._join_pools(node)
        return True

    def drop_node(self, name: str) -> None:
        if node := self.nodes.pop(name, None):
            self._pins.clear()
            for kind in node.offers:
                self._pools[kind].remove(name)
                if not self._pools[kind].nodes:
                    del self._pools[kind]

    def _join_pools(self, node: Node) -> None:
        self._pins.clear()
        for kind in node.offers:
            if kind not in self._pools:
                self._pools[kind] = Pool(kind)
            self._pools[kind].add(node, self._used[node.name, kind.resource])

    @property
    def pod_uids(self) -> Collection[str]:
        """The pods that hold GPUs."""
        return self._pods.keys()

    def put_pod(self, raw: Mapping[str, Any]) -> None:
        """Adds or updates any Pod object, to count the GPUs that it holds."""
        uid, spec = raw["metadata"]["uid"], raw.get("spec") or {}
        self.drop_pod(uid)
        phase = (raw.get("status") or {}).get("phase")
        if not spec.get("nodeName") or phase in ("Succeeded", "Failed"):
            return
        if gpus := _pod_gpus(spec):
            self._pods[uid] = (spec["nodeName"], gpus)
            self._count_use(spec["nodeName"], gpus, 1)

    def drop_pod(self, uid: str) -> None:
        if uid in self._pods:
            node_name, gpus = self._pods.pop(uid)
            self._count_use(node_name, gpus, -1)

    def _count_use(self, name: str, gpus: Mapping[str, int], sign: int) -> None:
        for resource, units in gpus.items():
            self._used[name, resource] += sign * units
            if not self._used[name, resource]:
                del self._used[name, resource]
        if name in self.nodes:
            for kind in self.nodes[name].offers:
                self._pools[kind].set_used(name, self._used[name, kind.resource])

    def expect(self, job: str, plan: Plan, unscheduled_pods: int) -> None:
        """Counts an attempt's pods against the free GPUs of its pool until they are scheduled."""
        self.forget(job)
        if plan.resource_name and unscheduled_pods:
            gpus = unscheduled_pods * plan.processes_per_node
            self._expected[job] = (plan.pool, gpus)
            self._expected_gpus[plan.pool] += gpus

    def forget(self, job: str) -> None:
        if job in self._expected:
            pool, gpus = self._expected.pop(job)
            self._expected_gpus[pool] -= gpus

    def has_room(self, pool: Pool, selection: NodeSelection, nodes: int, gpus_per_node: int) -> bool:
        """Whether the pods are likely to be scheduled now. The scheduler decides, and nothing is reserved."""
        roomy = {free: number for free, number in pool.free_gpus(selection).items() if free >= gpus_per_node}
        if sum(roomy.values()) < nodes:
            return False
        pod_slots = sum(free // gpus_per_node * number for free, number in roomy.items())
        spare_gpus = (pod_slots - nodes) * gpus_per_node
        return spare_gpus >= self._expected_gpus[pool.id]

    def pins(self, pool: Pool) -> Term:
        """Node affinity that no node of another pool with the same resource satisfies."""
        if pool.id not in self._pins:
            self._pins[pool.id] = pool.kind.pins if pool.kind.declared else self._exclusive_pins(pool)
        return self._pins[pool.id]

    def _exclusive_pins(self, pool: Pool) -> Term:
        """Another pool's nodes can match this pool's labels when they have more of them.

        They are kept out by a label that only they have, or else by name.
        """
        pins = list(pool.kind.pins)
        lookalikes: list[str] = []
        for other in self.pools:
            if other is pool or other.kind.resource != pool.kind.resource or other.kind.declared:
                continue
            matching = [node for node in other.nodes.values() if satisfies(node.name, node.labels, pins)]
            if not matching:
                continue
            if key := _label_only_on(other, pool):
                pins.append(Requirement(key, "DoesNotExist"))
            else:
                lookalikes += (node.labels.get(_HOSTNAME, node.name) for node in matching)
        if lookalikes:
            pins.append(Requirement(_HOSTNAME, "NotIn", tuple(sorted(lookalikes))))
        return tuple(pins)


def _label_only_on(other: Pool, pool: Pool) -> str | None:
    for pin in other.kind.pins:
        if not any(pin.key in node.labels for node in pool.nodes.values()):
            return pin.key
    return None


def _pod_gpus(spec: Mapping[str, Any]) -> dict[str, int]:
    """Containers and sidecars add up. Init containers run one at a time, so only the largest request counts."""
    init_containers = spec.get("initContainers") or ()
    sidecars = [container for container in init_containers if container.get("restartPolicy") == "Always"]
    gpus: Counter[str] = Counter()
    for container in [*(spec.get("containers") or ()), *sidecars]:
        gpus += _container_gpus(container)
    for container in init_containers:
        gpus |= _container_gpus(container)
    return dict(gpus)


def _container_gpus(container: Mapping[str, Any]) -> Counter[str]:
    resources = container.get("resources") or {}
    asked = {**(resources.get("requests") or {}), **(resources.get("limits") or {})}
    return Counter({name: int(parse_quantity(units)) for name, units in asked.items() if is_gpu_resource(name)})
