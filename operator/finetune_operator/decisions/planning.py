"""Asks the planner, within what the job's claims allow."""

from finetune_api.errors import JobError
from finetune_api.facts import Facts
from finetune_api.plan import Plan, PodPlacement
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.status import FineTuneJobStatus
from finetune_operator.decisions.observed import Observed, changed
from finetune_operator.inputs.records import Body
from finetune_operator.manifests.volumes import all_claims
from finetune_operator.placement import Fleet, better_plan, plan_job, prepare_placement

_Request = tuple[FineTuneJobSpec, Facts, Fleet, list[list[Body]], int, str | None]


def check_claims(observed: Observed) -> None:
    for claim in all_claims(observed.spec).values():
        if claim.name not in observed.claims:
            message = f"The claim {claim.name} does not exist in {observed.job.namespace}. The job starts once it does."
            raise JobError(Reason.CLAIM_NOT_FOUND, message, claim.field)


def _single_node_claim(observed: Observed) -> str | None:
    return next((claim.name for claim in observed.claims.values() if not claim.shared), None)


def _volume_terms(observed: Observed) -> list[list[Body]]:
    return [claim.node_terms for claim in observed.claims.values() if claim.node_terms]


def place_prepare(observed: Observed) -> PodPlacement:
    """Anywhere, unless this pod will bind a claim and so decide where training can run."""
    volumes, claim = _volume_terms(observed), _single_node_claim(observed)
    placement = prepare_placement(observed.spec, observed.fleet, volumes, single_node_claim=claim)
    binds = any(claim.volume is None for claim in observed.claims.values())
    return changed(placement, runtime_class_name=None, match_expressions=placement.match_expressions if binds else [])


def _request(observed: Observed, status: FineTuneJobStatus) -> _Request:
    assert status.facts, "planning follows preparation"
    volumes, claim = _volume_terms(observed), _single_node_claim(observed)
    return observed.spec, status.facts, observed.fleet, volumes, status.leaner_plans, claim


def make_plan(observed: Observed, status: FineTuneJobStatus) -> Plan:
    return plan_job(*_request(observed, status))


def plan_elsewhere(observed: Observed, status: FineTuneJobStatus, present: Plan) -> Plan | None:
    """A plan on another pool that has room now."""
    return better_plan(present, *_request(observed, status))
