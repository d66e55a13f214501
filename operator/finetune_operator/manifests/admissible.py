"""Completes a container's requests and limits, so that its namespace's quotas and LimitRanges admit the pod.

Pods get no limits otherwise, because a limit keeps them from using idle cores and turns a low estimate into an OOM.
"""

import math
from typing import NamedTuple

from finetune_api.spec.pod import PodResources
from finetune_operator.inputs.namespace_rules import Bounds, NamespaceRules, Quota
from finetune_operator.inputs.records import Body
from finetune_operator.placement.disk import DISK_RESOURCE
from finetune_operator.placement.quantities import GIB, MIB, parse_quantity


class _Resource(NamedTuple):
    unit: float
    suffix: str
    usual_request: float
    """The request for a pod that states none although the namespace demands one."""
    min_limit: float
    """The lowest limit to set. A limit is twice the request and at least this, as far as the namespace allows."""
    demanded_by_quota: bool
    """Whether a ResourceQuota on this resource refuses pods that do not state it.

    That holds for CPU and memory only.
    """

    def text(self, amount: float) -> str:
        return f"{math.floor(amount / self.unit + 1e-6)}{self.suffix}"


_RESOURCES = {
    "cpu": _Resource(0.001, "m", 0.25, 2, demanded_by_quota=True),
    "memory": _Resource(MIB, "Mi", GIB, 4 * GIB, demanded_by_quota=True),
    DISK_RESOURCE: _Resource(MIB, "Mi", GIB, 4 * GIB, demanded_by_quota=False),
}
_MIN_CPU_FRACTION = 0.25
"""The smallest fraction of its planned cores that a pod starts with. If less quota is free, the pod waits."""


def admissible_resources(
    resources: Body, asked: PodResources, rules: NamespaceRules, priority_class: str | None, pods: int = 1
) -> Body:
    """Fits the resources of `pods` equal pods to the namespace's rules. Values in `asked`, the user's own, are kept."""
    requests, limits = dict(resources["requests"]), dict(resources["limits"])
    quotas = rules.quotas_for(priority_class)
    for name, resource in _RESOURCES.items():
        bounds = rules.bounds(name)
        # Where only a limit is given, Kubernetes makes it the request.
        request = parse_quantity(requests.get(name, limits.get(name))) or bounds.default_request or 0
        if name not in asked.requests | asked.limits:
            fitted = _request(name, request, bounds, quotas, pods)
            if fitted != request:
                requests[name] = resource.text(fitted)
                request = parse_quantity(requests[name])
        if name in asked.limits:
            continue
        own = parse_quantity(limits.get(name))
        present = own or bounds.default_limit
        most, free = _quota_per_pod(quotas, [f"limits.{name}"], pods)
        is_demanded = min(bounds.most, bounds.ratio) < math.inf or (resource.demanded_by_quota and most < math.inf)
        ceiling = min(bounds.most, most, request * bounds.ratio if request else math.inf)
        is_admitted = (request <= present <= min(ceiling, free if own else math.inf)) if present else not is_demanded
        if is_admitted:
            continue
        limit = min(own or max(2 * request, resource.min_limit), ceiling, free)
        has_headroom = limit >= request + resource.unit
        limits[name] = resource.text(limit) if has_headroom else str(requests.get(name, resource.text(request)))
    return resources | {"requests": requests, "limits": limits}


def _request(name: str, planned: float, bounds: Bounds, quotas: list[Quota], pods: int) -> float:
    """Returns the request for one resource that the namespace admits.

    Only CPU is ever lowered, because a pod with less CPU is slower, while one with less memory or disk fails.
    """
    resource = _RESOURCES[name]
    most, free = _quota_per_pod(quotas, [f"requests.{name}", f"limits.{name}"], pods)
    # A pod that got a limit and had no request would request all of that limit.
    is_demanded = min(bounds.most, bounds.ratio) < math.inf or (resource.demanded_by_quota and most < math.inf)
    request = planned or (resource.usual_request if is_demanded else 0)
    if name == "cpu" and min(most, bounds.most) >= resource.unit:
        request = min(request, bounds.most, most, max(free, _MIN_CPU_FRACTION * request))
    return request if request >= bounds.least else math.ceil(bounds.least / resource.unit - 1e-6) * resource.unit


def _quota_per_pod(quotas: list[Quota], keys: list[str], pods: int) -> tuple[float, float]:
    """Returns the amount per pod that the quotas allow in all, and the amount per pod that is still unused."""
    amounts = [(quota.hard[key], quota.used.get(key, 0)) for quota in quotas for key in keys if key in quota.hard]
    most = min((hard for hard, _ in amounts), default=math.inf)
    free = min((hard - used for hard, used in amounts), default=math.inf)
    return most / pods, free / pods
