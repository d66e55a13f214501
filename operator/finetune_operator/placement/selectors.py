"""The scheduler's rules for labels and taints, as far as planning needs them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

NAME_FIELD = "metadata.name"


class Requirement(NamedTuple):
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def accepts(self, value: str | None) -> bool:
        match self.operator:
            case "In" | "NotIn":
                return (value in self.values) == (self.operator == "In")
            case "Exists" | "DoesNotExist":
                return (value is not None) == (self.operator == "Exists")
            case "Gt" | "Lt" if value and value.isdecimal() and self.values and self.values[0].isdecimal():
                difference = int(value) - int(self.values[0])
                return difference > 0 if self.operator == "Gt" else difference < 0
        return False


Term = tuple[Requirement, ...]


def parse_term(term: Mapping[str, Any]) -> Term:
    expressions = [*(term.get("matchExpressions") or ()), *(term.get("matchFields") or ())]
    return tuple(Requirement(e["key"], e["operator"], tuple(e.get("values") or ())) for e in expressions)


def satisfies(name: str, labels: Mapping[str, str], term: Iterable[Requirement]) -> bool:
    return all(r.accepts(name if r.key == NAME_FIELD else labels.get(r.key)) for r in term)


class Taint(NamedTuple):
    key: str
    value: str
    effect: str

    def __str__(self) -> str:
        return f"{self.key}{'=' if self.value else ''}{self.value}:{self.effect}"


@dataclass(frozen=True)
class Toleration:
    key: str
    any_value: bool
    value: str
    effect: str

    @classmethod
    def parse(cls, raw: Mapping[str, Any]) -> Self:
        return cls(raw.get("key", ""), raw.get("operator") == "Exists", raw.get("value", ""), raw.get("effect", ""))

    def tolerates(self, taint: Taint) -> bool:
        return (
            self.key in ("", taint.key)
            and self.effect in ("", taint.effect)
            and (self.any_value or self.value == taint.value)
        )
