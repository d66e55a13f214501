"""Lists the ways to spread a job's ranks over a pool's nodes, by the fewest GPUs and then the fewest nodes."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice, repeat
from typing import NamedTuple

from finetune_operator.placement.labels import Gpu
from finetune_operator.placement.pools import NodeSize
from finetune_operator.placement.quantities import GIB

ASSUMED_GPU_MEMORY = 15 * GIB
PROCESS_MEMORY = GIB
"""The host memory that torch and transformers take before the first tensor is allocated."""
_DRIVER_MEMORY = GIB
"""The GPU memory for the CUDA context, the libraries' workspaces and the communication buffers."""
_USABLE_FRACTION = 0.87
"""The fraction of memory that a plan may fill. The rest allows for estimation error and allocator fragmentation."""
_MAX_AUTO_RANKS = 1024
_MAX_AUTO_CPU_NODES = 64

NodeSizes = tuple[tuple[NodeSize, int], ...]


class Allocation(NamedTuple):
    """A number of nodes, and of ranks on each."""

    nodes: int
    per_node: int
    budget: float
    """The bytes that each rank's tensors may take."""
    node_gpus: int | None = None
    """The number of GPUs on such a node, if the planner chose the count.

    The size of a context-parallel group inside a node must divide it.
    """

    @property
    def ranks(self) -> int:
        return self.nodes * self.per_node

    @property
    def capacity(self) -> float:
        """The bytes that a rank really has, which is the budget plus the safety margin."""
        return self.budget / _USABLE_FRACTION


def gpu_budget(gpu: Gpu) -> float:
    memory = gpu.memory or ASSUMED_GPU_MEMORY
    return max(0, memory - _DRIVER_MEMORY) * _USABLE_FRACTION


def cpu_budget(memory: int, processes: int) -> float:
    """Returns the bytes that each CPU process's tensors may take. A `memory` of 0 means unknown, and sets no limit."""
    if not memory:
        return math.inf
    return max(0, memory / processes - PROCESS_MEMORY) * _USABLE_FRACTION


@lru_cache(maxsize=256)
def gpu_allocations(
    gpu: Gpu, sizes: NodeSizes, gpus: int | None, nodes: int | None, multiple: int
) -> tuple[Allocation, ...]:
    """Returns the possible allocations on GPU nodes of these sizes, smallest first.

    `gpus` and `nodes` are None where the spec leaves them open. The number of ranks is a multiple of `multiple`.
    """
    # The nodes come largest first, so the entry at index n - 1 is the most that each of n nodes can give.
    gpus_by_node = [1] if gpu.sharing else [size.gpus for size in _each_node(sizes)]
    budget = gpu_budget(gpu)
    node_counts = [(used, most) for used, most in enumerate(gpus_by_node, start=1) if nodes in (None, used)]
    if gpus is not None:
        even = (used for used, most in node_counts if gpus % used == 0 and gpus // used <= most)
        return tuple(Allocation(used, gpus // used, budget) for used in islice(even, 1))
    allocations: list[Allocation] = []
    for used, node_gpus in node_counts:
        ranks_so_far = allocations[-1].ranks if allocations else 0
        if ranks_so_far >= _MAX_AUTO_RANKS:
            break
        # Pods on several nodes take them whole, since the rest of such a node is of little use to another job.
        counts = range(1, node_gpus + 1) if used == 1 else [node_gpus]
        if nodes and used * node_gpus % multiple:
            counts = range(1, node_gpus)  # Whole nodes would not give a multiple of the spec's context-parallel degree.
        for per_node in counts:
            # Use one more node only if that gives more ranks than fewer nodes can.
            if used * per_node > ranks_so_far and used * per_node % multiple == 0:
                allocations.append(Allocation(used, per_node, budget, node_gpus))
    return tuple(allocations)


@lru_cache(maxsize=256)
def cpu_allocations(sizes: NodeSizes, nodes: int | None, multiple: int) -> tuple[Allocation, ...]:
    """Returns the possible allocations on CPU nodes.

    Each node runs one process, unless context parallelism asks for more ranks than there are nodes.
    """
    by_memory = tuple(sorted(sizes, key=lambda entry: entry[0].memory, reverse=True))
    largest_nodes = islice(_each_node(by_memory), nodes or _MAX_AUTO_CPU_NODES)
    allocations = []
    for used, size in enumerate(largest_nodes, start=1):
        if nodes in (None, used):
            processes = multiple // math.gcd(multiple, used)
            allocations.append(Allocation(used, processes, cpu_budget(size.memory, processes)))
    return tuple(allocations)


def _each_node(sizes: NodeSizes) -> Iterator[NodeSize]:
    for size, nodes in sizes:
        yield from repeat(size, nodes)
