"""What a plan asks of its pods: affinity, tolerations, runtime class, and host CPU and memory."""

from finetune_api.plan import GpuToleration, NodeRequirement, PodPlacement
from finetune_operator.placement.allocations import PROCESS_MEMORY, cpu_budget
from finetune_operator.placement.fitting import SizedJob
from finetune_operator.placement.fleet import Fleet
from finetune_operator.placement.nodes import PoolKind
from finetune_operator.placement.pools import NodeSelection, NodeSize, Pool
from finetune_operator.placement.quantities import GIB, MIB, gib
from finetune_operator.placement.settings import PlacementSettings

_GPU_TAINTS = {
    vendor: (
        GpuToleration(key=f"{vendor}.com/gpu", operator="Exists", effect="NoSchedule"),
        GpuToleration(key="sku", value="gpu", effect="NoSchedule"),  # AKS's convention
    )
    for vendor in ("nvidia", "amd")
}
_CORES_PER_RANK = 4
_MAX_CPU_SHARE = 0.4
"""The request is kept small so that the pod fits a busy node. It is no limit, so the trainer uses idle cores too."""
_MAX_MEMORY_SHARE = 0.85
_GPU_PROCESS_MEMORY = 3 * GIB
_EXPORT_MEMORY = 5 * GIB
"""Rank 0 gathers the export one file at a time."""


def gpu_tolerations(kind: PoolKind, settings: PlacementSettings) -> tuple[GpuToleration, ...]:
    if kind.gpu is None:
        return ()
    return _GPU_TAINTS[kind.gpu.vendor] + settings.vendor(kind.gpu.vendor).tolerations


def pinned_to(pool: Pool, fleet: Fleet) -> PodPlacement:
    requirements = [
        NodeRequirement.model_validate({"key": pin.key, "operator": pin.operator, "values": pin.values or None})
        for pin in fleet.pins(pool)
    ]
    return PodPlacement(match_expressions=requirements, tolerations=list(gpu_tolerations(pool.kind, fleet.settings)))


def trainer_placement(
    pool: Pool, selection: NodeSelection, job: SizedJob, fleet: Fleet
) -> tuple[PodPlacement, list[str]]:
    """The placement, and a warning if the nodes have less host memory than the job is likely to use."""
    ranks = job.sizing.allocation.per_node
    export_memory = min(_EXPORT_MEMORY, 4 * job.workload.model.parameters)
    wanted = ranks * _host_memory(job) + export_memory
    sizes = [size for size, _ in selection.sizes if _can_host(size, job)]
    core_limits = [size.cpu * _MAX_CPU_SHARE * _share_of_node(size, job) for size in sizes if size.cpu]
    memory_limits = [size.memory * _MAX_MEMORY_SHARE for size in sizes if size.memory]
    cores = min([_CORES_PER_RANK * ranks, *core_limits])
    memory = min([wanted, *memory_limits])
    tenths_of_a_core = max(1, int(10 * cores))
    runtime_class = fleet.settings.vendor(job.gpu.vendor).runtime_class_name if job.gpu else None
    placement = pinned_to(pool, fleet).model_copy(
        update={
            "runtime_class_name": runtime_class or None,
            "cpu": f"{tenths_of_a_core * 100}m",
            "memory": f"{int(memory // MIB)}Mi",
        }
    )
    if memory >= wanted:
        return placement, []
    warning = f"host memory: each pod may use {gib(wanted)}, but some of these nodes can give only {gib(memory)}"
    return placement, [warning]


def _can_host(size: NodeSize, job: SizedJob) -> bool:
    allocation = job.sizing.allocation
    if job.gpu:
        return size.gpus >= allocation.per_node
    return cpu_budget(size.memory, allocation.per_node) >= allocation.budget


def _share_of_node(size: NodeSize, job: SizedJob) -> float:
    return job.sizing.allocation.per_node / size.gpus if job.gpu else 1


def _host_memory(job: SizedJob) -> int:
    """Checkpoints are written from one host copy of the rank's share, which every save reuses, even the only one."""
    host_copy = job.workload.checkpoint_bytes // job.sizing.layout.shard_size
    if job.gpu:
        return _GPU_PROCESS_MEMORY + host_copy
    return PROCESS_MEMORY + job.sizing.estimate.total + host_copy
