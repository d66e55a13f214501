"""What each trainer pod of a plan requests: host CPU, memory and disk, its GPUs' claim, and network devices."""

from finetune_api.plan import PodPlacement
from finetune_api.spec.pod import PodResources
from finetune_operator.placement import vllm
from finetune_operator.placement.allocations import PROCESS_MEMORY, cpu_budget
from finetune_operator.placement.candidates import Limits
from finetune_operator.placement.disk import DISK_RESOURCE, disk_with_vllm, may_request_disk
from finetune_operator.placement.fitting import SizedJob
from finetune_operator.placement.fleet import Fleet
from finetune_operator.placement.networks import network_resources
from finetune_operator.placement.options import PoolOption
from finetune_operator.placement.pools import NodeSize
from finetune_operator.placement.quantities import GIB, MIB, gib

_CORES_PER_RANK = 4
_MAX_CPU_FRACTION = 0.4
"""The most CPU to request, as a fraction of the cores that go with the pod's GPUs, or of all on a CPU node.

It is small so that the pod fits a busy node. The trainer runs one thread for each whole core that it requests.
"""
_MAX_MEMORY_FRACTION = 0.85
_GPU_PROCESS_MEMORY = 3 * GIB
_EXPORT_MEMORY = 5 * GIB
"""The host memory for the export, which rank 0 gathers one file at a time."""


def trainer_requests(option: PoolOption, fleet: Fleet, limits: Limits) -> tuple[PodPlacement, list[str]]:
    """Returns the pod's requests, and warnings where they fall short. The job's own requests replace planned ones."""
    job, claim = option.job, option.candidate.pool.kind.claim
    spec, ranks = job.request.spec, option.allocation.per_node
    export_memory = 0 if job.workload.only_evaluates else min(_EXPORT_MEMORY, 4 * job.workload.model.parameters)
    wanted = ranks * _host_memory(job) + export_memory
    sizes = [size for size, _ in option.candidate.selection.sizes if _can_host(size, job)]
    core_limits = [size.cpu * _MAX_CPU_FRACTION * _fraction_of_node(size, job) for size in sizes if size.cpu]
    memory_limits = [size.memory * _MAX_MEMORY_FRACTION for size in sizes if size.memory]
    cores = min([_CORES_PER_RANK * ranks, *core_limits])
    memory = min([wanted, *memory_limits])
    tenths_of_a_core = max(1, int(10 * cores))
    disk_bytes = limits.disk
    if job.vllm_bytes and job.gpu:
        disk_bytes = disk_with_vllm(limits.disk, spec, job.request.model, job.numerics.precision)
    disk = f"{disk_bytes // GIB}Gi" if disk_bytes and may_request_disk(spec, limits.queue) else None
    asked = spec.pod.resources
    requests = PodPlacement(
        cpu=_own_request(asked, "cpu") or f"{tenths_of_a_core * 100}m",
        memory=_own_request(asked, "memory") or f"{int(memory // MIB)}Mi",
        ephemeral_storage=_own_request(asked, DISK_RESOURCE) or disk,
        gpu_claim=claim.model_copy(update={"count": ranks}) if claim else None,
        network_resources=_network_resources(option, fleet),
    )
    warnings = []
    if memory < wanted:
        warnings.append(
            f"host memory: each pod may use {gib(wanted)}, but some of these nodes can give only {gib(memory)}"
        )
    if disk_bytes and requests.ephemeral_storage is None:
        warnings.append(
            f"disk: each pod uses {gib(disk_bytes)} without a request, as the queue does not cover {DISK_RESOURCE}"
        )
    return requests, warnings


def _own_request(asked: PodResources, name: str) -> str | None:
    """Returns the job's own request for a resource, or else its limit, which Kubernetes then uses as the request."""
    amount = asked.requests.get(name, asked.limits.get(name))
    return None if amount is None else str(amount)


def _network_resources(option: PoolOption, fleet: Fleet) -> dict[str, str] | None:
    domain = option.candidate.domain
    if domain is None or domain.network is None or option.allocation.nodes == 1:
        return None
    ranks = option.allocation.per_node
    node_gpus = min(size.gpus for size, _ in domain.selection.sizes if size.gpus >= ranks)
    planned = network_resources(domain.network, ranks, node_gpus, fleet.settings.gpus.networks)
    asked = option.job.request.spec.pod.resources
    return {name: _own_request(asked, name) or amount for name, amount in planned.items()} or None


def _can_host(size: NodeSize, job: SizedJob) -> bool:
    allocation = job.sizing.allocation
    if job.gpu:
        return size.gpus >= allocation.per_node
    return cpu_budget(size.memory, allocation.per_node) >= allocation.budget


def _fraction_of_node(size: NodeSize, job: SizedJob) -> float:
    return job.sizing.allocation.per_node / size.gpus if job.gpu else 1


def _host_memory(job: SizedJob) -> int:
    """Returns the host memory that one rank needs.

    Checkpoints are written from a host copy of the rank's shard. Every save reuses that copy, and a run that saves only
    once needs it too.
    """
    host_copy = job.workload.checkpoint_bytes // job.sizing.layout.shard_size
    graders = job.workload.reward_models.count if job.workload.reward_models else 0
    beside_tensors = host_copy + _decoded_images(job) + _vllm_host_memory(job)
    beside_tensors += graders * (_GPU_PROCESS_MEMORY if job.gpu else PROCESS_MEMORY)
    return beside_tensors + (_GPU_PROCESS_MEMORY if job.gpu else PROCESS_MEMORY + job.peak_memory)


def _vllm_host_memory(job: SizedJob) -> int:
    """A frozen base waits in host memory while vLLM sleeps. The CPU image has no vLLM, unless a job insists on it."""
    if job.vllm_bytes and job.gpu:
        return vllm.HOST_BYTES + (job.workload.base_bytes if job.workload.lora_rank else 0)
    insists = job.request.spec.runtime.sampler == "vllm"
    return vllm.HOST_BYTES + job.workload.base_bytes + job.vllm_bytes if job.vllm_bytes and insists else 0


def _decoded_images(job: SizedJob) -> int:
    """Returns the host memory for one rank's decoded images.

    A rank holds its pixels for this step and the next. Pinning them for a GPU makes a third copy.
    """
    request = job.request
    if request.data is None or request.images is None:
        return 0
    step_tokens = request.batch.most_tokens * request.batch.mean_length // request.longest
    image_tokens = step_tokens * request.images.tokens // max(1, request.data.tokens)
    data_ranks = job.sizing.allocation.ranks // job.sizing.layout.context_parallel
    return (3 if job.gpu else 2) * job.workload.pixel_bytes(image_tokens) // data_ranks
