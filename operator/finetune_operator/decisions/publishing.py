"""Sends a job's export to each address of spec.output.publish, with one pod at a time.

Nothing here can fail the job, whose result is already in its output. The phase is Publishing until each address has
been tried. Later tries, and addresses that are added later, leave the job Succeeded.
"""

from finetune_api.assignment import Publication
from finetune_api.errors import JobError
from finetune_api.plan import PodPlacement
from finetune_api.reasons import NOT_RETRYABLE, Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.status import Cause, FineTuneJobStatus, Phase, PublishAttempt, Unpublished
from finetune_operator.decisions.causes import diagnose
from finetune_operator.decisions.endings import as_succeeded
from finetune_operator.decisions.observed import Decision, Observed, after
from finetune_operator.decisions.obstacles import find_obstacle
from finetune_operator.decisions.planning import place_prepare
from finetune_operator.decisions.policy import check_policy
from finetune_operator.decisions.updates import cause_of, changed, followed_by, with_origin, with_phase
from finetune_operator.inputs.records import Child
from finetune_operator.manifests.children import single_pod

_MAX_TRIES = 3
_LASTING = NOT_RETRYABLE | {Reason.WORSE_THAN_BASE, Reason.HOST_OUT_OF_MEMORY}
"""The failures that another pod would meet again."""


def publishes_after_success(observed: Observed) -> bool:
    spec, status = observed.job.spec, observed.job.status
    if status.phase != Phase.SUCCEEDED or not isinstance(spec, FineTuneJobSpec):
        return False
    return bool(spec.output.publish or status.publishing or status.unpublished)


def publish(observed: Observed, status: FineTuneJobStatus) -> Decision:
    addresses, request = observed.spec.output.publish or (), observed.job.publish_request
    status = changed(
        status,
        published=[entry for entry in status.published or () if entry.uri in addresses] or None,
        unpublished=[e for e in status.unpublished or () if e.uri in addresses and e.request == request] or None,
    )
    attempt = status.publishing
    for child in observed.children:
        if child.stage == "publish" and child.number > (attempt.number if attempt else 0):
            # The operator stopped after it had created this pod and before it wrote the status.
            return Decision(with_publish_attempt(status, child))
    if attempt and attempt.ended_at is None:
        return _supervise(observed, status, attempt)
    waiting = status.addresses_to_publish(addresses, request)
    if not waiting:
        return Decision(_as_done(observed, status))
    if attempt and (remaining := observed.live_pods(attempt)):
        return Decision(status, wake_at=[observed.lost_at(pod) for pod in remaining])
    if attempt and attempt.retry_at and observed.now < attempt.retry_at and attempt.request == request:
        return Decision(status, wake_at=[attempt.retry_at])
    return _launch(observed, status, waiting[0])


def with_publish_attempt(status: FineTuneJobStatus, pod: Child) -> FineTuneJobStatus:
    last = status.publishing
    earlier_tries = (
        last.tries if last and last.retry_at and (last.uri, last.request) == (pod.address, pod.request) else 0
    )
    attempt = PublishAttempt(
        stage="publish",
        number=pod.number,
        name=pod.name,
        uid=pod.uid,
        created_at=pod.created_at,
        uri=pod.address,
        request=pod.request,
        tries=earlier_tries + 1,
    )
    return changed(status, publishing=attempt)


def as_publish_refused(observed: Observed, status: FineTuneJobStatus, cause: Cause) -> FineTuneJobStatus:
    """A quota may free up, but an invalid pod stays invalid, because spec.pod can no longer be edited."""
    if cause.reason != Reason.INVALID_SPEC:
        return _as_publishing(observed, status, cause)
    request = observed.job.publish_request
    uri = status.addresses_to_publish(observed.spec.output.publish or (), request)[0]
    return _with_unpublished(status, uri, request, cause)


def _as_publishing(observed: Observed, status: FineTuneJobStatus, state: Cause | str) -> FineTuneJobStatus:
    """Returns the status of a job that has more to publish. A Cause says what that waits for."""
    if status.phase == Phase.PUBLISHING:
        return with_phase(status, Phase.PUBLISHING, state)
    text = state if isinstance(state, str) else f"Publishing is held up: {with_origin(state)}"
    return as_succeeded(observed, status, text)


def _launch(observed: Observed, status: FineTuneJobStatus, uri: str) -> Decision:
    job, spec, settings = observed.job, observed.spec, observed.settings
    # The job has no completion time until it has tried each address, and that can take long.
    ended = status.attempt.ended_at if status.attempt else status.completion_time
    publication = Publication(uri=uri, job_ended=ended, final=status.progress)
    number = status.publishing.number + 1 if status.publishing else 1
    try:
        check_policy(spec, settings.security)
        # The output's volume may be bound to a GPU node, whose taints the pod then has to tolerate.
        tolerations = (status.plan.pod if status.plan else place_prepare(observed, status)).tolerations
        pod = single_pod(
            job, spec, number, PodPlacement(tolerations=tolerations), settings, observed.rules, publication
        )
    except JobError as error:
        if error.reason != Reason.ADMISSION_REFUSED:
            return Decision(_with_unpublished(status, uri, job.publish_request, cause_of(error)))
        try_again_at = after(observed.now, settings.timing.replan)
        return Decision(_as_publishing(observed, status, cause_of(error)), wake_at=[try_again_at])
    return Decision(status, create=[pod])


def _supervise(observed: Observed, status: FineTuneJobStatus, attempt: PublishAttempt) -> Decision:
    ended = changed(status, publishing=changed(attempt, ended_at=observed.now))
    if attempt.uri not in (observed.spec.output.publish or ()):
        return Decision(ended)
    pods = observed.pods_of(attempt)
    if published := next((pod.outcome.published for pod in pods if pod.outcome), None):
        entry = published.model_copy(update={"uri": attempt.uri})
        return Decision(changed(ended, published=[*(status.published or ()), entry]))
    if cause := diagnose(observed, attempt, expected_pods=1):
        return Decision(_retry_or_give_up(observed, status, attempt, cause))
    obstacle = None if any(pod.running for pod in pods) else find_obstacle(observed, attempt, expected_pods=1)
    has_limit = obstacle is not None and obstacle.reason != Reason.WAITING_FOR_QUEUE
    since = (attempt.blocked_since or observed.now) if has_limit else None
    give_up_at = since and after(since, observed.settings.timing.container_start)
    if obstacle and attempt.request != observed.job.publish_request:
        return Decision(ended)  # The edit may have removed the obstacle, as by naming another Secret.
    if obstacle and give_up_at and observed.now >= give_up_at:
        return Decision(_with_unpublished(ended, attempt.uri, attempt.request, obstacle))
    status = changed(status, publishing=changed(attempt, blocked_since=since))
    status = _as_publishing(observed, status, obstacle or f"Publishing to {attempt.uri}.")
    return Decision(status, wake_at=[give_up_at, *map(observed.lost_at, pods)])


def _retry_or_give_up(
    observed: Observed, status: FineTuneJobStatus, attempt: PublishAttempt, cause: Cause
) -> FineTuneJobStatus:
    attempt = changed(attempt, cause=cause, ended_at=observed.now)
    if cause.reason in _LASTING or attempt.tries >= _MAX_TRIES:
        return _with_unpublished(changed(status, publishing=attempt), attempt.uri, attempt.request, cause)
    retry_at = after(observed.now, observed.settings.timing.backoff * attempt.tries)
    return _as_publishing(observed, changed(status, publishing=changed(attempt, retry_at=retry_at)), cause)


def _with_unpublished(status: FineTuneJobStatus, uri: str, request: str, cause: Cause) -> FineTuneJobStatus:
    entry = Unpublished(uri=uri, request=request, **dict(cause))
    return changed(status, unpublished=[*(status.unpublished or ()), entry])


def _as_done(observed: Observed, status: FineTuneJobStatus) -> FineTuneJobStatus:
    if status.publishing:  # The address that was to be tried again may have been removed from the spec.
        status = changed(status, publishing=changed(status.publishing, retry_at=None))
    if not status.unpublished:
        return as_succeeded(observed, status, " ".join(f"Published to {e.uri}." for e in status.published or ()))
    first = status.unpublished[0]
    advice = f"The result is kept, and `kubectl finetune publish {observed.job.name}` tries again."
    if first.reason not in (Reason.PUBLISH_CONFLICT, Reason.WORSE_THAN_BASE):
        advice += " To change spec.pod for that, use `submit --replace`, which does not train again."
    message = followed_by(f"Not published to {first.uri}: {first.message}", advice)
    return as_succeeded(observed, status, Cause(reason=first.reason, message=message, field=first.field))
