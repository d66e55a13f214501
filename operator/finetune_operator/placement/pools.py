"""A pool of alike nodes, and the part of it that one job may use."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import NamedTuple

from finetune_operator.placement.nodes import Kind, Node
from finetune_operator.placement.quantities import count
from finetune_operator.placement.selectors import NAME_FIELD, Term, Toleration, satisfies

_MAX_CACHED_SELECTIONS = 32


@dataclass(frozen=True)
class Constraints:
    """What narrows a pool for one job. Jobs with equal constraints share one pass over its nodes."""

    selector: Term = ()
    tolerations: tuple[Toleration, ...] = ()
    volumes: tuple[tuple[Term, ...], ...] = ()
    """For each volume, the terms of which a node has to satisfy one."""

    def exclusion(self, node: Node) -> str | None:
        """For a node whose labels are right."""
        if not node.ready:
            return "not ready"
        if node.cordoned:
            return "cordoned"
        for taint in node.taints:
            if taint.effect != "PreferNoSchedule" and not any(t.tolerates(taint) for t in self.tolerations):
                return f"with the untolerated taint {taint}"
        return None


class NodeSize(NamedTuple):
    gpus: int
    memory: int
    cpu: float


@dataclass(frozen=True)
class Selection:
    """The nodes of a pool that satisfy some constraints."""

    names: frozenset[str]
    sizes: tuple[tuple[NodeSize, int], ...]
    """Each size and how many nodes have it, largest first."""
    excluded: Counter[str]

    def exclusions(self) -> str:
        return ", ".join(f"{nodes:,} {why}" for why, nodes in sorted(self.excluded.items())[:4])


class Pool:
    def __init__(self, kind: Kind) -> None:
        self.kind = kind
        name = kind.declared or (kind.gpu.name if kind.gpu else "cpu")
        self.id = f"{name.lower()}-{hashlib.sha256(repr(kind).encode()).hexdigest()[:6]}"
        self.nodes: dict[str, Node] = {}
        self._gpus: dict[str, int] = {}
        self._widths: Counter[int] = Counter()
        self._names_by_free_gpus: defaultdict[int, set[str]] = defaultdict(set)
        self._selections: dict[Constraints, Selection] = {}
        self._names_by_label: dict[str, defaultdict[str | None, list[str]]] = {}

    def add(self, node: Node, used: int) -> None:
        self.nodes[node.name] = node
        self._gpus[node.name] = node.offers[self.kind]
        self._widths[self._gpus[node.name]] += 1
        self.set_used(node.name, used)
        self._selections.clear()
        self._names_by_label.clear()

    def remove(self, name: str) -> None:
        del self.nodes[name]
        self._widths -= {self._gpus.pop(name): 1}
        self._forget_free_gpus(name)
        self._selections.clear()
        self._names_by_label.clear()

    def set_used(self, name: str, used: int) -> None:
        self._forget_free_gpus(name)
        self._names_by_free_gpus[max(0, self._gpus[name] - used)].add(name)

    def _forget_free_gpus(self, name: str) -> None:
        for names in self._names_by_free_gpus.values():
            names.discard(name)

    def select(self, constraints: Constraints) -> Selection:
        if constraints not in self._selections:
            if len(self._selections) >= _MAX_CACHED_SELECTIONS:
                del self._selections[next(iter(self._selections))]
            self._selections[constraints] = self._select(constraints)
        return self._selections[constraints]

    def _select(self, constraints: Constraints) -> Selection:
        selected = reachable = self._satisfying(constraints.selector)
        for terms in constraints.volumes:
            reachable = reachable & set().union(*(self._satisfying(term) for term in terms if term))
        verdicts = {name: constraints.exclusion(self.nodes[name]) for name in reachable}
        excluded = Counter(filter(None, verdicts.values()))
        excluded["outside pod.nodeSelector"] = len(self.nodes) - len(selected)
        excluded["out of reach of the job's volumes"] = len(selected) - len(reachable)
        names = frozenset(name for name, why in verdicts.items() if why is None)
        sizes = Counter(NodeSize(self._gpus[name], self.nodes[name].memory, self.nodes[name].cpu) for name in names)
        return Selection(names, tuple(sorted(sizes.items(), reverse=True)), +excluded)

    def _satisfying(self, term: Term) -> Set[str]:
        """Through an index, since each job with a node-local volume brings a term of its own."""
        if not term:
            return self.nodes.keys()
        names: Iterable[str] = self.nodes
        if listed := next((requirement for requirement in term if requirement.operator == "In"), None):
            names = (name for value in listed.values for name in self._index(listed.key).get(value, ()))
        return {name for name in names if satisfies(name, self.nodes[name].labels, term)}

    def _index(self, key: str) -> Mapping[str | None, list[str]]:
        if key not in self._names_by_label:
            index = self._names_by_label[key] = defaultdict(list)
            for name, node in self.nodes.items():
                index[name if key == NAME_FIELD else node.labels.get(key)].append(name)
        return self._names_by_label[key]

    def free_gpus(self, selection: Selection) -> dict[int, int]:
        """For each number of free GPUs, how many of the selected nodes have that many."""
        whole = len(selection.names) == len(self.nodes)
        by_free = self._names_by_free_gpus.items()
        return {free: len(names if whole else names & selection.names) for free, names in by_free if free}

    @property
    def gpus(self) -> int:
        return sum(width * nodes for width, nodes in self._widths.items())

    def __str__(self) -> str:
        nodes = count(len(self.nodes), "node")
        if self.kind.gpu is None:
            return nodes
        fewest, most = min(self._widths), max(self._widths)
        width = str(most) if fewest == most else f"{fewest} to {most}"
        origin = f"declared pool {self.kind.declared}, up to " if self.kind.declared else ""
        return f"{origin}{nodes} with {width} x {self.kind.gpu}"
