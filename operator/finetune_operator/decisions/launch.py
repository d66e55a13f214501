"""What happens between attempts: suspension, waiting, and the start of the next."""

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.status import Attempt, Cause, FineTuneJobStatus, Phase, Stage
from finetune_operator.decisions.completion import completed_plan
from finetune_operator.decisions.endings import after_new_checkpoint, as_failed
from finetune_operator.decisions.giving_back import plan_beside_grown_jobs
from finetune_operator.decisions.holding import hold_back
from finetune_operator.decisions.observed import Decision, Observed, after
from finetune_operator.decisions.parents import awaited_outputs
from finetune_operator.decisions.planning import check_claims, make_plan, place_prepare, plan_elsewhere
from finetune_operator.decisions.policy import check_policy
from finetune_operator.decisions.publishing import as_publish_refused, with_publish_attempt
from finetune_operator.decisions.resize import plan_after_resize
from finetune_operator.decisions.updates import cause_of, changed, with_phase
from finetune_operator.inputs.parents import with_outputs_of_jobs
from finetune_operator.inputs.records import Child
from finetune_operator.manifests.children import service, single_pod, training_job
from finetune_operator.manifests.device_claims import device_claims
from finetune_operator.manifests.volumes import output_capacity
from finetune_operator.placement.saving import refuse_without_space

WORTH_WAITING = (Reason.NO_MATCHING_NODES, Reason.CLAIM_NOT_FOUND)
PREPARING = "Fetching the model and preparing the data."
STARTING = "Waiting for the trainer pods to start."
_SETBACKS_BEFORE_WAITING_FOR_ROOM = 3


def between_attempts(observed: Observed, status: FineTuneJobStatus) -> Decision:
    attempt = status.attempt
    if attempt and (remaining := observed.live_pods(attempt)):
        return Decision(status, wake_at=[observed.lost_at(pod) for pod in remaining])
    if observed.job.awaited_jobs:
        return _awaiting(observed, status)
    if observed.spec.is_suspended:
        return Decision(_as_suspended(status))
    if attempt and attempt.retry_at and observed.now < attempt.retry_at and status.phase != Phase.SUSPENDED:
        return Decision(status, wake_at=[attempt.retry_at])
    if attempt and status.reason == Reason.RESIZED:
        status = after_new_checkpoint(observed, status, attempt) or status
    try:
        return _next_attempt(observed, status)
    except JobError as error:
        # A job that has trained did fit once, so it waits for an autoscaler or a cloud to bring its nodes back.
        has_fitted = error.reason == Reason.DOES_NOT_FIT and attempt is not None and attempt.stage == "train"
        if error.reason == Reason.ADMISSION_REFUSED:  # Quotas are not watched, so nothing reports a change of one.
            try_again_at = after(observed.now, observed.settings.timing.replan)
            return Decision(as_pending(status, cause_of(error)), wake_at=[try_again_at])
        if error.reason in WORTH_WAITING or has_fitted:
            return Decision(as_pending(status, cause_of(error)))
        return Decision(as_failed(observed, status, cause_of(error)))


def _awaiting(observed: Observed, status: FineTuneJobStatus) -> Decision:
    try:
        return Decision(with_outputs_of_jobs(status, observed.spec, awaited_outputs(observed)))
    except JobError as error:
        if error.reason != Reason.WAITING_FOR_JOB:
            return Decision(as_failed(observed, status, cause_of(error)))
        return Decision(_as_suspended(status) if observed.spec.is_suspended else as_pending(status, cause_of(error)))


def _as_suspended(status: FineTuneJobStatus) -> FineTuneJobStatus:
    saved = f" at the checkpoint of step {status.checkpoint.step}" if status.checkpoint else ""
    status = changed(status, start_time=None)  # The deadline counts afresh from the resume.
    return with_phase(status, Phase.SUSPENDED, f"Suspended{saved}. Set spec.suspend to false to resume.")


def as_pending(status: FineTuneJobStatus, cause: Cause) -> FineTuneJobStatus:
    return with_phase(changed(status, plan=None), Phase.PENDING, cause)


def as_refused(observed: Observed, status: FineTuneJobStatus, cause: Cause) -> FineTuneJobStatus:
    """Returns the status after the API server has refused to create an attempt's objects."""
    has_result = status.phase in (Phase.PUBLISHING, Phase.SUCCEEDED)
    return as_publish_refused(observed, status, cause) if has_result else as_pending(status, cause)


def _next_attempt(observed: Observed, status: FineTuneJobStatus) -> Decision:
    job, spec, settings = observed.job, observed.spec, observed.settings
    check_policy(spec, settings.security)
    check_claims(observed)
    stage: Stage = "train" if status.facts else "prepare"
    number = status.attempt.number + 1 if status.attempt and status.attempt.stage == stage else 1
    if stage == "prepare":
        pod = single_pod(job, spec, number, place_prepare(observed, status), settings, observed.rules)
        return Decision(status, create=[pod])
    assert status.facts
    plan = plan_after_resize(observed, status) or plan_beside_grown_jobs(observed, status, make_plan(observed, status))
    if number == 1:  # After that, the free space is no longer what preparation measured.
        refuse_without_space(plan, spec, status.facts)
    if _released_too_often(status) and not observed.fleet.is_declared(plan.pool):
        with_room = plan_elsewhere(observed, status, None)
        if with_room is None:
            message = "Attempts keep getting only some of their nodes, so the next waits until all are free at once."
            pending = as_pending(status, Cause(reason=Reason.UNSCHEDULABLE, message=message))
            # The plan tells the jobs that can shrink what this one waits for.
            return Decision(changed(pending, plan=plan) if observed.neighbours.in_pool(plan.pool).elastic else pending)
        plan = with_room
    if held_back := hold_back(observed, status, plan):
        return held_back
    capacity = output_capacity(spec, observed.claims.values())
    plan = completed_plan(plan, spec, status.facts, settings, observed.rules, capacity)
    claims = device_claims(job, plan, settings, has_compute_domains=observed.has_compute_domains)
    sources = [claim.source for claim in claims]
    manifests = [service(job), *sources, training_job(job, spec, number, plan, settings, claims)]
    return Decision(changed(status, plan=plan), create=manifests)


def _released_too_often(status: FineTuneJobStatus) -> bool:
    cause = status.attempt.cause if status.attempt else None
    released = cause is not None and cause.reason == Reason.RELEASED
    return released and status.setbacks >= _SETBACKS_BEFORE_WAITING_FOR_ROOM


def with_new_attempt(status: FineTuneJobStatus, child: Child) -> FineTuneJobStatus:
    """Returns the status once a new attempt's pod or Job exists."""
    if child.stage == "publish":
        return with_publish_attempt(status, child)
    attempt = Attempt(
        stage=child.stage,
        number=child.number,
        name=child.name,
        uid=child.uid,
        created_at=child.created_at,
        checkpoint_step=status.checkpoint.step if status.checkpoint else 0,
    )
    status = changed(status, attempt=attempt, plan=child.plan)
    if child.stage == "prepare":
        return with_phase(status, Phase.PREPARING, PREPARING)
    return with_phase(status, Phase.QUEUED, STARTING)


def attempt_order(attempt: Attempt | Child | None) -> tuple[bool, int]:
    """Returns a sort key that puts attempts in the order in which they are made."""
    return (attempt.stage == "train", attempt.number) if attempt else (False, 0)
