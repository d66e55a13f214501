"""The reasons that a plan gives for its pool, network and image."""

from collections.abc import Sequence

from finetune_operator.placement.affinity import Affinity
from finetune_operator.placement.candidates import Limits
from finetune_operator.placement.options import Availability, PoolOption
from finetune_operator.placement.quantities import count

_MAX_ALTERNATIVES_NAMED = 3
_AVAILABILITY_TEXT = {
    Availability.NOW: "has room now",
    Availability.AFTER_SCALING_UP: "can scale up",
    Availability.FULL: "is busy, so the job queues",
}


def choice_reasons(options: Sequence[PoolOption], affinity: Affinity, limits: Limits) -> list[str]:
    """Returns the reasons for which the first option was chosen."""
    best = options[0]
    allocation, pool = best.allocation, best.candidate.pool
    if best.job.gpu is None:
        return [f"CPU on {count(allocation.nodes, 'node')}: resources.gpus is 0"]
    why = "as asked"
    if best.job.request.spec.resources.gpus == "auto":
        why = "the fewest that fit well" if allocation.nodes == 1 else "a multi-node job uses whole nodes"
    reasons = [
        f"pool: {pool} {_AVAILABILITY_TEXT[best.availability]}",
        f"{count(allocation.ranks, 'GPU')} on {count(allocation.nodes, 'node')}: {why}",
    ]
    if limits.queue:
        reasons.append(f"queue: {limits.queue.name} has quota for them in the flavor {' or '.join(affinity.flavors)}")
    if affinity.domain or affinity.shared_labels:
        reasons.append(f"domain: all nodes share {affinity.domain or ' and '.join(affinity.shared_labels)}")
    best_by_pool: dict[str, PoolOption] = {}
    for option in options:
        best_by_pool.setdefault(option.candidate.pool.id, option)
    if others := list(best_by_pool.values())[1 : 1 + _MAX_ALTERNATIVES_NAMED]:
        reasons.append(f"other pools where it fits: {', '.join(map(str, others))}")
    return reasons


def network_reasons(option: PoolOption, limits: Limits) -> list[str]:
    domain = option.candidate.domain
    if domain is None or option.allocation.nodes == 1:
        return []
    if domain.is_fast:
        kinds = ["NVLink"] if domain.nvlink else []
        if domain.network:
            kinds.append(f"RDMA through {domain.network}")
        return [f"network: {' and '.join(kinds)}"]
    if option.shards_over_tcp:
        return []  # The plan gets `slow_network_warning` instead.
    remedy = _network_remedy(option, limits)
    return [
        f"network: TCP, so weights are sharded within a node and only gradients cross nodes; for more speed, {remedy}"
    ]


def slow_network_warning(option: PoolOption, limits: Limits) -> str:
    return (
        "no fast network: the job fits only when sharded across nodes, and over TCP it may run at a tenth of the "
        f"speed; {_network_remedy(option, limits)}, or make the job fit one node"
    )


def _network_remedy(option: PoolOption, limits: Limits) -> str:
    domain = option.candidate.domain
    if domain and domain.uncovered and limits.queue:
        return f"have the queue {limits.queue.name} cover {', '.join(domain.uncovered)}"
    return "install an RDMA or EFA device plugin, or set the chart's gpus.networks"


def image_reason(option: PoolOption, *, has_vllm: bool) -> str:
    kind, spec = option.candidate.pool.kind, option.job.request.spec
    if not spec.pod.image:
        return f"image: images.{kind.image}{'Vllm' if has_vllm else ''} suits these nodes"
    reason = "image: from pod.image"
    if kind.gpu and spec.resources.vendor == "any" and not spec.resources.gpu_models:
        reason += "; set resources.vendor to the one it was built for, or a restart may move the job to the other"
    return reason
