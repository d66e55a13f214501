"""Chooses the pool for a job, and completes its plan."""

from dataclasses import dataclass
from enum import IntEnum

from finetune_api.errors import JobError
from finetune_api.facts import Facts, ModelFacts
from finetune_api.plan import Plan, PodPlacement
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_operator.placement.allocations import Allocation
from finetune_operator.placement.candidates import Candidate, PoolSurvey, VolumeTerms, survey
from finetune_operator.placement.fitting import SizedJob, SizingRequest, fit
from finetune_operator.placement.fleet import Fleet
from finetune_operator.placement.pods import pinned_to, trainer_placement
from finetune_operator.placement.quantities import count

_MAX_ALTERNATIVES_NAMED = 3


class Availability(IntEnum):
    NOW = 0
    AFTER_SCALING_UP = 1
    FULL = 2


_AVAILABILITY_TEXT = {
    Availability.NOW: "has room now",
    Availability.AFTER_SCALING_UP: "can scale up",
    Availability.FULL: "is busy, so the job queues",
}


@dataclass(frozen=True)
class PoolOption:
    """A pool in which the job fits."""

    candidate: Candidate
    job: SizedJob
    availability: Availability

    @property
    def allocation(self) -> Allocation:
        return self.job.sizing.allocation

    def __str__(self) -> str:
        return f"{self.allocation.ranks} x {self.job.gpu}" + (
            " (busy)" if self.availability == Availability.FULL else ""
        )


def plan_job(
    spec: FineTuneJobSpec,
    facts: Facts | ModelFacts,
    fleet: Fleet,
    volumes: VolumeTerms = (),
    out_of_memory: int = 0,
    single_node_claim: str | None = None,
) -> Plan:
    """The best plan. NoMatchingNodes means that other nodes could serve; any other JobError, that none could.

    `out_of_memory` counts past failures, each of which asks for a leaner plan. `single_node_claim` names a
    ReadWriteOnce claim of the job.
    """
    options = _options(SizingRequest.of(spec, facts, out_of_memory), fleet, volumes, single_node_claim)
    return _plan(options[0], options[1:], fleet)


def better_plan(
    current: Plan,
    spec: FineTuneJobSpec,
    facts: Facts | ModelFacts,
    fleet: Fleet,
    volumes: VolumeTerms = (),
    out_of_memory: int = 0,
    single_node_claim: str | None = None,
) -> Plan | None:
    """For an attempt that stays unschedulable, a plan in another pool that has room now, if there is one."""
    try:
        options = _options(SizingRequest.of(spec, facts, out_of_memory), fleet, volumes, single_node_claim)
    except JobError:
        return None
    available = [option for option in options if option.availability == Availability.NOW]
    others = [option for option in available if option.candidate.pool.id != current.pool]
    return _plan(others[0], others[1:], fleet) if others else None


def prepare_placement(
    spec: FineTuneJobSpec, fleet: Fleet, volumes: VolumeTerms = (), single_node_claim: str | None = None
) -> PodPlacement:
    """Pins the prepare pod to a pool that could train the job, so that an unbound claim binds where it can be used."""
    found = _survey(spec, None, fleet, volumes, single_node_claim)
    if not found.candidates:
        raise found.no_match()

    def sort_key(candidate: Candidate) -> tuple[float, ...]:
        # The model's size is not known yet, and the volume stays where it binds: the largest pool is the safest.
        largest = candidate.allocations[-1]
        total_memory = largest.ranks * largest.budget
        return candidate.preference, -total_memory, _availability(candidate, candidate.allocations[0], fleet)

    return pinned_to(min(found.candidates, key=sort_key).pool, fleet)


def _survey(
    spec: FineTuneJobSpec, model: ModelFacts | None, fleet: Fleet, volumes: VolumeTerms, claim: str | None
) -> PoolSurvey:
    if claim and (spec.resources.nodes or 1) > 1:
        raise _not_shared(claim, spec.resources.nodes or 1)
    return survey(spec, model, fleet, volumes)


def _not_shared(claim: str, nodes: int) -> JobError:
    message = (
        f"the job needs {nodes} nodes, but only one can mount the claim {claim}; "
        "use a ReadWriteMany claim or s3://, or make the job fit one node"
    )
    return JobError(Reason.STORAGE_NOT_SHARED, message, "spec.resources.nodes")


def _options(request: SizingRequest, fleet: Fleet, volumes: VolumeTerms, claim: str | None) -> list[PoolOption]:
    """The pools in which the job fits, best first. Raises JobError if there is none."""
    found = _survey(request.spec, request.model, fleet, volumes, claim)
    options = []
    for candidate in found.candidates:
        try:
            job = fit(request, candidate.pool.kind.gpu, candidate.allocations)
        except JobError as error:
            found.refusals.append((candidate.pool, error))
        else:
            options.append(PoolOption(candidate, job, _availability(candidate, job.sizing.allocation, fleet)))
    if not options:
        for _, refusal in found.refusals:
            if refusal.reason == Reason.GPU_OUT_OF_MEMORY:
                raise refusal
        raise found.no_match()
    if claim:
        fewest_nodes = min(option.allocation.nodes for option in options)
        if fewest_nodes > 1:
            raise _not_shared(claim, fewest_nodes)
        options = [option for option in options if option.allocation.nodes == 1]
    return sorted(options, key=_sort_key)


def _availability(candidate: Candidate, allocation: Allocation, fleet: Fleet) -> Availability:
    pool = candidate.pool
    if pool.kind.gpu and not fleet.has_room(pool, candidate.selection, allocation.nodes, allocation.per_node):
        return Availability.FULL
    return Availability.AFTER_SCALING_UP if pool.kind.declared else Availability.NOW


def _sort_key(option: PoolOption) -> tuple[float, ...]:
    gpu, allocation = option.job.gpu, option.allocation
    lacks_margin = not option.job.sizing.has_margin
    if gpu is None:
        return lacks_margin, allocation.nodes, -len(option.candidate.selection.names)
    shared_or_unidentified = bool(gpu.sharing) or not (gpu.memory and gpu.architecture)
    return (
        lacks_margin,
        option.availability,
        option.candidate.preference,
        shared_or_unidentified,
        allocation.ranks,
        allocation.nodes,
        -(gpu.tflops or 0),
        allocation.budget,
    )


def _plan(option: PoolOption, alternatives: list[PoolOption], fleet: Fleet) -> Plan:
    pool, spec = option.candidate.pool, option.job.request.spec
    pod, warnings = trainer_placement(pool, option.candidate.selection, option.job, fleet)
    why_image = "from pod.image" if spec.pod.image else f"images.{pool.kind.image} suits these nodes"
    if spec.pod.image and pool.kind.gpu and spec.resources.vendor == "any" and not spec.resources.gpu_models:
        why_image += "; set resources.vendor to the one it was built for, or a restart may move the job to the other"
    plan = option.job.plan(*_choice_reasons(option, alternatives), f"image: {why_image}")
    return plan.model_copy(
        update={
            "resource_name": pool.kind.resource,
            "image": spec.pod.image or fleet.settings.images.reference(pool.kind.image),
            "pool": pool.id,
            "pod": pod,
            "reasons": plan.reasons + warnings,
        }
    )


def _choice_reasons(option: PoolOption, alternatives: list[PoolOption]) -> list[str]:
    allocation, resources = option.allocation, option.job.request.spec.resources
    if option.job.gpu is None:
        return [f"CPU on {count(allocation.nodes, 'node')}: resources.gpus is 0"]
    why = "the fewest that fit" if resources.gpus == "auto" else "as asked"
    reasons = [
        f"pool: {option.candidate.pool} {_AVAILABILITY_TEXT[option.availability]}",
        f"{count(allocation.ranks, 'GPU')} on {count(allocation.nodes, 'node')}: {why}",
    ]
    if alternatives:
        reasons.append(f"other pools where it fits: {', '.join(map(str, alternatives[:_MAX_ALTERNATIVES_NAMED]))}")
    return reasons
