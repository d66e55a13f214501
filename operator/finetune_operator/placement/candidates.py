"""Finds the pools that a job's spec allows, before the job is sized, and records why it rules out the others."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from finetune_api.errors import JobError
from finetune_api.facts import ModelFacts
from finetune_api.reasons import Reason
from finetune_api.spec.hardware import ResourcesSpec
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.pod import PodSpec
from finetune_operator.placement.allocations import Allocation, NodeSizes, cpu_allocations, gpu_allocations
from finetune_operator.placement.catalogue import words
from finetune_operator.placement.domains import Domain, split_into_domains
from finetune_operator.placement.expert_parallel import refuse_impossible_degree
from finetune_operator.placement.fitting import memory_advice
from finetune_operator.placement.flavors import flavors_for, node_labels_of
from finetune_operator.placement.fleet import Fleet
from finetune_operator.placement.labels import Gpu
from finetune_operator.placement.numerics import choose_numerics, refuse_impossible_attention
from finetune_operator.placement.pools import NodeConstraints, NodeSelection, Pool
from finetune_operator.placement.quantities import count
from finetune_operator.placement.queues import Flavor, Queue
from finetune_operator.placement.selectors import parse_term, term_for_labels
from finetune_operator.placement.taints import gpu_tolerations

VolumeTerms = Sequence[Sequence[Mapping[str, Any]]]
"""For each bound volume with node affinity, its nodeSelectorTerms."""

_MAX_POOLS_NAMED = 6
_NO_GPUS = (
    "no GPUs; set resources.gpus to 0 to train on CPU, or declare a pool that scales up from zero in the chart's "
    "gpus.pools."
)


@dataclass(frozen=True)
class Limits:
    """What narrows a job's choice of nodes, besides its spec."""

    volumes: VolumeTerms = ()
    single_node_claim: str | None = None
    queue: Queue | None = None
    avoided_nodes: tuple[str, ...] = ()
    disk: int = 0


@dataclass(frozen=True)
class Candidate:
    pool: Pool
    selection: NodeSelection
    allocations: tuple[Allocation, ...]
    preference: int
    """The index of the pool's GPU in `resources.gpuModels`. Lower is better."""
    flavor: Flavor | None = None
    domain: Domain | None = None


@dataclass
class PoolSurvey:
    spec: FineTuneJobSpec
    candidates: list[Candidate] = field(default_factory=list)
    refusals: list[tuple[Pool, JobError]] = field(default_factory=list)
    suitable: dict[Pool, int] = field(default_factory=dict)
    """The pools whose hardware the spec allows, whatever the state of their nodes, each with its preference."""

    def no_match(self, reason: Reason = Reason.NO_MATCHING_NODES) -> JobError:
        """Returns the error that says what was asked for and what exists.

        Pools that failed only at sizing come first.
        """
        refusals = sorted(self.refusals, key=lambda refusal: refusal[1].reason == Reason.NO_MATCHING_NODES)
        found = [f"{pool}: {error.message}." for pool, error in refusals[:_MAX_POOLS_NAMED]]
        if len(refusals) > _MAX_POOLS_NAMED:
            found.append(f"And {count(len(refusals) - _MAX_POOLS_NAMED, 'other pool')}.")
        if any(error.reason == Reason.DOES_NOT_FIT for _, error in refusals):
            found.append(f"To make it fit, {memory_advice(self.spec)}.")
        if not found:
            found.append("no nodes." if self.spec.resources.gpus == 0 else _NO_GPUS)
        message = f"Asked for {_describe_request(self.spec.resources)}. The cluster has {' '.join(found)}"
        spec_field = refusals[0][1].field if refusals else "spec.resources.gpus"
        return JobError(reason, message, spec_field)


def survey(
    spec: FineTuneJobSpec, model: ModelFacts | None, fleet: Fleet, limits: Limits, teacher: ModelFacts | None = None
) -> PoolSurvey:
    """Sorts the pools into candidates and refusals. Raises JobError for a spec that no cluster could serve."""
    resources = spec.resources
    refuse_impossible_degree(spec, model)
    for name, degree in spec.runtime.fixed_degrees.items():
        if resources.gpus != "auto" and resources.gpus % degree:
            message = f"{degree} does not divide resources.gpus ({resources.gpus})"
            raise JobError(Reason.INVALID_SPEC, message, f"spec.runtime.{name}")
    on_cpu = resources.gpus == 0
    refuse_impossible_attention(spec.runtime, model, "cpu" if on_cpu else resources.vendor, teacher)
    result = PoolSurvey(spec)
    for pool in fleet.pools:
        is_cpu_pool = pool.kind.gpu is None
        if is_cpu_pool == on_cpu:
            try:
                preference = result.suitable[pool] = _check_hardware(pool, spec, fleet)
                result.candidates += _candidates(pool, preference, spec, fleet, limits)
            except JobError as error:
                result.refusals.append((pool, error))
    return result


def _check_hardware(pool: Pool, spec: FineTuneJobSpec, fleet: Fleet) -> int:
    """Returns the pool's preference, or raises JobError if the job cannot use its kind of node."""
    resources, gpu = spec.resources, pool.kind.gpu
    if gpu and resources.vendor not in ("any", gpu.vendor):
        raise refusal(f"not {resources.vendor}", "spec.resources.vendor")
    preference = _preference(gpu, resources.gpu_models, fleet) if gpu and resources.gpu_models else 0
    if pool.kind.unusable:
        raise refusal(pool.kind.unusable, "spec.resources")
    # The planner cannot know what a job's own image was built for.
    if pool.kind.unsuitable and not spec.pod.image:
        raise refusal(pool.kind.unsuitable, "spec.pod.image")
    # This raises if the pool's GPU cannot run the precision or kernel that the spec names.
    choose_numerics(spec.runtime, None, gpu)
    return preference


def _candidates(pool: Pool, preference: int, spec: FineTuneJobSpec, fleet: Fleet, limits: Limits) -> list[Candidate]:
    """Returns one candidate for each usable flavor of the job's queue, or a single candidate if it has no queue."""
    constraints = constraints_of(pool, spec.pod, fleet, limits)
    if limits.queue is None:
        return [_candidate(pool, preference, spec, constraints, None)]
    candidates = []
    error = refusal(f"the queue {limits.queue.name} has no quota for them", "spec.resources")
    for flavor in flavors_for(pool, limits.queue, spec.pod, constraints.tolerations):
        tolerations = (*constraints.tolerations, *flavor.tolerations)
        in_flavor = replace(constraints, flavor=node_labels_of(flavor, pool), tolerations=tolerations)
        try:
            candidates.append(_candidate(pool, preference, spec, in_flavor, flavor))
        except JobError as flavor_error:
            error = flavor_error
    if not candidates:
        raise error
    return candidates


def _candidate(
    pool: Pool, preference: int, spec: FineTuneJobSpec, constraints: NodeConstraints, flavor: Flavor | None
) -> Candidate:
    gpu, selection = pool.kind.gpu, pool.select(constraints)
    if not selection.names:
        raise refusal(selection.exclusions(), "spec.pod")
    allocations = allocations_on(gpu, selection.sizes, spec)
    if not allocations:
        why = "a job is never spread over several shared GPUs" if gpu and gpu.sharing else "too few"
        if (degrees := spec.runtime.fixed_degrees) and spec.resources.gpus == "auto":
            why += " for " + " and ".join(f"{name} {degree}" for name, degree in degrees.items())
        if selection.excluded:
            why += f" ({selection.exclusions()})"
        raise refusal(why, "spec.resources")
    if gpu and flavor and (quota := flavor.quota_for(pool.kind)):
        allocations = tuple(allocation for allocation in allocations if allocation.ranks <= quota.limit)
        if not allocations:
            raise refusal(f"the queue's quota in the flavor {flavor.name} is {quota.limit:g}", "spec.resources.gpus")
    return Candidate(pool, selection, allocations, preference, flavor)


def allocations_on(gpu: Gpu | None, sizes: NodeSizes, spec: FineTuneJobSpec) -> tuple[Allocation, ...]:
    resources = spec.resources
    multiple = math.lcm(*spec.runtime.fixed_degrees.values())
    if gpu is None:
        return cpu_allocations(sizes, resources.nodes, multiple)
    total = None if resources.gpus == "auto" else resources.gpus
    allocations = gpu_allocations(gpu, sizes, total, resources.nodes, multiple)
    if resources.max_gpus:
        return tuple(allocation for allocation in allocations if allocation.ranks <= resources.max_gpus)
    return allocations


def in_each_domain(candidate: Candidate, spec: FineTuneJobSpec, fleet: Fleet, queue: Queue | None) -> list[Candidate]:
    """Splits the candidate into one for each zone or NVLink domain that is large enough for the spec."""
    pool, most_ranks = candidate.pool, candidate.allocations[-1].ranks
    parts = []
    for domain in split_into_domains(pool, candidate.selection, fleet.settings.gpus.domain_labels):
        if uncovered := _uncovered_devices(domain, queue):
            domain = domain._replace(network=None, uncovered=uncovered)
        possible = allocations_on(pool.kind.gpu, domain.selection.sizes, spec)
        if allocations := tuple(allocation for allocation in possible if allocation.ranks <= most_ranks):
            parts.append(replace(candidate, selection=domain.selection, allocations=allocations, domain=domain))
    return parts


def _uncovered_devices(domain: Domain, queue: Queue | None) -> tuple[str, ...]:
    """Returns the network devices that the queue has no quota for, so that Kueue would never admit a request for them.

    A network with an entry in gpus.networks is assumed to have been set up by the administrator.
    """
    if queue is None or domain.network is None or domain.network.name:
        return ()
    return tuple(name for name, _ in domain.network.devices if not queue.covers(name))


def refusal(why: str, field: str) -> JobError:
    return JobError(Reason.NO_MATCHING_NODES, why, field)


def _preference(gpu: Gpu, wanted: list[str], fleet: Fleet) -> int:
    for index, name in enumerate(wanted):
        if words(name) == words(gpu.name):
            return index
        # A longer name, such as A100-80GB, also asks for that variant's memory.
        model = fleet.settings.catalogue.by_name(name, gpu.vendor)
        if model and model.name == gpu.name and (gpu.memory or 0) >= 0.95 * model.memory:
            return index
    raise refusal("not in resources.gpuModels", "spec.resources.gpuModels")


def constraints_of(pool: Pool, pod: PodSpec, fleet: Fleet, limits: Limits) -> NodeConstraints:
    return NodeConstraints(
        selector=term_for_labels(pod.node_selector),
        tolerations=(*pod.tolerations, *gpu_tolerations(pool.kind, fleet.settings)),
        volumes=tuple(tuple(map(parse_term, terms)) for terms in limits.volumes),
        avoided=limits.avoided_nodes,
        disk=limits.disk if pool.lacks_disk(limits.disk) else 0,
    )


def _describe_request(resources: ResourcesSpec) -> str:
    nodes = f" on {count(resources.nodes, 'node')}" if resources.nodes else ""
    if resources.gpus == 0:
        return f"CPU{nodes}"
    kind = "GPU" if resources.vendor == "any" else f"{resources.vendor} GPU"
    models = f" ({' or '.join(resources.gpu_models)})" if resources.gpu_models else ""
    amount = f"the fewest {kind}s that fit" if resources.gpus == "auto" else count(resources.gpus, kind)
    most = f", up to {resources.max_gpus}" if resources.max_gpus else ""
    return f"{amount}{models}{most}{nodes}"
