"""Decides when a job with resources.maxGpus grows, gives GPUs back, or returns from a size that does not work.

A resize takes these steps. Each is stored in the status, so the operator may restart between any two:

1. The job announces it in `status.elastic.resize`, and other jobs get out of its way, as holding.py describes.
2. The attempt ends with the reason Resized, and its pods save a checkpoint.
3. The next attempt is planned at the new size, or at the largest smaller one that still has room.
4. Once its pods have nodes, the other jobs go on. If it is above `gpus` and cannot start or take a step, the job is
   resized back.
"""

from datetime import datetime

from finetune_api.elastic import ElasticStatus, Resize, Size
from finetune_api.plan import Plan
from finetune_api.reasons import Reason
from finetune_api.status import Attempt, Cause, FineTuneJobStatus, Phase
from finetune_operator.decisions.causes import uncertain_until
from finetune_operator.decisions.endings import as_restarting
from finetune_operator.decisions.giving_back import has_sibling_without_quota, size_to_shrink_to
from finetune_operator.decisions.holding import could_take_gpus, held_until, others_have_withdrawn, resizes_in
from finetune_operator.decisions.neighbours import resize_in_progress
from finetune_operator.decisions.observed import Decision, Observed, after
from finetune_operator.decisions.room import Reach, held_gpus, is_waiting, placed_pods, queue_quota, reach_of
from finetune_operator.decisions.sizes import (
    plan_with_room,
    restart_seconds,
    smaller_sizes,
    why_no_larger_size,
    with_sizes,
)
from finetune_operator.decisions.updates import changed, followed_by
from finetune_operator.inputs.settings import USUAL_GRACE_SECONDS
from finetune_operator.placement.quantities import count

_REPAYMENT = 2
"""How many restarts the time saved by growing must be worth. The job may have to pay a second one to shrink."""
_MAX_DOUBLINGS = 6
_MAX_RESIZES_AT_ONCE = 16
"""No job grows while so many of its pool are being resized, since they all write checkpoints and hold up others."""
_SCHEDULING_SECONDS = 120
"""How long other jobs wait for the new pods to get nodes, once the old pods' grace period is over."""
_OUT_OF_MEMORY = (Reason.GPU_OUT_OF_MEMORY, Reason.HOST_OUT_OF_MEMORY)


def resize(observed: Observed, status: FineTuneJobStatus, attempt: Attempt, cause: Cause | None) -> Decision:
    """Returns the status with the next step of resizing. If its attempt has not ended, it is supervised as usual.

    `cause` says why the attempt's pods are stopping, if they are.
    """
    plan, timing = status.plan, observed.settings.timing
    if observed.spec.resources.max_gpus is None or plan is None:
        return Decision(changed(status, elastic=None) if status.elastic else status)
    if cause:
        is_certain = uncertain_until(observed, attempt, cause) is None
        return Decision(_after_failure(observed, status, attempt, cause) if is_certain else status)
    # Nothing wakes a running job when GPUs come free or a job begins to wait, so it looks for itself.
    look_at = after(observed.now, min(timing.replan, timing.resize))
    announced = resize_in_progress(status)
    if announced and announced.attempt == attempt.number:
        return Decision(_stop_when_clear(observed, status, plan, announced), wake_at=[after(observed.now, 1)])
    if attempt.running_since is None and (give_up_at := _give_up_at(observed, attempt)):
        if observed.now >= give_up_at:
            return Decision(_after_not_starting(observed, status, attempt, plan), wake_at=[look_at])
        look_at = min(look_at, give_up_at)
    if announced:
        return Decision(_without_hold(status) if placed_pods(observed) >= plan.nodes else status, wake_at=[look_at])
    if attempt.running_since is None or observed.spec.stop:
        return Decision(status, wake_at=[look_at])
    if (reach := reach_of(observed, plan)) is None:
        message = "It does not grow, because its plan is for a pool that an autoscaler adds nodes to, or that is gone."
        return Decision(changed(status, elastic=changed(_elastic(status), message=message)), wake_at=[look_at])
    if plan.extra_gpus and (size := size_to_shrink_to(observed, reach.pool)):
        return Decision(_giving_back(observed, status, attempt, size))
    if not _has_stepped(status, attempt):
        return Decision(status, wake_at=[look_at])
    status = _with_growth(observed, status, attempt, plan, reach)
    return Decision(status, wake_at=[look_at, _grow_at(observed, _elastic(status))])


def plan_after_resize(observed: Observed, status: FineTuneJobStatus) -> Plan | None:
    """Returns the plan that a resize leads to. After any other end of an attempt, the job starts on `gpus` again."""
    elastic = status.elastic
    if not (elastic and elastic.resize and status.plan and status.reason == Reason.RESIZED):
        return None
    sizes = [size for size in reversed(elastic.sizes) if size.gpus <= elastic.resize.to.gpus]
    return next(filter(None, (plan_with_room(observed, status, size) for size in sizes)), None)


def depends_on_rules(observed: Observed, decision: Decision) -> bool:
    """Returns whether the decision has to be made again with the namespace's quotas, which cost two requests."""
    old, new = observed.job.status, decision.status
    if not (new.elastic and new.plan):
        return False
    announced, before = resize_in_progress(new), resize_in_progress(old)
    if announced:
        return before is None or before.attempt != announced.attempt
    return (
        new.phase == Phase.RUNNING and bool(new.plan.extra_gpus) and has_sibling_without_quota(observed, new.plan.pool)
    )


def _elastic(status: FineTuneJobStatus) -> ElasticStatus:
    return status.elastic or ElasticStatus()


def _has_stepped(status: FineTuneJobStatus, attempt: Attempt) -> bool:
    return bool(attempt.stepping_since and status.progress and status.progress.step > _first_step(attempt))


def _first_step(attempt: Attempt) -> int:
    return max(attempt.checkpoint_step, attempt.resumed_from_step or 0)


def _growth_before(status: FineTuneJobStatus, attempt: Attempt) -> Resize | None:
    """Returns the resize that led to this attempt, if it was meant to grow the job."""
    last = _elastic(status).resize
    return last if last and last.grows and last.attempt == attempt.number - 1 else None


def _hold_until(observed: Observed, plan: Plan) -> datetime:
    return after(observed.now, (plan.pod.grace_seconds or USUAL_GRACE_SECONDS) + _SCHEDULING_SECONDS)


def _announced(observed: Observed, status: FineTuneJobStatus, size: Size, why: str) -> FineTuneJobStatus:
    plan, attempt, elastic = status.plan, status.attempt, _elastic(status)
    assert plan
    assert attempt
    verb = "Growing" if size.gpus > plan.gpus else "Shrinking"
    announced = Resize(
        attempt=attempt.number,
        from_gpus=plan.gpus,
        to=size,
        message=followed_by(f"{verb} from {plan.gpus} to {count(size.gpus, 'GPU')}", why),
        hold_until=_hold_until(observed, plan),
        shares_quota=bool(observed.rules.quotas),
    )
    return changed(status, elastic=changed(elastic, resize=announced, room_since=None, message=None))


def _without_hold(status: FineTuneJobStatus) -> FineTuneJobStatus:
    elastic = _elastic(status)
    return changed(status, elastic=changed(elastic, resize=elastic.resize and changed(elastic.resize, hold_until=None)))


def _stop_when_clear(observed: Observed, status: FineTuneJobStatus, plan: Plan, announced: Resize) -> FineTuneJobStatus:
    is_late = announced.hold_until is None or observed.now >= announced.hold_until
    is_off = is_late or (observed.spec.stop and status.phase == Phase.RUNNING)
    if announced.grows and not is_off:
        reach = reach_of(observed, plan)
        is_off = reach is None or announced.to not in _sizes_to_grow_to(observed, status, plan, reach)[0]
    if is_off:
        return changed(status, elastic=changed(_elastic(status), resize=None))
    if not others_have_withdrawn(observed, plan.pool, announced):
        return status
    has_stepped = status.attempt and _has_stepped(status, status.attempt)
    return _stopped(observed, status, status.progress.step if has_stepped and status.progress else 0)


def _stopped(observed: Observed, status: FineTuneJobStatus, step_to_save: int = 0) -> FineTuneJobStatus:
    elastic = _elastic(status)
    assert elastic.resize
    assert status.plan
    announced = changed(elastic.resize, hold_until=_hold_until(observed, status.plan), step=step_to_save)
    status = changed(status, elastic=changed(elastic, resize=announced, resizes=elastic.resizes + 1))
    return as_restarting(observed, status, Cause(reason=Reason.RESIZED, message=announced.message), delay=0)


def _give_up_at(observed: Observed, attempt: Attempt) -> datetime | None:
    """Returns when an attempt that does not run stops counting on the size that it was given."""
    timing, child = observed.settings.timing, observed.child_of(attempt)
    if attempt.blocked_since:
        return after(attempt.blocked_since, timing.replan)
    return after(child.started_at or child.created_at, timing.container_start) if child else None


def _after_not_starting(
    observed: Observed, status: FineTuneJobStatus, attempt: Attempt, plan: Plan
) -> FineTuneJobStatus:
    if not smaller_sizes(status):
        # It now waits for its `gpus` as any job does, and other grown jobs may make room for it.
        return _without_hold(status) if resize_in_progress(status) else status
    return _going_back(observed, status, attempt, f"The pods for {plan.gpus} did not start: {status.message}")


def _after_failure(observed: Observed, status: FineTuneJobStatus, attempt: Attempt, cause: Cause) -> FineTuneJobStatus:
    """Resizes a grown job back if it ran out of memory, or failed before its first step.

    If the size was not to blame, the failure recurs at the smaller size and is handled there as any other.
    """
    is_memory = cause.reason in _OUT_OF_MEMORY
    if not (smaller_sizes(status) and status.plan) or (_has_stepped(status, attempt) and not is_memory):
        return _without_hold(status) if resize_in_progress(status) else status
    if is_memory:
        status = changed(status, elastic=changed(_elastic(status), out_of_memory_gpus=status.plan.gpus))
    why = f"The larger plan failed with {cause.reason}: {cause.message}"
    return _stopped(observed, _going_back(observed, changed(status, failure=cause), attempt, why))


def _going_back(observed: Observed, status: FineTuneJobStatus, attempt: Attempt, why: str) -> FineTuneJobStatus:
    sizes, elastic, growth = smaller_sizes(status), _elastic(status), _growth_before(status, attempt)
    before = [size for size in sizes if growth and size.gpus <= growth.from_gpus]
    status = changed(status, elastic=changed(elastic, setbacks=elastic.setbacks + 1))
    return _announced(observed, status, before[-1] if before else sizes[0], why)


def _giving_back(observed: Observed, status: FineTuneJobStatus, attempt: Attempt, size: Size) -> FineTuneJobStatus:
    if _growth_before(status, attempt):
        elastic = _elastic(status)
        has_lasted = observed.now >= after(attempt.created_at, _REPAYMENT * observed.settings.timing.resize)
        status = changed(status, elastic=changed(elastic, setbacks=0 if has_lasted else elastic.setbacks + 1))
    return _announced(observed, status, size, "Another job is waiting for the others.")


def _seconds_before_growing(observed: Observed, elastic: ElasticStatus) -> int:
    return observed.settings.timing.resize << min(elastic.setbacks, _MAX_DOUBLINGS)


def _grow_at(observed: Observed, elastic: ElasticStatus) -> datetime | None:
    return after(elastic.room_since, _seconds_before_growing(observed, elastic)) if elastic.room_since else None


def _with_growth(
    observed: Observed, status: FineTuneJobStatus, attempt: Attempt, plan: Plan, reach: Reach
) -> FineTuneJobStatus:
    elastic, growth = _elastic(status), _growth_before(status, attempt)
    if elastic.listed_in_attempt != attempt.number:
        fell_short = growth is not None and plan.gpus <= growth.from_gpus
        elastic = changed(elastic, room_since=None, setbacks=elastic.setbacks + fell_short)
        if elastic.resize and elastic.resize.step > _first_step(attempt):
            elastic = changed(elastic, lost_steps=True)
    elastic = with_sizes(observed, status, elastic, reach)
    sizes, obstacle = _sizes_to_grow_to(observed, changed(status, elastic=elastic), plan, reach)
    if not sizes:
        elastic = changed(elastic, room_since=None, message=obstacle and f"It does not grow, because {obstacle}.")
    elif elastic.room_since is None:
        message = f"It grows once a larger size has had room for {_seconds_before_growing(observed, elastic):,} s."
        elastic = changed(elastic, room_since=observed.now, message=message)
    status = changed(status, elastic=elastic)
    grow_at = _grow_at(observed, elastic)
    if grow_at is None or observed.now < grow_at:
        return status
    others = list(resizes_in(observed, plan.pool))
    largest = plan.model_copy(update={"nodes": sizes[-1].nodes})
    if len(others) >= _MAX_RESIZES_AT_ONCE or held_until(observed, largest):
        return status
    for size in reversed(sizes):
        if (larger := plan_with_room(observed, status, size)) is None:
            continue
        why = f"That should be {size.speedup / _speedup(elastic, plan):.1f} times as fast."
        growing = _announced(observed, status, size, why)
        announced = resize_in_progress(growing)
        assert announced
        # A job that is being resized does not wait for this one, so it must not be able to take this one's nodes.
        is_crowded = any(could_take_gpus(other, larger, observed, announced) for other, _ in others)
        return status if is_crowded else growing
    # A plan search is costly, so it is repeated only after another wait.
    message = "It does not grow, because a ResourceQuota or LimitRange forbids it, or the free nodes are too far apart."
    return changed(status, elastic=changed(elastic, room_since=observed.now, message=message))


def _speedup(elastic: ElasticStatus, plan: Plan) -> float:
    return max(size.speedup for size in elastic.sizes if size.gpus <= plan.gpus)


def _sizes_to_grow_to(
    observed: Observed, status: FineTuneJobStatus, plan: Plan, reach: Reach
) -> tuple[list[Size], str | None]:
    """Returns the larger sizes that would repay a restart and have enough free GPUs now, or why there is none."""
    elastic, queue, progress = _elastic(status), observed.queue, status.progress
    if not (sizes := [size for size in elastic.sizes if size.gpus > plan.gpus]):
        return [], why_no_larger_size(observed, elastic, plan)
    if not (progress and (left := progress.seconds_left)):
        return [], None
    if elastic.lost_steps:
        return [], "the checkpoint of an earlier resize was not saved"
    # The planner's stop_seconds includes a step too, but real steps may be much slower than it expects.
    step_seconds = left / max(1, progress.total_steps - progress.step)
    if max(plan.stop_seconds or 0, step_seconds) > (plan.pod.grace_seconds or USUAL_GRACE_SECONDS):
        return [], "a step and its checkpoint take longer than the grace period, the chart's timing.gracePeriod"
    speedup, cost = _speedup(elastic, plan), _REPAYMENT * restart_seconds(status)
    if not (sizes := [size for size in sizes if left * (1 - speedup / size.speedup) >= cost]):
        return [], "it ends too soon to repay a restart"
    free_quota = queue_quota(observed, reach.pool).free
    sizes = [size for size in sizes if size.gpus <= plan.gpus + free_quota]
    if not sizes or (queue and queue.pending_workloads):
        return [], "its queue has no quota to spare"
    held = held_gpus(observed)
    sizes = [size for size in sizes if reach.nodes_with_room(size.per_node, held) >= size.nodes]
    if not sizes or _is_contested(observed, reach):
        return [], "other jobs use or wait for the GPUs"
    return sizes, None


def _is_contested(observed: Observed, reach: Reach) -> bool:
    """Returns whether another job is trying to get GPUs on the same nodes.

    A job that has stopped trying until all of its nodes are free does not count. The GPUs would stay idle for it, and
    it gets them back as soon as that lets it start.
    """
    for job in observed.neighbours.in_pool(reach.pool.id).starting.values():
        other, status, plan = observed.about(job), job.status, job.status.plan
        has_stopped_trying = status.phase == Phase.PENDING and status.reason != Reason.WAITING_FOR_RESIZE
        if has_stopped_trying or not (plan and is_waiting(other) and (theirs := reach_of(other, plan))):
            continue
        lacks_quota = status.reason == Reason.WAITING_FOR_QUEUE and queue_quota(other, reach.pool).free < plan.gpus
        lacks_nodes = theirs.nodes_with_room(plan.processes_per_node, held_gpus(other)) < plan.nodes
        if lacks_nodes and not lacks_quota and reach.overlaps(theirs):
            return True
    return False
