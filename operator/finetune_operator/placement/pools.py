"""A pool of nodes with the same GPU, and the part of it that one job may use."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import NamedTuple

from finetune_api.plan import GpuToleration
from finetune_api.spec.pod import Toleration
from finetune_operator.placement.nodes import Node, PoolKind
from finetune_operator.placement.quantities import count, gib
from finetune_operator.placement.selectors import NAME_FIELD, Term, satisfies, untolerated

_MAX_CACHED_SELECTIONS = 32


@dataclass(frozen=True)
class NodeConstraints:
    """What limits the nodes that a job may use. It is hashable, so jobs with equal constraints share a selection."""

    selector: Term = ()
    tolerations: tuple[Toleration | GpuToleration, ...] = ()
    volumes: tuple[tuple[Term, ...], ...] = ()
    """For each volume, the terms of which a node has to satisfy one."""
    flavor: Term = ()
    avoided: tuple[str, ...] = ()
    disk: int = 0
    any_state: bool = False
    """Whether to include nodes that are down, cordoned or tainted, because such a state may be temporary."""

    def exclusion(self, node: Node) -> str | None:
        """Returns why the scheduler would avoid this node even if its labels match, or None."""
        if self.any_state:
            return None
        if not satisfies(node.name, node.labels, self.flavor):
            return "outside the queue's flavors"
        if not node.ready:
            return "not ready"
        if node.cordoned:
            return "cordoned"
        if taint := untolerated(node.taints, self.tolerations):
            return f"with the untolerated taint {taint}"
        if node.name in self.avoided:
            return "whose GPUs failed"
        if 0 < node.disk < self.disk:
            return (
                f"with less than the {gib(self.disk)} of disk that the job copies from S3 (or mount a volume at /tmp)"
            )
        return None


class NodeSize(NamedTuple):
    gpus: int
    memory: int
    cpu: float


@dataclass(frozen=True, eq=False)
class NodeSelection:
    """The nodes of a pool that satisfy some constraints. A change to the pool makes new selections."""

    names: frozenset[str]
    sizes: tuple[tuple[NodeSize, int], ...]
    """Each size and how many nodes have it, largest first."""
    excluded: Counter[str]
    """How many of the pool's other nodes were left out for each reason."""

    def exclusions(self) -> str:
        return ", ".join(f"{nodes:,} {why}" for why, nodes in sorted(self.excluded.items())[:4])


class Pool:
    def __init__(self, kind: PoolKind) -> None:
        self.kind = kind
        self.id = kind.pool_id
        self.nodes: dict[str, Node] = {}
        self._gpus: dict[str, int] = {}
        self._nodes_by_gpu_count: Counter[int] = Counter()
        self._nodes_by_disk: Counter[int] = Counter()
        self._names_by_free_gpus: defaultdict[int, set[str]] = defaultdict(set)
        self._selections: dict[NodeConstraints, NodeSelection] = {}
        self._names_by_label: dict[str, defaultdict[str | None, list[str]]] = {}

    def add(self, node: Node, used: int) -> None:
        self.nodes[node.name] = node
        self._gpus[node.name] = node.offers[self.kind]
        self._nodes_by_gpu_count[self._gpus[node.name]] += 1
        self._nodes_by_disk[node.disk] += 1
        self.set_used(node.name, used)
        self._selections.clear()
        self._names_by_label.clear()

    def remove(self, name: str) -> None:
        self._nodes_by_disk -= {self.nodes.pop(name).disk: 1}
        gpus = self._gpus.pop(name)
        self._nodes_by_gpu_count -= {gpus: 1}
        self._forget_free_gpus(name)
        self._selections.clear()
        self._names_by_label.clear()

    def set_used(self, name: str, used: int) -> None:
        self._forget_free_gpus(name)
        free = max(0, self._gpus[name] - used)
        self._names_by_free_gpus[free].add(name)

    def _forget_free_gpus(self, name: str) -> None:
        for names in self._names_by_free_gpus.values():
            names.discard(name)

    def select(self, constraints: NodeConstraints) -> NodeSelection:
        if constraints not in self._selections:
            if len(self._selections) >= _MAX_CACHED_SELECTIONS:
                oldest = next(iter(self._selections))
                del self._selections[oldest]
            self._selections[constraints] = self._select(constraints)
        return self._selections[constraints]

    def _select(self, constraints: NodeConstraints) -> NodeSelection:
        selected = reachable = self._satisfying(constraints.selector)
        for terms in constraints.volumes:
            # An empty nodeSelectorTerm matches no node.
            matches = (self._satisfying(term) for term in terms if term)
            reachable = reachable & set().union(*matches)
        reasons = {name: constraints.exclusion(self.nodes[name]) for name in reachable}
        excluded = Counter(filter(None, reasons.values()))
        excluded["outside pod.nodeSelector"] = len(self.nodes) - len(selected)
        excluded["out of reach of the job's volumes"] = len(selected) - len(reachable)
        names = frozenset(name for name, why in reasons.items() if why is None)
        # Unary plus drops the reasons that exclude no node.
        return self.selection_of(names, +excluded)

    def selection_of(self, names: frozenset[str], excluded: Counter[str]) -> NodeSelection:
        sizes = Counter(NodeSize(self._gpus[name], self.nodes[name].memory, self.nodes[name].cpu) for name in names)
        return NodeSelection(names, tuple(sorted(sizes.items(), reverse=True)), excluded)

    def names_with(self, key: str, value: str) -> list[str]:
        return self._index(key).get(value, [])

    def lacks_disk(self, size: int) -> bool:
        """Tells whether some node has less disk than `size`. If none has, the size does not affect the selection."""
        return any(0 < disk < size for disk in self._nodes_by_disk)

    def _satisfying(self, term: Term) -> Set[str]:
        """Returns the names of the nodes that match a term.

        It uses a label index, because each job with a node-local volume has its own term and misses the selection
        cache.
        """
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

    def free_gpus(self, selection: NodeSelection) -> dict[int, int]:
        """Maps each number of free GPUs to how many of the selected nodes have that many."""
        whole = len(selection.names) == len(self.nodes)
        by_free = self._names_by_free_gpus.items()
        return {free: len(names if whole else names & selection.names) for free, names in by_free if free}

    def free_by_node(self) -> Counter[str]:
        return Counter({name: free for free, names in self._names_by_free_gpus.items() if free for name in names})

    def nodes_with_room(self, selection: NodeSelection, gpus: int, released: Mapping[str, int]) -> int:
        """Counts the selected nodes on which that many GPUs are free once `released` more are, by node name."""
        roomy = sum(nodes for free, nodes in self.free_gpus(selection).items() if free >= gpus)
        for name in selection.names.intersection(released):
            free = next(free for free, names in self._names_by_free_gpus.items() if name in names)
            roomy += free < gpus <= min(free + released[name], self._gpus[name])
        return roomy

    @property
    def gpus(self) -> int:
        return sum(gpus * nodes for gpus, nodes in self._nodes_by_gpu_count.items())

    def __str__(self) -> str:
        nodes = count(len(self.nodes), "node")
        if self.kind.gpu is None:
            return nodes
        fewest, most = min(self._nodes_by_gpu_count), max(self._nodes_by_gpu_count)
        gpus = str(most) if fewest == most else f"{fewest} to {most}"
        origin = f"declared pool {self.kind.declared}, up to " if self.kind.declared else ""
        source = " through DRA" if self.kind.claim else ""
        return f"{origin}{nodes} with {gpus} x {self.kind.gpu}{source}"
