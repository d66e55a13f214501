"""Choosing the pool for a job."""

from dataclasses import dataclass
from enum import IntEnum

from finetune_api.errors import JobError
from finetune_api.facts import Facts, ModelFacts
from finetune_api.plan import Plan, PodPlacement
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_operator.placement.candidates import Candidate, Survey, Volumes, survey
from finetune_operator.placement.fitting import Demand, Fit, fit
from finetune_operator.placement.fleet import Fleet
from finetune_operator.placement.pods import pinned_to, trainer_placement
from finetune_operator.placement.quantities import count
from finetune_operator.placement.sizing import Shape

_MAX_RIVALS_NAMED = 3


class Room(IntEnum):
    NOW = 0
    AFTER_SCALING_UP = 1
    FULL = 2


_ROOM_WORDS = {Room.NOW: "has room now", Room.AFTER_SCALING_UP: "can scale up", Room.FULL: "is busy, so the job queues"}


@dataclass(frozen=True)
class Option:
    candidate: Candidate
    fit: Fit
    room: Room

    @property
    def shape(self) -> Shape:
        return self.fit.sizing.shape

    def __str__(self) -> str:
        return f"{self.shape.ranks} x {self.fit.gpu}" + (" (busy)" if self.room == Room.FULL else "")


def plan_job(
    spec: FineTuneJobSpec,
    facts: Facts | ModelFacts,
    fleet: Fleet,
    volumes: Volumes = (),
    out_of_memory: int = 0,
    single_node_claim: str | None = None,
) -> Plan:
    """The best plan. NoMatchingNodes means that other nodes could serve; any other JobError, that none could.

    `out_of_memory` counts past failures, each of which asks for a leaner plan. `single_node_claim` names a
    ReadWriteOnce claim of the job.
    """
    options = _options(Demand.of(spec, facts, out_of_memory), fleet, volumes, single_node_claim)
    return _plan(options[0], options[1:], fleet)


def better_plan(
    current: Plan,
    spec: FineTuneJobSpec,
    facts: Facts | ModelFacts,
    fleet: Fleet,
    volumes: Volumes = (),
    out_of_memory: int = 0,
    single_node_claim: str | None = None,
) -> Plan | None:
    """For an attempt that stays unschedulable: a plan on other nodes that have room now."""
    try:
        options = _options(Demand.of(spec, facts, out_of_memory), fleet, volumes, single_node_claim)
    except JobError:
        return None
    others = [option for option in options if option.room == Room.NOW and option.candidate.pool.id != current.pool]
    return _plan(others[0], others[1:], fleet) if others else None


def prepare_placement(
    spec: FineTuneJobSpec, fleet: Fleet, volumes: Volumes = (), single_node_claim: str | None = None
) -> PodPlacement:
    """Pins the prepare pod to a pool that could train the job, so that an unbound claim binds within its reach."""
    found = _survey(spec, None, fleet, volumes, single_node_claim)
    if not found.candidates:
        raise found.no_match()

    def rank(candidate: Candidate) -> tuple[float, ...]:
        # The model's size is not known yet, and the volume stays where it binds: the largest pool is the safest.
        largest = candidate.shapes[-1]
        return candidate.preference, -largest.ranks * largest.budget, _room(candidate, candidate.shapes[0], fleet)

    return pinned_to(min(found.candidates, key=rank).pool, fleet)


def _survey(
    spec: FineTuneJobSpec, model: ModelFacts | None, fleet: Fleet, volumes: Volumes, claim: str | None
) -> Survey:
    if claim and (spec.resources.nodes or 1) > 1:
        raise _not_shared(claim, spec.resources.nodes or 1)
    return survey(spec, model, fleet, volumes)


def _not_shared(claim: str, nodes: int) -> JobError:
    message = (
        f"the job needs {nodes} nodes, but only one can mount the claim {claim}; "
        "use a ReadWriteMany claim or s3://, or make the job fit one node"
    )
    return JobError(Reason.STORAGE_NOT_SHARED, message, "spec.resources.nodes")


def _options(demand: Demand, fleet: Fleet, volumes: Volumes, claim: str | None) -> list[Option]:
    """Never empty, best first."""
    found = _survey(demand.spec, demand.model, fleet, volumes, claim)
    options = []
    for candidate in found.candidates:
        try:
            fitted = fit(demand, candidate.pool.kind.gpu, candidate.shapes)
        except JobError as error:
            found.refusals.append((candidate.pool, error))
        else:
            options.append(Option(candidate, fitted, _room(candidate, fitted.sizing.shape, fleet)))
    if not options:
        exhausted = (error for _, error in found.refusals if error.reason == Reason.GPU_OUT_OF_MEMORY)
        raise next(exhausted, None) or found.no_match()
    fewest_nodes = min(option.shape.nodes for option in options)
    if claim and fewest_nodes > 1:
        raise _not_shared(claim, fewest_nodes)
    return sorted((option for option in options if not claim or option.shape.nodes == 1), key=_rank)


def _room(candidate: Candidate, shape: Shape, fleet: Fleet) -> Room:
    pool = candidate.pool
    if pool.kind.gpu and not fleet.has_room(pool, candidate.selection, shape.nodes, shape.per_node):
        return Room.FULL
    return Room.AFTER_SCALING_UP if pool.kind.declared else Room.NOW


def _rank(option: Option) -> tuple[float, ...]:
    gpu, shape = option.fit.gpu, option.shape
    if gpu is None:
        return shape.nodes, -len(option.candidate.selection.names)
    doubtful = bool(gpu.sharing) or not (gpu.memory and gpu.architecture)
    return (
        option.room,
        option.candidate.preference,
        doubtful,
        shape.ranks,
        shape.nodes,
        -(gpu.tflops or 0),
        shape.budget,
    )


def _plan(option: Option, rivals: list[Option], fleet: Fleet) -> Plan:
    pool, spec = option.candidate.pool, option.fit.demand.spec
    pod, warnings = trainer_placement(pool, option.candidate.selection, option.fit, fleet)
    why_image = "from pod.image" if spec.pod.image else f"images.{pool.kind.image} suits these nodes"
    if spec.pod.image and pool.kind.gpu and spec.resources.vendor == "any" and not spec.resources.gpu_models:
        why_image += "; set resources.vendor to the one it was built for, or a restart may move the job to the other"
    plan = option.fit.plan(*_choice_reasons(option, rivals), f"image: {why_image}")
    return plan.model_copy(
        update={
            "resource_name": pool.kind.resource,
            "image": spec.pod.image or fleet.settings.images.reference(pool.kind.image),
            "pool": pool.id,
            "pod": pod,
            "reasons": plan.reasons + warnings,
        }
    )


def _choice_reasons(option: Option, rivals: list[Option]) -> list[str]:
    shape, resources = option.shape, option.fit.demand.spec.resources
    if option.fit.gpu is None:
        return [f"CPU on {count(shape.nodes, 'node')}: resources.gpus is 0"]
    why = "the fewest that fit" if resources.gpus == "auto" else "as asked"
    reasons = [
        f"pool: {option.candidate.pool} {_ROOM_WORDS[option.room]}",
        f"{count(shape.ranks, 'GPU')} on {count(shape.nodes, 'node')}: {why}",
    ]
    if rivals:
        reasons.append(f"passed over: {', '.join(map(str, rivals[:_MAX_RIVALS_NAMED]))}")
    return reasons
