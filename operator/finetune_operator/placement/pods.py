"""What a plan asks of its pods: affinity, tolerations, runtime class, and host CPU and memory."""

from finetune_api.plan import GpuToleration, NodeRequirement, PodPlacement
from finetune_operator.placement.fitting import Fit
from finetune_operator.placement.fleet import Fleet
from finetune_operator.placement.nodes import Kind
from finetune_operator.placement.pools import NodeSize, Pool, Selection
from finetune_operator.placement.quantities import GIB, MIB, gib
from finetune_operator.placement.settings import Settings
from finetune_operator.placement.shapes import PROCESS_MEMORY, cpu_budget

_GPU_TAINTS = {
    vendor: (
        GpuToleration(key=f"{vendor}.com/gpu", operator="Exists", effect="NoSchedule"),
        GpuToleration(key="sku", value="gpu", effect="NoSchedule"),  # AKS's convention
    )
    for vendor in ("nvidia", "amd")
}
_CORES_A_RANK = 4
_MAX_CPU_SHARE = 0.4
"""Only a request: a trainer uses idle cores too, and a modest one does not keep it off a busy node."""
_MAX_MEMORY_SHARE = 0.85
_GPU_PROCESS_MEMORY = 3 * GIB
_EXPORT_MEMORY = 5 * GIB
"""Rank 0 gathers the export one file at a time."""


def gpu_tolerations(kind: Kind, settings: Settings) -> tuple[GpuToleration, ...]:
    return _GPU_TAINTS[kind.gpu.vendor] + settings.vendor(kind.gpu.vendor).tolerations if kind.gpu else ()


def pinned_to(pool: Pool, fleet: Fleet) -> PodPlacement:
    requirements = [
        NodeRequirement.model_validate({"key": pin.key, "operator": pin.operator, "values": pin.values or None})
        for pin in fleet.pins(pool)
    ]
    return PodPlacement(match_expressions=requirements, tolerations=list(gpu_tolerations(pool.kind, fleet.settings)))


def trainer_placement(pool: Pool, selection: Selection, fitted: Fit, fleet: Fleet) -> tuple[PodPlacement, list[str]]:
    """The placement, and a warning if the nodes have less host memory than the job is likely to use."""
    ranks = fitted.sizing.shape.per_node
    wanted = ranks * _host_memory(fitted) + min(_EXPORT_MEMORY, 4 * fitted.workload.model.parameters)
    sizes = [size for size, _ in selection.sizes if _can_host(size, fitted)]
    cores = [size.cpu * _MAX_CPU_SHARE * _share(size, fitted) for size in sizes if size.cpu]
    memory = min([wanted, *(size.memory * _MAX_MEMORY_SHARE for size in sizes if size.memory)])
    runtime_class = fleet.settings.vendor(fitted.gpu.vendor).runtime_class_name if fitted.gpu else None
    placement = pinned_to(pool, fleet).model_copy(
        update={
            "runtime_class_name": runtime_class or None,
            "cpu": f"{max(1, int(10 * min([_CORES_A_RANK * ranks, *cores]))) * 100}m",
            "memory": f"{int(memory // MIB)}Mi",
        }
    )
    short = f"host memory: each pod may use {gib(wanted)}, but some of these nodes can give only {gib(memory)}"
    return placement, [short] if memory < wanted else []


def _can_host(size: NodeSize, fitted: Fit) -> bool:
    shape = fitted.sizing.shape
    return size.gpus >= shape.per_node if fitted.gpu else cpu_budget(size.memory, shape.per_node) >= shape.budget


def _share(size: NodeSize, fitted: Fit) -> float:
    return fitted.sizing.shape.per_node / size.gpus if fitted.gpu else 1


def _host_memory(fitted: Fit) -> int:
    """A checkpoint is written from a host copy of the rank's trained weights and AdamW moments."""
    workload, sizing = fitted.workload, fitted.sizing
    staged = 12 * workload.trainable // sizing.layout.shard_size
    if fitted.gpu:
        return _GPU_PROCESS_MEMORY + staged
    return PROCESS_MEMORY + sizing.estimate.total + staged
