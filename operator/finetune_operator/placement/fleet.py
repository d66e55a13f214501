"""The cluster's nodes, grouped into pools as they come and go, and the GPUs in use on them."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

from finetune_api.plan import Plan
from finetune_operator.placement.dra import DeviceId, DeviceInventory
from finetune_operator.placement.nodes import Node, PoolKind, declared_nodes, is_gpu_resource, read_node
from finetune_operator.placement.pools import NodeSelection, Pool
from finetune_operator.placement.quantities import parse_quantity
from finetune_operator.placement.selectors import HOSTNAME_LABEL, Requirement, Term, satisfies
from finetune_operator.placement.settings import PlacementSettings


class Fleet:
    def __init__(self, settings: PlacementSettings) -> None:
        self.settings = settings
        self.nodes: dict[str, Node] = {}
        self.last_node_joined: datetime | None = None
        self._inventory = DeviceInventory()
        self._devices: dict[str, dict[PoolKind, list[DeviceId]]] = {}
        """The DRA devices of each node, by pool."""
        self._pools: dict[PoolKind, Pool] = {}
        self._pins: dict[str, Term] = {}
        self._pods: dict[str, tuple[str, dict[str, int]]] = {}
        self._used: Counter[tuple[str, str | None]] = Counter()
        self._expected: dict[str, tuple[set[tuple[str | None, str | None]], int]] = {}
        self._expected_gpus: Counter[tuple[str | None, str | None]] = Counter()
        """The GPUs that planned pods will take, by pool and domain. The domain None stands for the whole pool."""
        for declared in settings.gpus.pools:
            for node in declared_nodes(declared, settings):
                self._join_pools(node)

    @property
    def pools(self) -> list[Pool]:
        return sorted(self._pools.values(), key=lambda pool: pool.id)

    def find_pool(self, pool_id: str | None) -> Pool | None:
        return next((pool for pool in self._pools.values() if pool.id == pool_id), None)

    def put_node(self, raw: Mapping[str, Any]) -> bool:
        """Adds or updates a Node object, and returns whether that can change a plan."""
        node = read_node(raw, self.settings)
        created = raw["metadata"].get("creationTimestamp")
        if created and node.name not in self.nodes:
            joined = datetime.fromisoformat(str(created))
            self.last_node_joined = max(joined, self.last_node_joined or joined)
        return self._put(node)

    def _put(self, node: Node) -> bool:
        devices = self._inventory.offers(node, self.settings)
        if devices or node.name in self._devices:
            offers = {kind: gpus for kind, gpus in node.offers.items() if kind.claim is None}
            offers |= {kind: self._inventory.max_allocatable(node.name, ids) for kind, ids in devices.items()}
            node = replace(node, offers=offers)
        if self.nodes.get(node.name) == node and self._devices.get(node.name, {}) == devices:
            return False
        self.drop_node(node.name)
        self.nodes[node.name] = node
        if devices:
            self._devices[node.name] = devices
        self._join_pools(node)
        return True

    def put_slice(self, raw: Mapping[str, Any]) -> bool:
        """Adds or updates a ResourceSlice, and returns whether that can change a plan."""
        return self._reread(self._inventory.put_slice(raw))

    def drop_slice(self, name: str) -> bool:
        return self._reread(self._inventory.drop_slice(name))

    def _reread(self, names: Collection[str]) -> bool:
        changes = [self._put(self.nodes[name]) for name in names if name in self.nodes]
        self._recount(names)  # The same devices may now overlap others that a claim holds.
        return any(changes)

    def put_device_claim(self, uid: str, raw: Mapping[str, Any]) -> bool:
        """Adds or updates a ResourceClaim, and returns whether the free GPUs have changed."""
        return self._recount(self._inventory.put_claim(uid, raw))

    def drop_device_claim(self, uid: str) -> bool:
        return self._recount(self._inventory.drop_claim(uid))

    def _recount(self, names: Collection[str]) -> bool:
        for name in names:
            for kind in self.nodes[name].offers if name in self.nodes else ():
                self._pools[kind].set_used(name, self._gpus_in_use(name, kind))
        return bool(names)

    def _gpus_in_use(self, name: str, kind: PoolKind) -> int:
        if kind.claim:
            return max(0, self.nodes[name].offers[kind] - self._inventory.free(name, self._devices[name][kind]))
        return self._used[name, kind.resource]

    def drop_node(self, name: str) -> None:
        self._devices.pop(name, None)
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
            self._pools[kind].add(node, self._gpus_in_use(node.name, kind))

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
        self._recount([name])

    def expect(self, job: str, plan: Plan, unscheduled_pods: int) -> None:
        """Counts an attempt's pods against the free GPUs of its pool until they are scheduled."""
        self.forget(job)
        if plan.gpus and unscheduled_pods:
            gpus = unscheduled_pods * plan.processes_per_node
            places = {(plan.pool, None), (plan.pool, plan.domain)}
            self._expected[job] = (places, gpus)
            self._expected_gpus.update(dict.fromkeys(places, gpus))

    def forget(self, job: str) -> None:
        if job in self._expected:
            places, gpus = self._expected.pop(job)
            self._expected_gpus.subtract(dict.fromkeys(places, gpus))

    def is_declared(self, pool_id: str | None) -> bool:
        return any(pool.id == pool_id and pool.kind.declared for pool in self._pools.values())

    def has_room(
        self, pool: Pool, selection: NodeSelection, nodes: int, gpus_per_node: int, domain: str | None = None
    ) -> bool:
        """Returns whether the pods are likely to be scheduled now. The scheduler decides, and nothing is reserved."""
        roomy = {free: number for free, number in pool.free_gpus(selection).items() if free >= gpus_per_node}
        if sum(roomy.values()) < nodes:
            return False
        pod_slots = sum(free // gpus_per_node * number for free, number in roomy.items())
        spare_gpus = (pod_slots - nodes) * gpus_per_node
        return spare_gpus >= self._expected_gpus[pool.id, domain]

    def pins(self, pool: Pool) -> Term:
        """Returns node affinity that no node of another pool with the same resource satisfies."""
        if pool.id not in self._pins:
            # A claim selects its devices by their attributes, so it needs no labels to tell pools apart.
            exact = pool.kind.declared or pool.kind.claim
            self._pins[pool.id] = pool.kind.pins if exact else self._exclusive_pins(pool)
        return self._pins[pool.id]

    def _exclusive_pins(self, pool: Pool) -> Term:
        """Returns the pool's node affinity, extended to exclude the nodes of other pools.

        Another pool's nodes match too if they have all of this pool's labels and more. They are excluded by a label
        that only they have, or else by name.
        """
        pins = list(pool.kind.pins)
        lookalikes: list[str] = []
        for other in self.pools:
            if other is pool or other.kind.resource != pool.kind.resource or other.kind.declared or other.kind.claim:
                continue
            matching = [node for node in other.nodes.values() if satisfies(node.name, node.labels, pins)]
            if not matching:
                continue
            if key := _label_only_on(other, pool):
                pins.append(Requirement(key, "DoesNotExist"))
            else:
                lookalikes += (node.labels.get(HOSTNAME_LABEL, node.name) for node in matching)
        if lookalikes:
            pins.append(Requirement(HOSTNAME_LABEL, "NotIn", tuple(sorted(lookalikes))))
        return tuple(pins)


def _label_only_on(other: Pool, pool: Pool) -> str | None:
    for pin in other.kind.pins:
        if not any(pin.key in node.labels for node in pool.nodes.values()):
            return pin.key
    return None


def _pod_gpus(spec: Mapping[str, Any]) -> dict[str, int]:
    """Returns the GPUs that a pod holds, by resource name.

    Containers and sidecars add up. Init containers run one at a time, so only the largest request counts.
    """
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
