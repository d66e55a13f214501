"""Chooses the pool for a job, and completes its plan."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from finetune_api.errors import JobError
from finetune_api.facts import ModelFacts, NamedModelFacts
from finetune_api.plan import Plan, PodPlacement
from finetune_api.spec.job import FineTuneJobSpec
from finetune_operator.placement.affinity import as_requirements, node_affinity, on_nodes, tolerations_for
from finetune_operator.placement.candidates import Candidate, Limits, PoolSurvey, VolumeTerms, survey
from finetune_operator.placement.disk import trainer_disk
from finetune_operator.placement.duration import estimate_duration, run_seconds
from finetune_operator.placement.explanations import choice_reasons, image_reason, network_reasons, slow_network_warning
from finetune_operator.placement.fleet import Fleet
from finetune_operator.placement.no_plan import storage_not_shared_error, why_no_plan, why_not_on_one_node
from finetune_operator.placement.options import Availability, PoolOption, availability, option_sort_key, options_in
from finetune_operator.placement.pods import trainer_requests
from finetune_operator.placement.queues import Queue
from finetune_operator.placement.request import SizingRequest
from finetune_operator.placement.saving import stop_seconds, with_storage


def plan_job(
    spec: FineTuneJobSpec,
    facts: NamedModelFacts | ModelFacts,
    fleet: Fleet,
    volumes: VolumeTerms = (),
    out_of_memory: int = 0,
    single_node_claim: str | None = None,
    queue: Queue | None = None,
    avoided_nodes: Sequence[str] = (),
) -> Plan:
    """Returns the best plan for the job, or raises JobError.

    NoMatchingNodes means that other nodes could run the job. Any other reason means that no nodes could.

    `out_of_memory` counts past failures, each of which lowers the memory limit. `single_node_claim` names a
    ReadWriteOnce claim of the job.
    """
    limits = Limits(volumes, single_node_claim, queue, tuple(avoided_nodes), trainer_disk(spec, facts))
    return _plan(_options(SizingRequest.of(spec, facts, out_of_memory), fleet, limits), fleet, limits)


def better_plan(
    current: Plan | None,
    spec: FineTuneJobSpec,
    facts: NamedModelFacts | ModelFacts,
    fleet: Fleet,
    limits: Limits | None = None,
    out_of_memory: int = 0,
) -> Plan | None:
    """Returns a plan that has room now in another pool or domain than the current plan, or None."""
    limits = replace(limits or Limits(), disk=trainer_disk(spec, facts))
    try:
        options = _options(SizingRequest.of(spec, facts, out_of_memory), fleet, limits)
    except JobError:
        return None
    # Waiting for a fast network is better than sharding over TCP.
    as_fast = [option for option in options if option.shards_over_tcp == options[0].shards_over_tcp]
    others = [
        option
        for option in as_fast
        if option.availability == Availability.NOW and not _is_same_placement(option, current)
    ]
    return _plan(others, fleet, limits) if others else None


def plan_among(
    is_usable: Callable[[PoolOption], bool],
    spec: FineTuneJobSpec,
    facts: NamedModelFacts | ModelFacts,
    fleet: Fleet,
    limits: Limits,
    out_of_memory: int,
) -> tuple[Plan, float] | None:
    """Returns the best plan that `is_usable` accepts, with the estimated seconds of the whole run, or None.

    The caller judges whether an option has room, because it knows of GPUs that are about to be released.
    """
    limits = replace(limits, disk=trainer_disk(spec, facts))
    try:
        options = _options(SizingRequest.of(spec, facts, out_of_memory), fleet, limits)
    except JobError:
        return None
    usable = [replace(option, availability=Availability.NOW) for option in options if is_usable(option)]
    usable.sort(key=option_sort_key)
    return (_plan(usable, fleet, limits), run_seconds(usable[0].job)[0]) if usable else None


def _is_same_placement(option: PoolOption, plan: Plan | None) -> bool:
    domain = option.candidate.domain
    same_domain = plan is None or plan.domain is None or (domain is not None and domain.name == plan.domain)
    return plan is not None and option.candidate.pool.id == plan.pool and same_domain


def prepare_placement(spec: FineTuneJobSpec, fleet: Fleet, limits: Limits | None = None) -> PodPlacement:
    """Pins the prepare pod to a pool that could train the job, so that an unbound claim binds where it can be used."""
    found = _survey(spec, None, fleet, limits or Limits())
    if not found.candidates:
        raise found.no_match()

    def sort_key(candidate: Candidate) -> tuple[float, ...]:
        # The model's size is not known yet and a bound volume cannot move, so the largest pool is the safest.
        largest = candidate.allocations[-1]
        total_memory = largest.ranks * largest.budget
        return candidate.preference, -total_memory, availability(candidate, candidate.allocations[0], fleet)

    best = min(found.candidates, key=sort_key)
    pins = fleet.pins(best.pool)
    if best.pool.kind.claim:
        # No label identifies a DRA pool's nodes, so the pod is pinned to them by host name.
        pins += (on_nodes(best.selection.names, fleet),)
    return PodPlacement(match_expressions=as_requirements(pins), tolerations=tolerations_for(best, fleet))


def _survey(
    spec: FineTuneJobSpec, model: ModelFacts | None, fleet: Fleet, limits: Limits, teacher: ModelFacts | None = None
) -> PoolSurvey:
    if limits.single_node_claim and (spec.resources.nodes or 1) > 1:
        raise storage_not_shared_error(limits.single_node_claim, spec.resources.nodes or 1)
    return survey(spec, model, fleet, limits, teacher)


def _options(request: SizingRequest, fleet: Fleet, limits: Limits) -> list[PoolOption]:
    """Returns the places in which the job fits, best first. Raises JobError if there is none."""
    found = _survey(request.spec, request.model, fleet, limits, request.teacher)
    options = []
    for candidate in found.candidates:
        try:
            options += options_in(candidate, request, fleet, limits)
        except JobError as error:
            found.refusals.append((candidate.pool, error))
    if not options:
        raise why_no_plan(found, request)
    if limits.single_node_claim:
        fewest_nodes = min(option.allocation.nodes for option in options)
        if fewest_nodes > 1:
            raise why_not_on_one_node(found, request, limits.single_node_claim, fewest_nodes)
        options = [option for option in options if option.allocation.nodes == 1]
    return sorted(options, key=option_sort_key)


def _plan(options: list[PoolOption], fleet: Fleet, limits: Limits) -> Plan:
    """Returns the plan for the first of the options."""
    best = options[0]
    candidate, job = best.candidate, best.job
    kind, spec = candidate.pool.kind, job.request.spec
    domain = candidate.domain if best.allocation.nodes > 1 else None
    affinity = node_affinity(best, options, fleet, limits)
    requests, warnings = trainer_requests(best, fleet, limits)
    runtime_class = fleet.settings.vendor(job.gpu.vendor).runtime_class_name if job.gpu else None
    placement = {
        "match_expressions": as_requirements(affinity.pins),
        "tolerations": tolerations_for(candidate, fleet),
        "runtime_class_name": runtime_class or None,
        "network_name": domain.network.name if domain and domain.network else None,
        "shared_labels": affinity.shared_labels or None,
        "compute_domain": True if domain and domain.nvlink else None,
        "topology_aware": True if candidate.flavor and candidate.flavor.topology_aware else None,
    }
    network = None
    if best.allocation.nodes > 1:
        network = "tcp" if best.over_tcp else "rdma"
    vllm_image = fleet.settings.images.with_vllm(kind.image) if job.vllm_bytes else ""
    reasons = [*choice_reasons(options, affinity, limits), *network_reasons(best, limits)]
    plan = job.plan(*reasons, image_reason(best, has_vllm=bool(vllm_image)))
    plan = plan.model_copy(
        update={
            "resource_name": kind.resource,
            "image": spec.pod.image or vllm_image or fleet.settings.images.reference(kind.image),
            "pool": candidate.pool.id,
            "domain": affinity.domain,
            "network": network,
            "pod": requests.model_copy(update=placement),
            "reasons": plan.reasons + warnings,
        }
    )
    plan = with_storage(plan, job)
    if best.shards_over_tcp:
        plan = plan.with_warning("NoFastNetwork", slow_network_warning(best, limits))
    return plan.model_copy(update={"estimate": estimate_duration(job, plan), "stop_seconds": stop_seconds(job)})
