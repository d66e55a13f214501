"""The pools that a job's spec allows, before its size is known, and why the others are out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from finetune_api.errors import JobError
from finetune_api.facts import ModelFacts
from finetune_api.reasons import Reason
from finetune_api.spec.hardware import ResourcesSpec
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.pod import PodSpec
from finetune_operator.placement.catalogue import words
from finetune_operator.placement.fitting import ways_to_fit
from finetune_operator.placement.fleet import Fleet
from finetune_operator.placement.labels import Gpu
from finetune_operator.placement.numerics import choose_numerics, refuse_impossible_attention
from finetune_operator.placement.pods import gpu_tolerations
from finetune_operator.placement.pools import Constraints, Pool, Selection
from finetune_operator.placement.quantities import count
from finetune_operator.placement.selectors import Requirement, Toleration, parse_term
from finetune_operator.placement.shapes import cpu_shapes, gpu_shapes
from finetune_operator.placement.sizing import Shape

Volumes = Sequence[Sequence[Mapping[str, Any]]]
"""For each bound volume with node affinity, its nodeSelectorTerms."""

_MAX_POOLS_NAMED = 6


@dataclass(frozen=True)
class Candidate:
    pool: Pool
    selection: Selection
    shapes: tuple[Shape, ...]
    preference: int
    """The place of its GPU in `gpuModels`."""


@dataclass
class Survey:
    spec: FineTuneJobSpec
    candidates: list[Candidate] = field(default_factory=list)
    refusals: list[tuple[Pool, JobError]] = field(default_factory=list)

    def no_match(self) -> JobError:
        """What was asked and what exists, the nearest misses first."""
        refusals = sorted(self.refusals, key=lambda refusal: refusal[1].reason == Reason.NO_MATCHING_NODES)
        found = [f"{pool}: {error.message}." for pool, error in refusals[:_MAX_POOLS_NAMED]]
        if len(refusals) > _MAX_POOLS_NAMED:
            found.append(f"And {count(len(refusals) - _MAX_POOLS_NAMED, 'other pool')}.")
        if any(error.reason == Reason.DOES_NOT_FIT for _, error in refusals):
            found.append(f"To make it fit, {ways_to_fit(self.spec)}.")
        nothing = "no nodes." if self.spec.resources.gpus == 0 else "no GPUs; set resources.gpus to 0 to train on CPU."
        message = f"Asked for {_asked(self.spec.resources)}. The cluster has {' '.join(found) or nothing}"
        return JobError(Reason.NO_MATCHING_NODES, message, refusals[0][1].field if refusals else "spec.resources.gpus")


def survey(spec: FineTuneJobSpec, model: ModelFacts | None, fleet: Fleet, volumes: Volumes) -> Survey:
    """Raises JobError for a spec that no cluster could serve."""
    resources, degree = spec.resources, spec.runtime.context_parallel
    if resources.gpus != "auto" and degree != "auto" and resources.gpus % degree:
        message = f"{degree} does not divide resources.gpus ({resources.gpus})"
        raise JobError(Reason.INVALID_SPEC, message, "spec.runtime.contextParallel")
    refuse_impossible_attention(spec.runtime, model, "cpu" if resources.gpus == 0 else resources.vendor)
    result = Survey(spec)
    for pool in fleet.pools:
        if (pool.kind.gpu is None) == (resources.gpus == 0):
            try:
                result.candidates.append(_candidate(pool, spec, fleet, volumes))
            except JobError as error:
                result.refusals.append((pool, error))
    return result


def _candidate(pool: Pool, spec: FineTuneJobSpec, fleet: Fleet, volumes: Volumes) -> Candidate:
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
    choose_numerics(spec.runtime, None, gpu)
    multiple = 1 if spec.runtime.context_parallel == "auto" else spec.runtime.context_parallel
    if gpu:
        total = None if resources.gpus == "auto" else resources.gpus
        shapes = gpu_shapes(gpu, selection.sizes, total, resources.nodes, multiple)
    else:
        shapes = cpu_shapes(selection.sizes, resources.nodes, multiple)
    if not shapes:
        why = "a job is never spread over these" if gpu and gpu.sharing else "too few"
        why += f" for contextParallel {multiple}" if multiple > 1 and resources.gpus == "auto" else ""
        raise _refusal(f"{why} ({selection.exclusions()})" if selection.excluded else why, "spec.resources")
    return Candidate(pool, selection, shapes, preference)


def _refusal(why: str, field: str) -> JobError:
    return JobError(Reason.NO_MATCHING_NODES, why, field)


def _preference(gpu: Gpu, wanted: list[str], fleet: Fleet) -> int:
    for place, name in enumerate(wanted):
        if words(name) == words(gpu.name):
            return place
        # A longer name, such as A100-80GB, also asks for that variant's memory.
        model = fleet.settings.catalogue.by_name(name, gpu.vendor)
        if model and model.name == gpu.name and (gpu.memory or 0) >= 0.95 * model.memory:
            return place
    raise _refusal("not in resources.gpuModels", "spec.resources.gpuModels")


def constraints_of(pool: Pool, pod: PodSpec, fleet: Fleet, volumes: Volumes = ()) -> Constraints:
    tolerations = (*pod.tolerations, *gpu_tolerations(pool.kind, fleet.settings))
    return Constraints(
        selector=tuple(Requirement(key, "In", (value,)) for key, value in pod.node_selector.items()),
        tolerations=tuple(Toleration.parse(toleration.to_wire()) for toleration in tolerations),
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
