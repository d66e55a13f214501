"""Chooses which grown jobs of a pool shrink, and how far, so that the jobs that wait there can start.

Every grown job computes the same answer from the same records, and acts on its own part of it.
"""

import math
from collections import Counter
from dataclasses import dataclass

from finetune_api.elastic import Size
from finetune_api.plan import Plan
from finetune_api.reasons import Reason
from finetune_api.status import FineTuneJobStatus, Phase
from finetune_operator.decisions.completion import gpu_quota_key
from finetune_operator.decisions.holding import resizes_in
from finetune_operator.decisions.neighbours import resize_in_progress
from finetune_operator.decisions.observed import Observed, after
from finetune_operator.decisions.planning import plan_where
from finetune_operator.decisions.room import held_gpus, is_waiting, placed_pods, queue_quota, reach_of
from finetune_operator.decisions.sizes import restart_seconds, smaller_sizes
from finetune_operator.placement.options import PoolOption
from finetune_operator.placement.pools import Pool

_MAX_JOBS_SERVED = 32
"""The most waiting jobs that get room in one round, which bounds the time of a decision."""
_CACHE_SECONDS = 5

Account = tuple[str, str]
"""The kind and the name of what has a quota: a ClusterQueue or a namespace."""


@dataclass(frozen=True)
class _Need:
    """What a waiting job needs."""

    names: frozenset[str]
    nodes: int
    per_node: int
    account: Account | None
    lacking_quota: float


@dataclass
class _Donor:
    """A grown job, and the size that it has been given so far."""

    held: dict[str, int]
    sizes: list[Size]
    """Its smaller sizes, followed by its current one."""
    accounts: set[Account]
    index: int

    def gpus_on_nodes(self) -> dict[str, int]:
        """A job that shrinks prefers the nodes of its first pods."""
        size = self.sizes[self.index]
        return {name: size.per_node if rank < size.nodes else 0 for rank, name in enumerate(self.held)}


class _Ledger:
    """The GPUs and the quota that would be free after the shrinking that has been chosen so far."""

    def __init__(self, free: Counter[str]) -> None:
        self.free = free
        self.returned: Counter[Account] = Counter()
        self._need: _Need | None = None
        self._roomy: set[str] = set()

    def move(self, donor: _Donor, index: int) -> None:
        before, gpus_before = donor.gpus_on_nodes(), donor.sizes[donor.index].gpus
        donor.index = index
        self.returned.update(dict.fromkeys(donor.accounts, gpus_before - donor.sizes[index].gpus))
        for name, gpus in donor.gpus_on_nodes().items():
            self.free[name] += before[name] - gpus
            if self._has_room(name):
                self._roomy.add(name)
            else:
                self._roomy.discard(name)

    def _has_room(self, name: str) -> bool:
        return self._need is not None and name in self._need.names and self.free[name] >= self._need.per_node

    def _is_met(self, need: _Need) -> bool:
        has_quota = need.account is None or self.returned[need.account] >= need.lacking_quota
        return has_quota and len(self._roomy) >= need.nodes

    def serve(self, need: _Need, donors: list[_Donor]) -> bool:
        """Shrinks donors until the need is met, and books its GPUs. If it cannot be met, no donor shrinks for it."""
        self._need = need
        self._roomy = set(filter(self._has_room, self.free))
        shrunk = []
        # Jobs that already shrink come first, and then those with the most extra GPUs, so that few jobs restart.
        for donor in sorted(donors, key=lambda one: (one.index == len(one.sizes) - 1, -_extra_gpus(one))):
            if self._is_met(need):
                break
            shrunk.append((donor, donor.index))
            self.move(donor, 0)
        is_met = self._is_met(need)
        # Each then keeps as much as it can, which is everything if its GPUs were of no use.
        for donor, before in reversed(shrunk):
            for index in range(before, -1, -1):
                self.move(donor, index)
                if not is_met or self._is_met(need):
                    break
        if is_met:
            fullest = sorted(self._roomy, key=lambda name: (self.free[name], name))[: need.nodes]
            self.free.subtract(dict.fromkeys(fullest, need.per_node))
            if need.account:
                self.returned[need.account] -= min(self.returned[need.account], need.nodes * need.per_node)
        return is_met


def _extra_gpus(donor: _Donor) -> int:
    return donor.sizes[donor.index].gpus - donor.sizes[0].gpus


def size_to_shrink_to(observed: Observed, pool: Pool) -> Size | None:
    """Returns the size to which this grown job has to shrink now, or None."""
    jobs = observed.neighbours.in_pool(pool.id)
    if not jobs.starting or any(resize.grows for _, resize in resizes_in(observed, pool.id)):
        return None
    # A recent answer is trusted only if it leaves this job alone. A job that it names computes the answer again.
    viewpoint = observed.job.namespace if observed.rules.quotas else None
    if cached := jobs.last_shrinking.get(viewpoint):
        computed_at, uids = cached
        if observed.now < after(computed_at, _CACHE_SECONDS) and observed.job.uid not in uids:
            return None
    shrinking = _shrinking_jobs(observed, pool)
    jobs.last_shrinking[viewpoint] = observed.now, shrinking.keys()
    return shrinking.get(observed.job.uid)


def _shrinking_jobs(observed: Observed, pool: Pool) -> dict[str, Size]:
    jobs = observed.neighbours.in_pool(pool.id)
    oldest_first = sorted(jobs.starting.values(), key=lambda job: (job.status.start_time or observed.now, job.uid))
    waiting = [(other, need) for other in map(observed.about, oldest_first) if (need := _need_of(other, observed))]
    if not waiting:
        return {}
    ledger, donors = _Ledger(pool.free_by_node()), {}
    for other, _ in waiting:
        ledger.free.update(held_gpus(other))  # A job with only some of its nodes withdraws from them during a resize.
    for uid, job in sorted(jobs.grown.items()):
        other, resize = observed.about(job), resize_in_progress(job.status)
        donor = _as_donor(other)
        if donor and resize and job.status.attempt and job.status.attempt.number == resize.attempt:
            ledger.move(donor, sum(size.gpus < resize.to.gpus for size in donor.sizes[:-1]))
        elif donor and _can_shrink(other):
            donors[uid] = donor
    served, hopeless = 0, set()
    for _, need in waiting:
        if need in hopeless or served == _MAX_JOBS_SERVED:
            continue
        if ledger.serve(need, list(donors.values())):
            served += 1
        else:
            hopeless.add(need)
    return {uid: donor.sizes[donor.index] for uid, donor in donors.items() if donor.index < len(donor.sizes) - 1}


def _need_of(other: Observed, viewer: Observed) -> _Need | None:
    """Returns what a job needs, or None unless it has waited for a while and for a lack of GPUs or of GPU quota."""
    status, plan, timing = other.job.status, other.job.status.plan, other.settings.timing
    if not (plan and is_waiting(other) and (reach := reach_of(other, plan))):
        return None
    if status.phase == Phase.QUEUED:
        # By then it has also looked for room in other pools.
        since = status.attempt.blocked_since if status.attempt else None
        if since is None or other.now < after(since, min(timing.replan, timing.resize)):
            return None
    account, lacking = None, 0.0
    if other.queue and (status.reason == Reason.WAITING_FOR_QUEUE or status.phase == Phase.PENDING):
        account = "ClusterQueue", other.queue.cluster_queue
        lacking = plan.gpus - max(0, queue_quota(other, reach.pool).free)
    elif other.job.namespace == viewer.job.namespace:  # Only the rules of the deciding job's namespace are read.
        account = "Namespace", other.job.namespace
        lacking = _lacking_namespace_quota(other, plan, viewer)
    if lacking <= 0:
        has_room = reach.nodes_with_room(plan.processes_per_node, held_gpus(other)) >= plan.nodes
        if has_room or status.reason == Reason.ADMISSION_REFUSED:
            return None  # It waits for something that no other job's GPUs would give it.
    return _Need(reach.selection.names, plan.nodes, plan.processes_per_node, account if lacking > 0 else None, lacking)


def _lacking_namespace_quota(other: Observed, plan: Plan, viewer: Observed) -> float:
    key, attempt = gpu_quota_key(plan), other.job.status.attempt
    quotas = viewer.rules.quotas_for(other.spec.pod.priority_class_name)
    left = min((quota.hard[key] - quota.used.get(key, 0) for quota in quotas if key in quota.hard), default=math.inf)
    # A quota counts a pod from its creation, but a DRA claim only while the claim exists.
    admitted = len(other.live_pods(attempt)) if attempt and not plan.pod.gpu_claim else placed_pods(other)
    return max(0, (plan.nodes - admitted) * plan.processes_per_node - left)


def _as_donor(other: Observed) -> _Donor | None:
    plan, smaller, held = other.job.status.plan, smaller_sizes(other.job.status), held_gpus(other)
    if not (plan and smaller and len(held) == plan.nodes and (reach := reach_of(other, plan))):
        return None
    # Its new pods cannot return to a node that has been cordoned since, so it keeps the other nodes.
    usable = reach.selection.names.intersection(held)
    held = {name: held[name] for name in sorted(held, key=lambda name: name not in usable)}
    if not (smaller := [size for size in smaller if size.nodes <= len(usable)]):
        return None
    accounts = {("Namespace", other.job.namespace)}
    if other.queue:
        accounts.add(("ClusterQueue", other.queue.cluster_queue))
    current = Size(gpus=plan.gpus, nodes=plan.nodes, speedup=1)
    return _Donor(held, [*smaller, current], accounts, index=len(smaller))


def _can_shrink(other: Observed) -> bool:
    """A job that is about to end frees its GPUs sooner if it is left alone."""
    status = other.job.status
    if status.phase != Phase.RUNNING or other.spec.stop or resize_in_progress(status):
        return False
    left = status.progress.seconds_left if status.progress else None
    return left is None or left > restart_seconds(status)


def has_sibling_without_quota(observed: Observed, pool: str | None) -> bool:
    """Returns whether a job in the same namespace may be waiting for the ResourceQuota that this job uses."""
    return any(
        job.namespace == observed.job.namespace and job.status.reason == Reason.ADMISSION_REFUSED
        for job in observed.neighbours.in_pool(pool).starting.values()
    )


def plan_beside_grown_jobs(observed: Observed, status: FineTuneJobStatus, plan: Plan) -> Plan:
    """Moves a job that would wait in a busy pool to one in which grown jobs can make room for it."""
    pools = observed.neighbours.pools_with_grown_jobs
    if not pools - {plan.pool} or observed.queue or (reach := reach_of(observed, plan)) is None:
        return plan
    if reach.nodes_with_room(plan.processes_per_node, {}) >= plan.nodes:
        return plan
    extra = {pool: _extra_gpus_by_node(observed, pool) for pool in pools}
    if reach.nodes_with_room(plan.processes_per_node, extra.get(plan.pool, {})) >= plan.nodes:
        return plan

    def gets_room(option: PoolOption) -> bool:
        pool, allocation = option.candidate.pool, option.allocation
        if pool.id not in extra or option.shards_over_tcp or not option.job.sizing.has_margin:
            return False
        return pool.nodes_with_room(option.candidate.selection, allocation.per_node, extra[pool.id]) >= allocation.nodes

    found = plan_where(observed, status, observed.spec, gets_room)
    return found[0].with_reason("the room is what jobs with resources.maxGpus give back") if found else plan


def _extra_gpus_by_node(observed: Observed, pool: str | None) -> Counter[str]:
    ledger = _Ledger(Counter())
    for job in observed.neighbours.in_pool(pool).grown.values():
        if donor := _as_donor(observed.about(job)):
            ledger.move(donor, 0)
    return ledger.free
