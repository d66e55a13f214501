"""Sizes a job for each candidate, and puts the options in order."""

from dataclasses import dataclass, replace
from enum import IntEnum

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_operator.placement.allocations import Allocation
from finetune_operator.placement.candidates import Candidate, Limits, in_each_domain, refusal
from finetune_operator.placement.disk import SCRATCH, disk_with_vllm
from finetune_operator.placement.fitting import SizedJob, fit
from finetune_operator.placement.fleet import Fleet
from finetune_operator.placement.numerics import choose_numerics
from finetune_operator.placement.pools import Pool
from finetune_operator.placement.quantities import gib
from finetune_operator.placement.request import SizingRequest


class Availability(IntEnum):
    NOW = 0
    AFTER_SCALING_UP = 1
    FULL = 2


@dataclass(frozen=True)
class PoolOption:
    """A part of a pool in which the job fits."""

    candidate: Candidate
    job: SizedJob
    availability: Availability

    @property
    def allocation(self) -> Allocation:
        return self.job.sizing.allocation

    @property
    def over_tcp(self) -> bool:
        domain = self.candidate.domain
        return self.allocation.nodes > 1 and not (domain and domain.is_fast)

    @property
    def shards_over_tcp(self) -> bool:
        layout = self.job.sizing.layout
        group_size = max(layout.shard_size, layout.context_parallel)
        return self.job.gpu is not None and self.over_tcp and group_size > self.allocation.per_node

    def __str__(self) -> str:
        busy = " (busy)" if self.availability == Availability.FULL else ""
        return f"{self.allocation.ranks} x {self.job.gpu}{busy}"


def options_in(candidate: Candidate, request: SizingRequest, fleet: Fleet, limits: Limits) -> list[PoolOption]:
    """Returns the ways to run the job on a candidate, or raises JobError if it does not fit.

    A job on several GPU nodes has one option for each domain.
    """

    def option(part: Candidate, job: SizedJob) -> PoolOption:
        return PoolOption(part, job, availability(part, job.sizing.allocation, fleet))

    gpu = candidate.pool.kind.gpu
    request = replace(request, vllm_obstacle=_vllm_obstacle(candidate.pool, request, fleet, limits))
    job = fit(request, gpu, candidate.allocations)
    if limits.single_node_claim and job.sizing.allocation.nodes > 1:
        one_node = tuple(allocation for allocation in candidate.allocations if allocation.nodes == 1)
        return [option(candidate, _fit_if_possible(request, candidate, one_node) or job)]
    if gpu is None or job.sizing.allocation.nodes == 1:
        return [option(candidate, job)]
    options = []
    for part in in_each_domain(candidate, request.spec, fleet, limits.queue):
        if sized := _fit_if_possible(request, part, part.allocations):
            options.append(option(part, sized))
    if not options:
        labels = " and ".join(fleet.settings.gpus.domain_labels)
        raise refusal(f"too few in one zone or NVLink domain (by the labels {labels})", "spec.resources")
    return options


def _vllm_obstacle(pool: Pool, request: SizingRequest, fleet: Fleet, limits: Limits) -> str | None:
    spec, kind = request.spec, pool.kind
    if not (kind.gpu and spec.training.answers_per_prompt):
        return None
    if not (spec.pod.image or fleet.settings.images.with_vllm(kind.image)):
        return f"the chart's images.{kind.image}Vllm is empty"
    precision = choose_numerics(spec.runtime, request.model, kind.gpu).precision
    if pool.lacks_disk(disk := disk_with_vllm(limits.disk, spec, request.model, precision)):
        return f"it needs {gib(disk)} of disk, which some of these nodes lack, or a volume at {SCRATCH}"
    return None


def _fit_if_possible(
    request: SizingRequest, candidate: Candidate, allocations: tuple[Allocation, ...]
) -> SizedJob | None:
    if not allocations:
        return None
    network = candidate.domain.network_kind if candidate.domain else "rdma"
    try:
        return fit(request, candidate.pool.kind.gpu, allocations, network)
    except JobError as error:
        if error.reason in (Reason.DOES_NOT_FIT, Reason.GPU_OUT_OF_MEMORY):
            return None
        raise


def availability(candidate: Candidate, allocation: Allocation, fleet: Fleet) -> Availability:
    pool = candidate.pool
    if pool.kind.gpu:
        domain = candidate.domain.name if candidate.domain else None
        quota = candidate.flavor.quota_for(pool.kind) if candidate.flavor else None
        has_quota = quota is None or allocation.ranks <= quota.free
        if not (has_quota and fleet.has_room(pool, candidate.selection, allocation.nodes, allocation.per_node, domain)):
            return Availability.FULL
    return Availability.AFTER_SCALING_UP if pool.kind.declared else Availability.NOW


def option_sort_key(option: PoolOption) -> tuple[float, ...]:
    """Returns a sort key that puts the best option first."""
    gpu, (allocation, layout, _) = option.job.gpu, option.job.sizing
    lacks_margin = not option.job.sizing.has_margin
    if gpu is None:
        return lacks_margin, allocation.nodes, -len(option.candidate.selection.names)
    shared_or_unidentified = bool(gpu.sharing) or not (gpu.memory and gpu.architecture)
    quota = option.candidate.flavor.quota_for(option.candidate.pool.kind) if option.candidate.flavor else None
    must_borrow = quota is not None and allocation.ranks > quota.nominal
    return (
        lacks_margin,
        option.shards_over_tcp,
        option.availability,
        must_borrow,
        option.candidate.preference,
        shared_or_unidentified,
        option.over_tcp,
        layout.context_parallel > 1,
        allocation.ranks,
        allocation.nodes,
        option.job.why_no_vllm is not None,
        -(gpu.tflops or 0),
        allocation.budget,
    )
