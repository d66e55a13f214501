"""Why an attempt's pods have not all started, and when to give up on them."""

from collections.abc import Sequence

from finetune_api.plan import Plan
from finetune_api.reasons import Reason
from finetune_api.status import Attempt, Cause, FineTuneJobStatus
from finetune_operator.decisions.endings import restart_or_fail
from finetune_operator.decisions.observed import Decision, Observed, after
from finetune_operator.decisions.planning import plan_elsewhere
from finetune_operator.inputs.kubelet_messages import lacks_secret_for_variable, lacks_secret_for_volume, names_object
from finetune_operator.inputs.records import CLAIM_NOT_CREATED, Notice, PodRecord
from finetune_operator.manifests.children import VOLCANO
from finetune_operator.manifests.volumes import REGISTRY_VOLUME

# While a container cannot start, its pod and all of its peers keep their GPUs, so these have a time limit.
CONTAINER_START_FAILURES = (
    Reason.IMAGE_PULL_FAILED,
    Reason.SECRET_NOT_FOUND,
    Reason.CONTAINER_NOT_STARTED,
    Reason.VOLUME_NOT_MOUNTED,
    Reason.DEVICE_NOT_PREPARED,
)

_PULL_ERRORS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "RegistryUnavailable")
_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")


def find_obstacle(observed: Observed, attempt: Attempt, expected_pods: int) -> Cause | None:
    child, pods = observed.child_of(attempt), observed.active_pods(attempt)
    if child and child.suspended:
        message = f"The queue has not admitted the Job {child.name} yet."
        if why := observed.queue_messages.get(child.uid):
            message = f"Kueue: {why}"
        return Cause(reason=Reason.WAITING_FOR_QUEUE, message=message)
    if len(pods) < expected_pods and attempt.stage == "train" and (warning := observed.warnings.get(attempt.uid)):
        return Cause(reason=Reason.ADMISSION_REFUSED, message=warning.message, field="spec.pod")
    found = [obstacle for pod in pods if (obstacle := _obstacle_of_pod(observed, pod, attempt))]
    return min(found, key=lambda cause: cause.reason not in CONTAINER_START_FAILURES, default=None)


def _obstacle_of_pod(observed: Observed, pod: PodRecord, attempt: Attempt) -> Cause | None:
    def cause(reason: Reason, notice: Notice, field: str | None) -> Cause:
        return Cause(reason=reason, message=notice.message or notice.reason, field=field, pod=pod.name)

    if pod.unscheduled and pod.unscheduled.reason == "SchedulingGated":
        return cause(Reason.WAITING_FOR_QUEUE, pod.unscheduled, None)
    warning = observed.warnings.get(pod.uid)
    # The scheduler does not try a pod that lacks a claim, so the pod's own status says nothing.
    if warning and warning.reason == CLAIM_NOT_CREATED and pod.node is None and not pod.device_claims:
        return cause(Reason.ADMISSION_REFUSED, warning, "spec.resources")
    if pod.unscheduled:
        field = "spec.resources" if attempt.stage == "train" else "spec.pod"
        return cause(Reason.UNSCHEDULABLE, pod.unscheduled, field)
    if pod.waiting is None:
        return None
    if pod.waiting.reason in _PULL_ERRORS:
        return cause(Reason.IMAGE_PULL_FAILED, pod.waiting, "spec.pod.image")
    if pod.waiting.reason not in _ORDINARY_WAITS:
        if lacks_secret_for_variable(pod.waiting):
            env_from = [source.secret_ref.name for source in observed.spec.pod.env_from if source.secret_ref]
            field = "envFrom" if any(names_object(pod.waiting, name) for name in env_from) else "env"
            return cause(Reason.SECRET_NOT_FOUND, pod.waiting, f"spec.pod.{field}")
        return cause(Reason.CONTAINER_NOT_STARTED, pod.waiting, "spec.pod")
    if warning is None or warning.reason == CLAIM_NOT_CREATED:
        return None
    if warning.reason == "FailedPrepareDynamicResources":
        claims = " and ".join(pod.device_claims) or "a claim"
        message = f"The DRA driver on node {pod.node} cannot prepare {claims}: {warning.message}"
        return Cause(reason=Reason.DEVICE_NOT_PREPARED, message=message, pod=pod.name)
    if warning.reason == "FailedCreatePodSandBox":
        return cause(Reason.CONTAINER_NOT_STARTED, warning, None)
    if names_object(warning, REGISTRY_VOLUME):
        advice = f"{warning.message}. Create it with `kubectl create secret docker-registry`."
        return Cause(reason=Reason.SECRET_NOT_FOUND, message=advice, field="spec.registrySecret", pod=pod.name)
    reason = Reason.SECRET_NOT_FOUND if lacks_secret_for_volume(warning) else Reason.VOLUME_NOT_MOUNTED
    return cause(reason, warning, "spec.pod.volumes")


def late_pods(pods: Sequence[PodRecord]) -> str | None:
    """Returns a message that names the pods that the others wait for, if some run and some do not."""
    late = [pod for pod in pods if not pod.running]
    if not late or len(late) == len(pods):
        return None
    more = f" and {len(late) - 1} more" if len(late) > 1 else ""
    return f"Waiting for pod {late[0].name} on node {late[0].node or '(none yet)'}{more}."


def _released(observed: Observed, status: FineTuneJobStatus, attempt: Attempt, message: str) -> Decision:
    return Decision(restart_or_fail(observed, status, attempt, Cause(reason=Reason.RELEASED, message=message)))


def release_or_wait(observed: Observed, status: FineTuneJobStatus, attempt: Attempt) -> Decision:
    """Gives up the nodes of an attempt that is not fully scheduled, or else says when to look again."""
    child, timing = observed.child_of(attempt), observed.settings.timing
    if not (status.plan and attempt.blocked_since and child) or child.queued:
        return Decision(status)
    replan_at = after(attempt.blocked_since, timing.replan)
    overdue = status.reason == Reason.UNSCHEDULABLE and observed.now >= replan_at
    if overdue and (plan := plan_elsewhere(observed, status, status.plan)):
        message = f"The pods stayed unschedulable while other {plan.gpu or 'CPU'} nodes have room."
        return _released(observed, status, attempt, message)
    pods = observed.pods_of(attempt)
    placed = sum(pod.node is not None for pod in pods)
    if not 0 < placed < status.plan.nodes or observed.spec.pod.scheduler_name == VOLCANO:
        return Decision(status, wake_at=[replan_at])
    # Two jobs that hold half a pool each must not both give up at the same moment.
    since = max([attempt.blocked_since, *(pod.placed_at for pod in pods if pod.placed_at)])
    timeout = timing.partly_scheduled * (1 + observed.jitter(attempt) / 2)
    if _nodes_may_be_booting(observed, attempt, status.plan):
        timeout = max(timeout, timing.node_boot)
    release_at = after(since, timeout)
    if observed.now < release_at:
        return Decision(status, wake_at=[replan_at, release_at])
    message = f"Only {placed} of {status.plan.nodes} pods were placed, so their nodes were released. {status.message}"
    return _released(observed, status, attempt, message)


def _nodes_may_be_booting(observed: Observed, attempt: Attempt, plan: Plan) -> bool:
    """Returns whether an autoscaler may still be adding nodes for the attempt.

    Releasing nodes then would let the autoscaler remove them as empty, and the gang would never be complete.
    """
    joined = observed.fleet.last_node_joined
    return observed.fleet.is_declared(plan.pool) or (joined is not None and joined > attempt.created_at)
