"""What a namespace's ResourceQuotas and LimitRanges demand of a pod with one container."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from finetune_operator.inputs.records import Body
from finetune_operator.placement.quantities import parse_quantity

# Our pods have requests, no deadline of their own and no affinity to other namespaces.
_SCOPES_OF_OUR_PODS = ("NotTerminating", "NotBestEffort")
_BARE_REQUEST_NAMES = ("cpu", "memory", "ephemeral-storage")


@dataclass(frozen=True)
class Quota:
    name: str
    hard: dict[str, float]
    """The limits, by names such as pods, requests.cpu and limits.memory."""
    used: dict[str, float]
    scopes: list[Body]

    @classmethod
    def read(cls, body: Body) -> Self:
        spec = body.get("spec", {})
        scopes = [{"scopeName": name, "operator": "Exists"} for name in spec.get("scopes") or ()]
        scopes += (spec.get("scopeSelector") or {}).get("matchExpressions") or ()
        used = body.get("status", {}).get("used")
        return cls(body["metadata"]["name"], _amounts(spec.get("hard")), _amounts(used), scopes)

    def applies_to(self, priority_class: str | None) -> bool:
        return all(_is_in_scope(scope, priority_class) for scope in self.scopes)


def _amounts(quantities: Body | None) -> dict[str, float]:
    return {
        f"requests.{name}" if name in _BARE_REQUEST_NAMES else name: parse_quantity(quantity)
        for name, quantity in (quantities or {}).items()
    }


def _is_in_scope(scope: Body, priority_class: str | None) -> bool:
    if scope["scopeName"] != "PriorityClass":
        return scope["scopeName"] in _SCOPES_OF_OUR_PODS
    matches = priority_class in scope["values"] if scope.get("values") else priority_class is not None
    return matches == (scope["operator"] in ("In", "Exists"))


@dataclass(frozen=True)
class Bounds:
    """The bounds and defaults that the LimitRanges set for one resource."""

    least: float
    most: float
    default_limit: float | None
    default_request: float | None
    ratio: float
    """The highest ratio of the limit to the request."""


@dataclass(frozen=True)
class NamespaceRules:
    quotas: tuple[Quota, ...] = ()
    ranges: tuple[Body, ...] = ()
    """The entries of the LimitRanges that concern containers and pods."""

    @classmethod
    def read(cls, quotas: Iterable[Body], limit_ranges: Iterable[Body]) -> Self:
        entries = (entry for body in limit_ranges for entry in body["spec"].get("limits") or ())
        return cls(
            tuple(map(Quota.read, quotas)), tuple(entry for entry in entries if entry["type"] in ("Container", "Pod"))
        )

    def quotas_for(self, priority_class: str | None) -> list[Quota]:
        return [quota for quota in self.quotas if quota.applies_to(priority_class)]

    def bounds(self, resource: str) -> Bounds:
        def stated(field: str) -> list[float]:
            return [parse_quantity(entry[field][resource]) for entry in self.ranges if resource in entry.get(field, {})]

        return Bounds(
            least=max(stated("min"), default=0),
            most=min(stated("max"), default=math.inf),
            default_limit=min(stated("default"), default=None),
            default_request=min(stated("defaultRequest"), default=None),
            ratio=min(stated("maxLimitRequestRatio"), default=math.inf),
        )
