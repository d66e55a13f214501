"""Keeps our other jobs from taking a job's GPUs between its old pods and its new ones.

Kubernetes cannot reserve a GPU, and the scheduler gives a free one to any pending pod at once. So before a job stops
for a resize, the jobs that could take its GPUs withdraw their pods, and they create none until its new pods have nodes.
A job in a queue keeps its pods, because withdrawing them would cost it its place in line.
"""

from collections.abc import Iterator
from datetime import datetime

from finetune_api.elastic import Resize
from finetune_api.plan import Plan
from finetune_api.reasons import Reason
from finetune_api.status import Attempt, Cause, FineTuneJobStatus, Phase
from finetune_operator.decisions.endings import with_attempt_ended
from finetune_operator.decisions.neighbours import resize_in_progress
from finetune_operator.decisions.observed import Decision, Observed, after
from finetune_operator.decisions.room import placed_pods, reach_of
from finetune_operator.decisions.updates import changed, with_phase
from finetune_operator.manifests.children import VOLCANO

_SCHEDULER_ANSWER_SECONDS = 30
_WAITING = Cause(
    reason=Reason.WAITING_FOR_RESIZE, message="Another job in this pool is changing its size. This one starts after it."
)


def resizes_in(observed: Observed, pool: str | None) -> Iterator[tuple[Observed, Resize]]:
    """Yields the other jobs of the pool that are being resized."""
    for job in observed.neighbours.in_pool(pool).resizing.values():
        resize = resize_in_progress(job.status)
        if resize and resize.hold_until and observed.now < resize.hold_until and job.uid != observed.job.uid:
            yield observed.about(job), resize


def could_take_gpus(rival: Observed, plan: Plan, resized: Observed, resize: Resize) -> bool:
    """Returns whether the rival's pods could leave too few nodes or too little quota for the resized job."""
    if resize.shares_quota and rival.job.namespace == resized.job.namespace:
        return True
    if rival.queue and resized.queue and rival.queue.cluster_queue == resized.queue.cluster_queue:
        return True
    assert resized.job.status.plan
    reach, rivals_reach = reach_of(resized, resized.job.status.plan), reach_of(rival, plan)
    if not (reach and rivals_reach and reach.overlaps(rivals_reach)):
        return False
    # The scheduler may put even a small pod on a node that the resized job needs whole. So the rival is harmless only
    # if there is such a node for every pod that is about to be scheduled.
    jobs = resized.neighbours.in_pool(plan.pool)
    pods = {
        uid: job.status.plan.nodes
        for uid, job in jobs.starting.items()
        if job.status.plan and job.status.phase == Phase.QUEUED and job.status.reason != Reason.WAITING_FOR_QUEUE
    }
    pods |= {uid: other.to.nodes for uid, job in jobs.resizing.items() if (other := resize_in_progress(job.status))}
    pods |= {rival.job.uid: plan.nodes, resized.job.uid: resize.to.nodes}
    return reach.nodes_with_room(resize.to.per_node, {}) < sum(pods.values())


def held_until(observed: Observed, plan: Plan) -> datetime | None:
    """Returns the time limit of a resize for which the plan's pods have to wait, or None if they need not."""
    for resized, resize in resizes_in(observed, plan.pool):
        if could_take_gpus(observed, plan, resized, resize):
            return resize.hold_until
    return None


def hold_back(observed: Observed, status: FineTuneJobStatus, plan: Plan) -> Decision | None:
    """Returns the decision for a job that must not have pods with this plan yet, or None if it may."""
    if resize_in_progress(status) or (until := held_until(observed, plan)) is None:
        return None
    status = with_attempt_ended(observed, changed(status, plan=plan), _WAITING)
    return Decision(with_phase(status, Phase.PENDING, _WAITING), wake_at=[until])


def withdraw(observed: Observed, status: FineTuneJobStatus, attempt: Attempt) -> Decision | None:
    """Ends an attempt whose unscheduled pods are in the way of a resize. That counts against nothing."""
    due_at = withdraw_at(observed, status, attempt)
    if status.plan and due_at and observed.now >= due_at and _can_withdraw_pods(observed):
        return hold_back(observed, status, status.plan)
    return None


def withdraw_at(observed: Observed, status: FineTuneJobStatus, attempt: Attempt) -> datetime | None:
    """Returns from when unscheduled pods give way, or None if no job in the pool is being resized.

    New pods first get their chance of a free node. That has a time limit, because nothing reports a pod as blocked if
    no scheduler looks at it, and the resize and all who wait for it would then never go on.
    """
    if not (status.plan and observed.neighbours.in_pool(status.plan.pool).resizing):
        return None
    return attempt.blocked_since or after(attempt.created_at, _SCHEDULER_ANSWER_SECONDS)


def _can_withdraw_pods(observed: Observed) -> bool:
    attempt, plan = observed.job.status.attempt, observed.job.status.plan
    if not (attempt and plan and attempt.stage == "train") or observed.spec.pod.scheduler_name == VOLCANO:
        return False
    child = observed.child_of(attempt)
    if child and child.queued:
        return False
    if attempt.ended_at:
        return any(pod.node is None and not pod.leaving for pod in observed.live_pods(attempt))
    return placed_pods(observed) < plan.nodes


def others_have_withdrawn(observed: Observed, pool: str | None, resize: Resize) -> bool:
    for job in observed.neighbours.in_pool(pool).starting.values():
        rival, plan = observed.about(job), job.status.plan
        if plan and _can_withdraw_pods(rival) and could_take_gpus(rival, plan, observed, resize):
            return False
    return True
