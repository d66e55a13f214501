"""Calls the planner with what the cluster and the job's earlier attempts add to the spec."""

from finetune_api.errors import JobError
from finetune_api.plan import Plan, PodPlacement
from finetune_api.reasons import Reason
from finetune_api.status import FineTuneJobStatus
from finetune_operator.decisions.observed import Observed
from finetune_operator.decisions.precision import in_fp32, with_fp32_reason
from finetune_operator.inputs.records import Body
from finetune_operator.manifests.volumes import all_claims
from finetune_operator.placement import better_plan, plan_job, prepare_placement


def check_claims(observed: Observed) -> None:
    for claim in all_claims(observed.spec).values():
        if claim.name not in observed.claims:
            message = f"The claim {claim.name} does not exist in {observed.job.namespace}. The job starts once it does."
            raise JobError(Reason.CLAIM_NOT_FOUND, message, claim.field)


def place_prepare(observed: Observed) -> PodPlacement:
    """The prepare pod may run on any node, unless it will bind a claim and so decide where training can run."""
    volumes, claim = _volume_terms(observed), _single_node_claim(observed)
    placement = prepare_placement(observed.spec, observed.fleet, volumes, single_node_claim=claim)
    if any(claim.volume is None for claim in observed.claims.values()):
        return PodPlacement(match_expressions=placement.match_expressions, tolerations=placement.tolerations)
    return PodPlacement(tolerations=placement.tolerations)


def make_plan(observed: Observed, status: FineTuneJobStatus) -> Plan:
    assert status.facts, "planning follows preparation"
    fall_back = _falls_back_to_fp32(observed, status)
    spec = in_fp32(observed.spec) if fall_back else observed.spec
    volumes, claim = _volume_terms(observed), _single_node_claim(observed)
    plan = plan_job(spec, status.facts, observed.fleet, volumes, status.leaner_plans, claim)
    return with_fp32_reason(plan) if fall_back else plan


def plan_elsewhere(observed: Observed, status: FineTuneJobStatus, current: Plan) -> Plan | None:
    """A plan on another pool that has room now, if there is one."""
    assert status.facts, "planning follows preparation"
    spec = in_fp32(observed.spec) if _falls_back_to_fp32(observed, status) else observed.spec
    volumes, claim = _volume_terms(observed), _single_node_claim(observed)
    return better_plan(current, spec, status.facts, observed.fleet, volumes, status.leaner_plans, claim)


def _falls_back_to_fp32(observed: Observed, status: FineTuneJobStatus) -> bool:
    """The user may have named a precision since the overflow, and that choice wins."""
    return status.fp16_overflowed and observed.spec.runtime.precision == "auto"


def _single_node_claim(observed: Observed) -> str | None:
    return next((claim.name for claim in observed.claims.values() if not claim.shared), None)


def _volume_terms(observed: Observed) -> list[list[Body]]:
    return [claim.node_terms for claim in observed.claims.values() if claim.node_terms]
