"""Finds the pools that a job's spec allows, before the job is sized, and records why it rules out the others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from finetune_api.errors import JobError
from finetune_api.facts import ModelFacts
from finetune_api.reasons import Reason
from finetune_api.spec.hardware import ResourcesSpec
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.pod import PodSpec
from finetune_operator.placement.allocations import Allocation, cpu_allocations, gpu_allocations
from finetune_operator.placement.catalogue import words
from finetune_operator.placement.fitting import ways_to_fit
from finetune_operator.placement.fleet import Fleet
from finetune_operator.placement.labels import Gpu
from finetune_operator.placement.numerics import choose_numerics, refuse_impossible_attention
from finetune_operator.placement.pods import gpu_tolerations
from finetune_operator.placement.pools import NodeConstraints, NodeSelection, Pool
from finetune_operator.placement.quantities import count
from finetune_operator.placement.selectors import Requirement, parse_term

VolumeTerms = Sequence[Sequence[Mapping[str, Any]]]
"""For each bound volume with node affinity, its nodeSelectorTerms."""

_MAX_POOLS_NAMED = 6


@dataclass(frozen=True)
class Candidate:
    pool: Pool
    selection: NodeSelection
    allocations: tuple[Allocation, ...]
    preference: int
    """The index of the pool's GPU in `resources.gpuModels`. Lower is better."""


@dataclass
class PoolSurvey:
    spec: FineTuneJobSpec
    candidates: list[Candidate] = field(default_factory=list)
    refusals: list[tuple[Pool, JobError]] = field(default_factory=list)

    def no_match(self) -> JobError:
        """The error that says what was asked for and what exists. Pools that failed only at sizing come first."""
        refusals = sorted(self.refusals, key=lambda refusal: refusal[1].reason == Reason.NO_MATCHING_NODES)
        found = [f"{pool}: {error.message}." for pool, error in refusals[:_MAX_POOLS_NAMED]]
        if len(refusals) > _MAX_POOLS_NAMED:
            found.append(f"And {count(len(refusals) - _MAX_POOLS_NAMED, 'other pool')}.")
        if any(error.reason == Reason.DOES_NOT_FIT for _, error in refusals):
            found.append(f"To make it fit, {ways_to_fit(self.spec)}.")
        if not found:
            on_cpu = self.spec.resources.gpus == 0
            found.append("no nodes." if on_cpu else "no GPUs; set resources.gpus to 0 to train on CPU.")
        message = f"Asked for {_asked(self.spec.resources)}. The cluster has {' '.join(found)}"
        spec_field = refusals[0][1].field if refusals else "spec.resources.gpus"
        return JobError(Reason.NO_MATCHING_NODES, message, spec_field)


def survey(spec: FineTuneJobSpec, model: ModelFacts | None, fleet: Fleet, volumes: VolumeTerms) -> PoolSurvey:
    """Raises JobError for a spec that no cluster could serve."""
    resources, degree = spec.resources, spec.runtime.context_parallel
    if resources.gpus != "auto" and degree != "auto" and resources.gpus % degree:
        message = f"{degree} does not divide resources.gpus ({resources.gpus})"
        raise JobError(Reason.INVALID_SPEC, message, "spec.runtime.contextParallel")
    on_cpu = resources.gpus == 0
    refuse_impossible_attention(spec.runtime, model, "cpu" if on_cpu else resources.vendor)
    result = PoolSurvey(spec)
    for pool in fleet.pools:
        is_cpu_pool = pool.kind.gpu is None
        if is_cpu_pool == on_cpu:
            try:
                result.candidates.append(_candidate(pool, spec, fleet, volumes))
            except JobError as error:
                result.refusals.append((pool, error))
    return result


def _candidate(pool: Pool, spec: FineTuneJobSpec, fleet: Fleet, volumes: VolumeTerms) -> Candidate:
    resources, gpu = spec.resources, pool.kind.gpu
    if gpu and resources.vendor not in ("any", gpu.vendor):
        raise _refusal(f"not {resources.vendor}", "spec.resources.vendor")
    preference = _preference(gpu, resources.gpu_models, fleet) if gpu and resources.gpu_models else 0
    if pool.kind.unusable:
        raise _refusal(pool.kind.unusable, "spec.resources")
    # The planner cannot know what a job's own image was built for.
    if pool.kind.unsuitable and not spec.pod.image:
        raise _refusal(pool.kind.unsuitable, "spec.pod.image")
    selection = pool.select(constraints_of(pool, spec.pod, fleet, volumes))
    if not selection.names:
        raise _refusal(selection.exclusions(), "spec.pod")
    # This raises if the pool's GPU cannot run the precision or kernel that the spec names.
    choose_numerics(spec.runtime, None, gpu)
    multiple = 1 if spec.runtime.context_parallel == "auto" else spec.runtime.context_parallel
    if gpu:
        total = None if resources.gpus == "auto" else resources.gpus
        allocations = gpu_allocations(gpu, selection.sizes, total, resources.nodes, multiple)
    else:
        allocations = cpu_allocations(selection.sizes, resources.nodes, multiple)
    if not allocations:
        why = "a job is never spread over several shared GPUs" if gpu and gpu.sharing else "too few"
        if multiple > 1 and resources.gpus == "auto":
            why += f" for contextParallel {multiple}"
        if selection.excluded:
            why += f" ({selection.exclusions()})"
        raise _refusal(why, "spec.resources")
    return Candidate(pool, selection, allocations, preference)


def _refusal(why: str, field: str) -> JobError:
    return JobError(Reason.NO_MATCHING_NODES, why, field)


def _preference(gpu: Gpu, wanted: list[str], fleet: Fleet) -> int:
    for index, name in enumerate(wanted):
        if words(name) == words(gpu.name):
            return index
        # A longer name, such as A100-80GB, also asks for that variant's memory.
        model = fleet.settings.catalogue.by_name(name, gpu.vendor)
        if model and model.name == gpu.name and (gpu.memory or 0) >= 0.95 * model.memory:
            return index
    raise _refusal("not in resources.gpuModels", "spec.resources.gpuModels")


def constraints_of(pool: Pool, pod: PodSpec, fleet: Fleet, volumes: VolumeTerms = ()) -> NodeConstraints:
    return NodeConstraints(
        selector=tuple(Requirement(key, "In", (value,)) for key, value in pod.node_selector.items()),
        tolerations=(*pod.tolerations, *gpu_tolerations(pool.kind, fleet.settings)),
        volumes=tuple(tuple(map(parse_term, terms)) for terms in volumes),
    )


def _asked(resources: ResourcesSpec) -> str:
    nodes = f" on {count(resources.nodes, 'node')}" if resources.nodes else ""
    if resources.gpus == 0:
        return f"CPU{nodes}"
    kind = "GPU" if resources.vendor == "any" else f"{resources.vendor} GPU"
    models = f" ({' or '.join(resources.gpu_models)})" if resources.gpu_models else ""
    amount = f"the fewest {kind}s that fit" if resources.gpus == "auto" else count(resources.gpus, kind)
    return f"{amount}{models}{nodes}"
