"""The ways to lay a job's ranks over a pool's nodes, fewest GPUs first and then fewest nodes."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, islice, repeat

from finetune_operator.placement.labels import Gpu
from finetune_operator.placement.pools import NodeSize
from finetune_operator.placement.quantities import GIB
from finetune_operator.placement.sizing import MAX_AUTO_RANKS, Shape, divisors

ASSUMED_GPU_MEMORY = 15 * GIB
PROCESS_MEMORY = GIB
"""What torch and transformers take on the host before the first tensor."""
_DRIVER_MEMORY = GIB
"""The context, library workspaces and communication buffers."""
_USABLE_SHARE = 0.87
"""The estimate may be 15% low, and the allocator fragments."""
_MAX_AUTO_CPU_NODES = 64

Sizes = tuple[tuple[NodeSize, int], ...]


def gpu_budget(gpu: Gpu) -> float:
    return max(0, (gpu.memory or ASSUMED_GPU_MEMORY) - _DRIVER_MEMORY) * _USABLE_SHARE


def cpu_budget(memory: int, processes: int) -> float:
    return max(0, memory / processes - PROCESS_MEMORY) * _USABLE_SHARE if memory else math.inf


def largest_first(sizes: Sizes) -> Iterator[NodeSize]:
    return chain.from_iterable(repeat(size, nodes) for size, nodes in sizes)


@lru_cache(maxsize=256)
def gpu_shapes(gpu: Gpu, sizes: Sizes, gpus: int | None, nodes: int | None, multiple: int) -> tuple[Shape, ...]:
    """`gpus` and `nodes` are None where the spec leaves them open. The total is a multiple of `multiple`."""
    widths = [1] if gpu.sharing else [size.gpus for size in largest_first(sizes)]
    budget = gpu_budget(gpu)
    if gpus is not None:
        counts = (n for n in divisors(gpus) if nodes in (None, n) and n <= len(widths) and gpus // n <= widths[n - 1])
        return tuple(Shape(n, gpus // n, budget) for n in islice(counts, 1))
    shapes: list[Shape] = []
    for used, width in enumerate(widths, start=1):
        most = shapes[-1].ranks if shapes else 0
        if most >= MAX_AUTO_RANKS:
            break
        if nodes in (None, used):
            shapes += (Shape(used, n, budget) for n in range(most // used + 1, width + 1) if used * n % multiple == 0)
    return tuple(shapes)


@lru_cache(maxsize=256)
def cpu_shapes(sizes: Sizes, nodes: int | None, multiple: int) -> tuple[Shape, ...]:
    """One process a node, unless context parallelism asks for more ranks than there are nodes."""
    by_memory = tuple(sorted(sizes, key=lambda entry: -entry[0].memory))
    shapes = []
    for used, size in enumerate(islice(largest_first(by_memory), nodes or _MAX_AUTO_CPU_NODES), start=1):
        if nodes in (None, used):
            processes = multiple // math.gcd(multiple, used)
            shapes.append(Shape(used, processes, cpu_budget(size.memory, processes)))
    return tuple(shapes)
