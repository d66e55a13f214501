"""Kueue's queues, as far as planning needs them: the flavors that a LocalQueue has quota in."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from finetune_api.spec.pod import Toleration
from finetune_operator.placement.nodes import PoolKind, is_gpu_resource
from finetune_operator.placement.quantities import parse_quantity
from finetune_operator.placement.selectors import Taint, read_taints

DEFAULT_QUEUE = "default"
"""The LocalQueue that Kueue uses, if it exists, for Jobs and pods that name no queue."""


class Quota(NamedTuple):
    limit: float
    """The most that one workload can ever get, with borrowing."""
    nominal: float
    free: float
    """The part of the nominal quota that no workload has reserved."""


@dataclass(frozen=True)
class Flavor:
    name: str
    labels: Mapping[str, str]
    taints: tuple[Taint, ...]
    tolerations: tuple[Toleration, ...]
    topology_aware: bool
    quotas: Mapping[str, Quota] = field(default_factory=dict)

    def quota_for(self, kind: PoolKind) -> Quota | None:
        """Returns the quota for a pool's GPUs, or for a CPU pool's cores.

        Returns None if this flavor has no such quota.
        """
        if kind.claim is None:
            return self.quotas.get(kind.resource or "cpu")
        # Kueue's own configuration maps a DeviceClass to a name of the administrator's choice, so this is a guess.
        names = [name for name in self.quotas if is_gpu_resource(name) or "gpu" in name.lower()]
        return max((self.quotas[name] for name in names), default=None)


@dataclass(frozen=True)
class Queue:
    name: str
    flavors: tuple[Flavor, ...]
    cluster_queue: str
    pending_workloads: int
    """How many workloads of any kind wait in the ClusterQueue."""

    def covers(self, resource: str) -> bool:
        """Returns whether the queue lists the resource.

        By default, Kueue never admits a request for an unlisted one.
        """
        return any(resource in flavor.quotas for flavor in self.flavors)


class Queues:
    """The objects of Kueue's API, in its versions v1beta1 and v1beta2."""

    def __init__(self) -> None:
        self._local: dict[tuple[str | None, str], str] = {}
        self._quotas: dict[str, dict[str, dict[str, Quota]]] = {}
        self._pending: dict[str, int] = {}
        self._flavors: dict[str, Flavor] = {}

    def put(self, raw: Mapping[str, Any]) -> None:
        name, spec = raw["metadata"]["name"], raw.get("spec") or {}
        match raw["kind"]:
            case "LocalQueue":
                self._local[raw["metadata"]["namespace"], name] = spec.get("clusterQueue", "")
            case "ClusterQueue":
                self._quotas[name] = _read_quotas(spec, raw.get("status") or {})
                self._pending[name] = (raw.get("status") or {}).get("pendingWorkloads", 0)
            case "ResourceFlavor":
                self._flavors[name] = Flavor(
                    name=name,
                    labels=spec.get("nodeLabels") or {},
                    taints=read_taints(spec.get("nodeTaints")),
                    tolerations=tuple(map(Toleration.model_validate, spec.get("tolerations") or ())),
                    topology_aware=bool(spec.get("topologyName")),
                )

    def drop(self, kind: str, namespace: str | None, name: str) -> None:
        match kind:
            case "LocalQueue":
                self._local.pop((namespace, name), None)
            case "ClusterQueue":
                self._quotas.pop(name, None)
                self._pending.pop(name, None)
            case "ResourceFlavor":
                self._flavors.pop(name, None)

    def find(self, namespace: str, name: str | None) -> Queue | None:
        """Returns a LocalQueue with its flavors, or None if it, its ClusterQueue or one of its flavors is missing.

        The job is then planned without a queue, and Kueue reports why it waits.
        """
        name = name or DEFAULT_QUEUE
        cluster_queue = self._local.get((namespace, name), "")
        quotas = self._quotas.get(cluster_queue)
        if not quotas or not quotas.keys() <= self._flavors.keys():
            return None
        flavors = tuple(replace(self._flavors[flavor], quotas=quotas[flavor]) for flavor in quotas)
        return Queue(name, flavors, cluster_queue, self._pending[cluster_queue])


def _read_quotas(spec: Mapping[str, Any], status: Mapping[str, Any]) -> dict[str, dict[str, Quota]]:
    """Returns a ClusterQueue's quotas, by flavor and then by resource."""
    can_borrow = bool(spec.get("cohortName") or spec.get("cohort"))
    reserved = {
        (flavor["name"], resource["name"]): parse_quantity(resource.get("total"))
        for flavor in status.get("flavorsReservation") or ()
        for resource in flavor["resources"]
    }
    quotas: dict[str, dict[str, Quota]] = {}
    for group in spec.get("resourceGroups") or ():
        for flavor in group["flavors"]:
            for resource in flavor["resources"]:
                limit = nominal = parse_quantity(resource["nominalQuota"])
                if can_borrow:
                    limit += parse_quantity(resource["borrowingLimit"]) if "borrowingLimit" in resource else math.inf
                free = nominal - reserved.get((flavor["name"], resource["name"]), 0)
                quotas.setdefault(flavor["name"], {})[resource["name"]] = Quota(limit, nominal, free)
    return quotas
