"""Lists the sizes that are worth a resize, and plans the job at one of them."""

from collections.abc import Iterator

from finetune_api.elastic import ElasticStatus, Size
from finetune_api.errors import JobError
from finetune_api.plan import Plan
from finetune_api.status import FineTuneJobStatus
from finetune_operator.decisions.completion import completed_plan, quota_needs
from finetune_operator.decisions.observed import Observed
from finetune_operator.decisions.planning import limits_of, plan_with_gpus
from finetune_operator.decisions.room import Reach, held_gpus, queue_quota
from finetune_operator.decisions.updates import changed
from finetune_operator.placement.affinity import on_nodes
from finetune_operator.placement.options import PoolOption
from finetune_operator.placement.quantities import count

CLEARLY_FASTER = 1.2
"""How many times faster than the next smaller size a size must be, by the planner's estimate."""
_POD_START_SECONDS = 30


def with_sizes(observed: Observed, status: FineTuneJobStatus, elastic: ElasticStatus, reach: Reach) -> ElasticStatus:
    """Lists the sizes once in each attempt, and again when the job can reach more or fewer GPUs."""
    plan, attempt, max_gpus = status.plan, status.attempt, observed.spec.resources.max_gpus
    assert plan
    assert attempt
    assert max_gpus
    in_reach = sum(size.gpus * nodes for size, nodes in reach.selection.sizes)
    most = int(min(max_gpus, in_reach, queue_quota(observed, reach.pool).limit))
    if elastic.out_of_memory_gpus:
        most = min(most, elastic.out_of_memory_gpus - 1)
    if (elastic.listed_in_attempt, elastic.reachable_gpus) == (attempt.number, most):
        return elastic
    sizes = [size for size in elastic.sizes if size.gpus <= plan.gpus] if plan.extra_gpus else []
    sizes = sizes or [Size(gpus=plan.gpus, nodes=plan.nodes, speedup=1)]
    if most > plan.gpus:
        sizes += _faster_sizes(observed, status, sizes[-1], _gpu_counts(reach.selection.sizes[0][0].gpus, most))
    return changed(elastic, sizes=sizes, listed_in_attempt=attempt.number, reachable_gpus=most)


def why_no_larger_size(observed: Observed, elastic: ElasticStatus, plan: Plan) -> str | None:
    """Returns why the list of sizes ends with the plan's, or None if maxGpus ends it."""
    if plan.gpus == observed.spec.resources.max_gpus:
        return None
    if elastic.out_of_memory_gpus:
        return f"it ran out of memory on {elastic.out_of_memory_gpus} GPUs"
    if elastic.reachable_gpus <= plan.gpus:
        return "its pool or its queue has no more GPUs that it can use"
    why = f"no size of up to {elastic.reachable_gpus} GPUs is estimated to be {CLEARLY_FASTER} times as fast"
    if claim := limits_of(observed).single_node_claim:
        return f"only one node can mount the claim {claim}, and on one node {why}"
    return f"{why}. That may take a larger training.batchSize or maxGpus, or a faster network"


def _gpu_counts(node_gpus: int, most: int) -> list[int]:
    """Returns the counts to try: parts of one node, and then whole nodes."""

    def up_to(largest: int) -> set[int]:
        # Batch sizes are mostly such numbers, and they keep the list short.
        round_numbers = {factor << power for factor in (1, 3) for power in range(largest.bit_length())}
        return {number for number in (*round_numbers, largest) if number <= largest}

    return sorted(up_to(min(node_gpus, most)) | {nodes * node_gpus for nodes in up_to(most // node_gpus)})


def _faster_sizes(observed: Observed, status: FineTuneJobStatus, current: Size, counts: list[int]) -> Iterator[Size]:
    def is_usable(option: PoolOption) -> bool:
        return _is_like(status.plan, option)

    if (found := plan_with_gpus(observed, status, current.gpus, is_usable)) is None:
        return
    seconds_at_smallest, last = found[1] * current.speedup, current
    for gpus in counts:
        if gpus <= current.gpus or (found := plan_with_gpus(observed, status, gpus, is_usable)) is None:
            continue
        plan, seconds = found
        size = Size(gpus=gpus, nodes=plan.nodes, speedup=round(seconds_at_smallest / seconds, 2))
        # A job that shrinks has to fit on a part of the GPUs that it holds.
        contains_last = size.nodes >= last.nodes and size.per_node >= last.per_node
        if contains_last and size.speedup >= CLEARLY_FASTER * last.speedup:
            yield (last := size)


def _is_like(current: Plan | None, option: PoolOption) -> bool:
    """Returns whether the option is in the same pool, and does not begin to shard weights over a slow network.

    Within a pool, the precision and the kernels do not change with the size.
    """
    assert current
    shards_over_tcp = any(warning.reason == "NoFastNetwork" for warning in current.warnings or ())
    return option.candidate.pool.id == current.pool and (shards_over_tcp or not option.shards_over_tcp)


def plan_with_room(observed: Observed, status: FineTuneJobStatus, size: Size) -> Plan | None:
    """Returns a plan of that size which has nodes and quota once the latest attempt has ended, or None."""
    current, attempt, held = status.plan, status.attempt, held_gpus(observed)
    assert current
    assert attempt
    assert status.elastic
    nodes = [pod.node for pod in observed.pods_of(attempt) if pod.node]

    def has_room(option: PoolOption) -> bool:
        pool, selection, flavor = option.candidate.pool, option.candidate.selection, option.candidate.flavor
        if flavor and (quota := flavor.quota_for(pool.kind)):
            returned = current.processes_per_node * len(selection.names.intersection(nodes))
            if size.gpus > max(0, quota.free) + returned:
                return False
        roomy = pool.nodes_with_room(selection, option.allocation.per_node, held)
        return _is_like(current, option) and roomy >= option.allocation.nodes

    if (found := plan_with_gpus(observed, status, size.gpus, has_room)) is None:
        return None
    plan, smallest = found[0], status.elastic.sizes[0].gpus
    if not _fits_namespace(observed, status, current, plan):
        return None
    # The pods prefer their old nodes. The scheduler would choose the emptiest ones, which a waiting job may need.
    kept = list(on_nodes(nodes[: plan.nodes], observed.fleet).values)
    why = f"resized within {smallest} to {observed.spec.resources.max_gpus}"
    reasons = [
        reason.replace("as asked", why) if reason.startswith(f"{size.gpus} GPU") else reason for reason in plan.reasons
    ]
    if plan.sampling and current.sampling and current.sampling.why_no_vllm:
        why_no_vllm = f"the job keeps the sampler that it started with on {count(smallest, 'GPU')}"
        plan = plan.model_copy(update={"sampling": plan.sampling.model_copy(update={"why_no_vllm": why_no_vllm})})
    changes = {
        "extra_gpus": plan.gpus - smallest or None,
        "pod": plan.pod.model_copy(update={"preferred_hostnames": kept or None}),
        "reasons": reasons,
    }
    return plan.model_copy(update=changes)


def _fits_namespace(observed: Observed, status: FineTuneJobStatus, current: Plan, plan: Plan) -> bool:
    """Returns whether the namespace's LimitRanges, and what is left of its ResourceQuotas, admit the plan."""
    spec = observed.spec
    assert status.facts
    try:
        plan = completed_plan(plan, spec, status.facts, observed.settings, observed.rules, None)
    except JobError:
        return False
    needs, returned = quota_needs(plan, spec), quota_needs(current, spec)
    return all(
        round(needs.get(key, 0) - returned.get(key, 0), 3) <= max(0, round(hard - quota.used.get(key, 0), 3))
        for quota in observed.rules.quotas_for(spec.pod.priority_class_name)
        for key, hard in quota.hard.items()
    )


def smaller_sizes(status: FineTuneJobStatus) -> list[Size]:
    """Returns the sizes to which a grown job can return, smallest first."""
    if not (status.plan and status.plan.extra_gpus and status.elastic):
        return []
    return [size for size in status.elastic.sizes if size.gpus < status.plan.gpus]


def restart_seconds(status: FineTuneJobStatus) -> float:
    """Returns the training time that a resize costs. The time to load the model is what this attempt took."""
    assert status.plan
    assert status.attempt
    running, stepping = status.attempt.running_since, status.attempt.stepping_since
    loading = (stepping - running).total_seconds() if running and stepping else 0
    return (status.plan.stop_seconds or 0) + _POD_START_SECONDS + loading
