"""The cluster's nodes, grouped into pools as they come and go, and the GPUs in use on them."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from finetune_api.plan import Plan
from finetune_operator.placement.nodes import Kind, Node, declared_nodes, is_gpu_resource, read_node
from finetune_operator.placement.pools import Pool, Selection
from finetune_operator.placement.quantities import parse_quantity
from finetune_operator.placement.selectors import Requirement, Term, satisfies
from finetune_operator.placement.settings import Settings

_HOSTNAME = "kubernetes.io/hostname"


class Fleet:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.nodes: dict[str, Node] = {}
        self._pools: dict[Kind, Pool] = {}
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
        """Add or update a Node object. True when that can change a plan."""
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
        """Add or update any Pod object."""
        uid, spec = raw["metadata"]["uid"], raw.get("spec") or {}
        self.drop_pod(uid)
        running = spec.get("nodeName") and (raw.get("status") or {}).get("phase") not in ("Succeeded", "Failed")
        if running and (gpus := _pod_gpus(spec)):
            self._pods[uid] = (spec["nodeName"], gpus)
            self._count_use(spec["nodeName"], gpus, 1)

    def drop_pod(self, uid: str) -> None:
        if uid in self._pods:
            self._count_use(*self._pods.pop(uid), -1)

    def _count_use(self, name: str, gpus: Mapping[str, int], sign: int) -> None:
        for resource, units in gpus.items():
            self._used[name, resource] += sign * units
            if not self._used[name, resource]:
                del self._used[name, resource]
        for kind in self.nodes[name].offers if name in self.nodes else ():
            self._pools[kind].set_used(name, self._used[name, kind.resource])

    def expect(self, job: str, plan: Plan, unscheduled_pods: int) -> None:
        """Count an attempt's pods against its pool until they have nodes."""
        self.forget(job)
        if plan.resource_name and unscheduled_pods:
            self._expected[job] = (plan.pool, unscheduled_pods * plan.processes_per_node)
            self._expected_gpus[plan.pool] += unscheduled_pods * plan.processes_per_node

    def forget(self, job: str) -> None:
        if job in self._expected:
            pool, gpus = self._expected.pop(job)
            self._expected_gpus[pool] -= gpus

    def has_room(self, pool: Pool, selection: Selection, nodes: int, gpus_per_node: int) -> bool:
        """A preference only: the scheduler decides, and nothing is reserved."""
        roomy = {free: number for free, number in pool.free_gpus(selection).items() if free >= gpus_per_node}
        slots = sum(free // gpus_per_node * number for free, number in roomy.items())
        return sum(roomy.values()) >= nodes and (slots - nodes) * gpus_per_node >= self._expected_gpus[pool.id]

    def pins(self, pool: Pool) -> Term:
        """Node affinity that no node of another pool with the same resource satisfies."""
        if pool.id not in self._pins:
            self._pins[pool.id] = pool.kind.pins if pool.kind.declared else self._exclusive_pins(pool)
        return self._pins[pool.id]

    def _exclusive_pins(self, pool: Pool) -> Term:
        pins = list(pool.kind.pins)
        lookalikes: list[str] = []
        for other in self.pools:
            if other is pool or other.kind.resource != pool.kind.resource or other.kind.declared:
                continue
            matching = [node for node in other.nodes.values() if satisfies(node.name, node.labels, pins)]
            if not matching:
                continue
            telling = (p.key for p in other.kind.pins if not any(p.key in node.labels for node in pool.nodes.values()))
            if key := next(telling, None):
                pins.append(Requirement(key, "DoesNotExist"))
            else:
                lookalikes += (node.labels.get(_HOSTNAME, node.name) for node in matching)
        return (*pins, Requirement(_HOSTNAME, "NotIn", tuple(sorted(lookalikes)))) if lookalikes else tuple(pins)


def _pod_gpus(spec: Mapping[str, Any]) -> dict[str, int]:
    """Init containers run one at a time, apart from sidecars."""
    initial = spec.get("initContainers") or ()
    lasting = [*(spec.get("containers") or ()), *(c for c in initial if c.get("restartPolicy") == "Always")]
    gpus = sum(map(_container_gpus, lasting), Counter[str]())
    for container in initial:
        gpus |= _container_gpus(container)
    return dict(gpus)


def _container_gpus(container: Mapping[str, Any]) -> Counter[str]:
    resources = container.get("resources") or {}
    asked = {**(resources.get("requests") or {}), **(resources.get("limits") or {})}
    return Counter({name: int(parse_quantity(units)) for name, units in asked.items() if is_gpu_resource(name)})
