"""What a plan says about its speed: where a step's time goes, and what the user could change to gain some."""

import math

from finetune_operator.placement.batches import Batch
from finetune_operator.placement.layouts import Sizing
from finetune_operator.placement.quantities import count
from finetune_operator.placement.rates import Rates
from finetune_operator.placement.timing import StepTime
from finetune_operator.placement.workload import Workload

_MIN_IDLE_FRACTION_REPORTED = 0.05
_HOST_BOUND = 1.2
"""The ratio of host time to GPU time above which a step is reported as host-bound."""
_NETWORK_NAMES = {"nvlink": "NVLink", "rdma": "RDMA", "tcp": "TCP"}


def speed_reasons(batch: Batch, rates: Rates, sizing: Sizing, time: StepTime, answers_per_prompt: int) -> list[str]:
    """Explains what limits the speed of a plan, on a GPU whose speed is known."""
    parts = [f"computing ({time.device:,.2f} s)", f"launching kernels on the host ({time.host:,.2f} s)"]
    if sizing.allocation.ranks > 1:
        links = _NETWORK_NAMES[rates.network] if sizing.allocation.nodes > 1 else "the node's own links"
        parts.append(f"traffic over {links} ({time.traffic:,.2f} s)")
    micro_batches = "1 micro-batch" if time.micro_batches == 1 else f"{time.micro_batches:,} micro-batches"
    reasons = [
        f"speed: about {time.seconds:,.2f} s for a step of {micro_batches} on each rank, "
        f"in which {', '.join(parts[:-1])} and {parts[-1]} overlap"
    ]
    is_host_bound = time.host > _HOST_BOUND * max(time.device, time.traffic)
    if is_host_bound and time.micro_batches == 1:
        tokens = _step_tokens_for_gpu_bound(batch, time)
        batch_size = math.ceil(tokens / batch.mean_length / (answers_per_prompt or 1))
        by_tokens = "" if answers_per_prompt else f"training.tokensPerStep to {tokens} or more, or "
        reasons.append(
            f"the GPU waits for the host, because a step gives each rank only about {time.tokens:,.0f} tokens; "
            f"if larger steps suit the training, set {by_tokens}training.batchSize to {batch_size}"
        )
    return reasons


def expert_reasons(workload: Workload, rates: Rates) -> list[str]:
    if workload.sublayers.experts is None or (rates.grouped_matmul and not workload.model.remote_code):
        return []
    why = "since the grouped matmul needs Ampere or later on NVIDIA"
    if workload.model.remote_code:
        why = "in the model's own code"
    return [f"experts run one by one, {why}; the plan counts that as time on the host"]


def idle_reasons(batch: Batch, sizing: Sizing) -> list[str]:
    ranks, degree = sizing.allocation.ranks, sizing.layout.context_parallel
    groups, step = ranks // degree, f"a step of {count(batch.examples, 'example')}"
    idle_groups = -batch.examples % groups
    remedy = f"a multiple of {groups} examples would keep them all busy"
    if batch.examples < groups:
        return [f"{step} leaves {idle_groups * degree} of {ranks} ranks idle; {remedy}"]
    # Examples of different lengths are balanced by their tokens, so their number need not divide evenly.
    if batch.has_equal_lengths and idle_groups > _MIN_IDLE_FRACTION_REPORTED * (batch.examples + idle_groups):
        part = f"1/{math.ceil(batch.examples / groups)}"
        return [f"{step} leaves {idle_groups * degree} of {ranks} ranks idle for {part} of its time; {remedy}"]
    return []


def _step_tokens_for_gpu_bound(batch: Batch, time: StepTime) -> int:
    """Returns the smallest power of two of tokens per step at which the GPU's work would outlast the host's."""
    return 1 << math.ceil(math.log2(batch.examples * batch.mean_length * time.host / time.device))
