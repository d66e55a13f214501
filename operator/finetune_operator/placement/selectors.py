"""The scheduler's rules for labels and taints, as far as planning needs them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from finetune_api.plan import GpuToleration
from finetune_api.spec.pod import Toleration

NAME_FIELD = "metadata.name"
HOSTNAME_LABEL = "kubernetes.io/hostname"


class Requirement(NamedTuple):
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def accepts(self, value: str | None) -> bool:
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
            case "Gt" | "Lt" if value and value.isdecimal() and self.values and self.values[0].isdecimal():
                difference = int(value) - int(self.values[0])
                return difference > 0 if self.operator == "Gt" else difference < 0
        return False


Term = tuple[Requirement, ...]
"""A nodeSelectorTerm. A node matches when it meets every requirement."""


def parse_term(term: Mapping[str, Any]) -> Term:
    expressions = [*(term.get("matchExpressions") or ()), *(term.get("matchFields") or ())]
    return tuple(Requirement(e["key"], e["operator"], tuple(e.get("values") or ())) for e in expressions)


def term_for_labels(labels: Mapping[str, str]) -> Term:
    """Returns the term for nodes that have all of these labels."""
    return tuple(Requirement(key, "In", (value,)) for key, value in sorted(labels.items()))


def satisfies(name: str, labels: Mapping[str, str], term: Iterable[Requirement]) -> bool:
    return all(r.accepts(name if r.key == NAME_FIELD else labels.get(r.key)) for r in term)


class Taint(NamedTuple):
    key: str
    value: str
    effect: str

    def __str__(self) -> str:
        return f"{self.key}={self.value}:{self.effect}" if self.value else f"{self.key}:{self.effect}"


def read_taints(raw: Iterable[Mapping[str, Any]] | None) -> tuple[Taint, ...]:
    return tuple(Taint(taint["key"], str(taint.get("value") or ""), taint["effect"]) for taint in raw or ())


def untolerated(taints: Iterable[Taint], tolerations: Sequence[Toleration | GpuToleration]) -> Taint | None:
    """Returns the first taint that keeps a pod with these tolerations away."""
    for taint in taints:
        if taint.effect != "PreferNoSchedule" and not any(tolerates(toleration, taint) for toleration in tolerations):
            return taint
    return None


def tolerates(toleration: Toleration | GpuToleration, taint: Taint) -> bool:
    key_matches = not toleration.key or toleration.key == taint.key
    effect_matches = not toleration.effect or toleration.effect == taint.effect
    value_matches = toleration.operator == "Exists" or (toleration.value or "") == taint.value
    return key_matches and effect_matches and value_matches
