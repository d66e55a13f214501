"""Calls the planner with what the cluster and the job's earlier attempts add to the spec."""

from collections.abc import Callable
from dataclasses import replace

from finetune_api.errors import JobError
from finetune_api.plan import Plan, PodPlacement
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.status import FineTuneJobStatus
from finetune_operator.decisions.observed import Observed
from finetune_operator.decisions.precision import in_fp32, with_fp32_reason
from finetune_operator.manifests.volumes import all_claims
from finetune_operator.placement import Limits, better_plan, plan_job, prepare_placement
from finetune_operator.placement.disk import may_request_disk, prepare_uses_disk, with_caches
from finetune_operator.placement.options import PoolOption
from finetune_operator.placement.planner import plan_among
from finetune_operator.placement.quantities import GIB

_FIRST_PREPARE_DISK = 3 * GIB
"""The prepare pod's first disk request.

Only that pod can learn the model's size. If it needs more disk, it reports that and is replaced.
"""


def check_claims(observed: Observed) -> None:
    for claim in all_claims(observed.spec).values():
        if claim.name not in observed.claims:
            message = f"The claim {claim.name} does not exist in {observed.job.namespace}. The job starts once it does."
            raise JobError(Reason.CLAIM_NOT_FOUND, message, claim.field)


def place_prepare(observed: Observed, status: FineTuneJobStatus) -> PodPlacement:
    """Returns the placement of the prepare pod.

    It may run on any node, unless it will bind a PersistentVolumeClaim and so decide where training can run.
    """
    placement = prepare_placement(observed.spec, observed.fleet, limits_of(observed))
    binds_a_claim = any(claim.volume is None and not claim.shared for claim in observed.claims.values())
    # Kueue puts a pod that names no queue into the namespace's default one, if there is one.
    own_queue = observed.queues.find(observed.job.namespace, None)
    disk = None
    if prepare_uses_disk(observed.spec) and may_request_disk(observed.spec, own_queue):
        disk = f"{with_caches(status.prepare_disk_bytes or _FIRST_PREPARE_DISK) // GIB}Gi"
    return PodPlacement(
        match_expressions=placement.match_expressions if binds_a_claim else [],
        tolerations=placement.tolerations,
        ephemeral_storage=disk,
    )


def make_plan(observed: Observed, status: FineTuneJobStatus) -> Plan:
    """Plans the next attempt. Nodes whose GPUs have failed are used again only if the job fits nowhere else."""
    return _plan(observed, status, status.avoided_nodes if can_avoid_nodes(observed, status) else None)


def can_avoid_nodes(observed: Observed, status: FineTuneJobStatus) -> bool:
    if not status.avoided_nodes:
        return False
    try:
        _plan(observed, status, status.avoided_nodes)
    except JobError:
        return False
    return True


def _plan(observed: Observed, status: FineTuneJobStatus, avoided_nodes: list[str] | None) -> Plan:
    assert status.facts, "planning follows preparation"
    fall_back = _falls_back_to_fp32(observed, status)
    spec = in_fp32(observed.spec) if fall_back else observed.spec
    limits = limits_of(observed)
    plan = plan_job(
        spec,
        status.facts,
        observed.fleet,
        limits.volumes,
        status.leaner_plans,
        limits.single_node_claim,
        limits.queue,
        avoided_nodes or (),
    )
    return with_fp32_reason(plan) if fall_back else plan


def plan_elsewhere(observed: Observed, status: FineTuneJobStatus, current: Plan | None) -> Plan | None:
    """Returns a plan that has room now in another pool or domain than `current`, or None."""
    assert status.facts, "planning follows preparation"
    fall_back = _falls_back_to_fp32(observed, status)
    spec = in_fp32(observed.spec) if fall_back else observed.spec
    limits = _limits_without_faulty_nodes(observed, status)
    plan = better_plan(current, spec, status.facts, observed.fleet, limits, status.leaner_plans)
    return with_fp32_reason(plan) if plan and fall_back else plan


def plan_with_gpus(
    observed: Observed, status: FineTuneJobStatus, gpus: int, is_usable: Callable[[PoolOption], bool]
) -> tuple[Plan, float] | None:
    """Like `plan_where`, with that many GPUs in place of resources.gpus, and with the sampler of the current plan.

    More GPUs may have room for vLLM, which would change the image and the answers that are drawn.
    """
    spec, sampling = observed.spec, status.plan.sampling if status.plan else None
    spec = spec.model_copy(update={"resources": spec.resources.model_copy(update={"gpus": gpus})})
    if sampling and (sampling.vllm_bytes or sampling.why_no_vllm):
        runtime = spec.runtime.model_copy(update={"sampler": "vllm" if sampling.vllm_bytes else "builtin"})
        spec = spec.model_copy(update={"runtime": runtime})
    return plan_where(observed, status, spec, is_usable)


def plan_where(
    observed: Observed, status: FineTuneJobStatus, spec: FineTuneJobSpec, is_usable: Callable[[PoolOption], bool]
) -> tuple[Plan, float] | None:
    """Returns the best plan that `is_usable` accepts, with the estimated seconds of the whole run, or None."""
    assert status.facts, "planning follows preparation"
    fall_back = _falls_back_to_fp32(observed, status)
    spec = in_fp32(spec) if fall_back else spec
    limits = _limits_without_faulty_nodes(observed, status)
    found = plan_among(is_usable, spec, status.facts, observed.fleet, limits, status.leaner_plans)
    return (with_fp32_reason(found[0]), found[1]) if found and fall_back else found


def _falls_back_to_fp32(observed: Observed, status: FineTuneJobStatus) -> bool:
    """Returns whether to plan in fp32 after an fp16 overflow. A precision that the user has set since then wins."""
    return status.fp16_overflowed and observed.spec.runtime.precision == "auto"


def _limits_without_faulty_nodes(observed: Observed, status: FineTuneJobStatus) -> Limits:
    return replace(limits_of(observed), avoided_nodes=tuple(status.avoided_nodes or ()))


def limits_of(observed: Observed) -> Limits:
    claims = observed.claims.values()
    return Limits(
        volumes=[claim.node_terms for claim in claims if claim.node_terms],
        single_node_claim=next((claim.name for claim in claims if not claim.shared), None),
        queue=observed.queue,
    )
