"""Counts the nodes and the quota that a job could have, without a plan search."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from finetune_api.plan import GpuToleration, Plan
from finetune_api.reasons import Reason
from finetune_api.spec.pod import Toleration
from finetune_operator.decisions.observed import Observed
from finetune_operator.decisions.planning import limits_of
from finetune_operator.placement.candidates import constraints_of
from finetune_operator.placement.pools import NodeSelection, Pool
from finetune_operator.placement.queues import Quota
from finetune_operator.placement.selectors import Requirement


class Reach(NamedTuple):
    """The nodes on which a plan's pods could be scheduled if their GPUs were free."""

    pool: Pool
    selection: NodeSelection

    def nodes_with_room(self, gpus: int, released: Mapping[str, int]) -> int:
        return self.pool.nodes_with_room(self.selection, gpus, released)

    def overlaps(self, other: "Reach") -> bool:
        return not self.selection.names.isdisjoint(other.selection.names)


def reach_of(observed: Observed, plan: Plan) -> Reach | None:
    """Returns None if the plan's pool is gone, or is a declared one whose nodes an autoscaler has yet to add."""
    pool = observed.fleet.find_pool(plan.pool)
    if pool is None or pool.kind.declared:
        return None
    pod = observed.spec.pod
    constraints = constraints_of(pool, pod, observed.fleet, limits_of(observed))
    pins = (Requirement(pin.key, pin.operator, pin.values or ()) for pin in plan.pod.match_expressions)
    tolerations: tuple[Toleration | GpuToleration, ...] = (*pod.tolerations, *plan.pod.tolerations)
    return Reach(
        pool, pool.select(replace(constraints, selector=(*constraints.selector, *pins), tolerations=tolerations))
    )


def held_gpus(observed: Observed) -> dict[str, int]:
    """Returns the GPUs that count as used by the job's latest attempt, by node and in the order of its pods."""
    attempt, plan = observed.job.status.attempt, observed.job.status.plan
    if not (attempt and plan):
        return {}
    # A pod's DRA claim is released some time after the pod has ended.
    may_have_claims = plan.pod.gpu_claim and attempt.cause and attempt.cause.reason == Reason.RESIZED
    return {
        pod.node: plan.processes_per_node
        for pod in observed.pods_of(attempt)
        if pod.node and (pod.alive or may_have_claims or pod.uid in observed.fleet.pod_uids)
    }


def placed_pods(observed: Observed) -> int:
    attempt = observed.job.status.attempt
    return sum(pod.node is not None for pod in observed.active_pods(attempt)) if attempt else 0


def queue_quota(observed: Observed, pool: Pool) -> Quota:
    """Returns the best quota that the job's Kueue queue has for the pool. Without a queue there is no limit."""
    flavors = observed.queue.flavors if observed.queue else ()
    quotas = [
        quota
        for flavor in flavors
        if (quota := flavor.quota_for(pool.kind)) and all(pool.names_with(*label) for label in flavor.labels.items())
    ]
    if not quotas:
        return Quota(math.inf, math.inf, math.inf)
    return Quota(*map(max, zip(*quotas, strict=True)))


def is_waiting(observed: Observed) -> bool:
    """Returns whether a job that does not run may be waiting for GPUs or for quota."""
    reasons = (Reason.UNSCHEDULABLE, Reason.RELEASED, Reason.WAITING_FOR_RESIZE, Reason.ADMISSION_REFUSED)
    reason = observed.job.status.reason
    return reason in reasons or (reason == Reason.WAITING_FOR_QUEUE and observed.queue is not None)
