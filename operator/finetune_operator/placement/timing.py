"""The time of one optimizer step in a layout. It ranks the layouts, and gives the plan's estimate.

The device computes, the host launches its kernels, and the links carry weights and gradients, all at once, so a
micro-batch takes about as long as the slowest of the three. benchmarks/layouts.py counts the operations of the
trainer's real step, and checks the layouts that this model chooses against their rivals.
"""

from functools import lru_cache
from typing import NamedTuple

from finetune_api.plan import Sampling
from finetune_operator.placement.activations import gathered_kv_bytes, sublayer_memory
from finetune_operator.placement.allocations import Allocation
from finetune_operator.placement.batches import Batch
from finetune_operator.placement.rates import Rates
from finetune_operator.placement.scans import scan_of
from finetune_operator.placement.shared_prompts import computed_fraction
from finetune_operator.placement.workload import FP32, TrainingLayout, Workload, with_padded_experts

_FORWARD_FRACTION = 0.4
"""The forward pass's fraction of a block's kernel launches and memory traffic. Recomputation repeats this part."""
_UNHIDDEN_TRAFFIC = 0.1
"""The fraction of overlapped communication that still delays the step, because collectives occupy some SMs."""
_LAUNCHES_OUTSIDE_BLOCKS = 150
_LAUNCHES_PER_COLLECTIVE = 25
"""The host time of FSDP's hooks and copies around one collective, in kernel launches."""
_LAUNCHES_PER_LOOPED_MATMUL = 0.25
"""The host time of one matmul in torch's loop over experts, in launches from Python. The loop is in C++."""
_LAUNCHES_PER_EXPERT_MODULE = 20
"""The kernel launches per expert in remote code, which keeps each expert as a module and loops in Python."""
_STOCK_LAUNCHES_PER_BLOCK = 40
"""The kernel launches in the forward pass of a block that has no fused layers."""
_HOP_SECONDS = 5e-6
"""The latency that each rank of a ring adds to a collective. It penalizes very large shard groups."""
_DISPATCH_LAUNCHES = 60
"""The host time, in launches, of sorting a layer's tokens and of its all-to-alls, in both passes together."""
_DISPATCH_WAIT_SECONDS = 3e-4
"""How long the device idles after the host has waited for a layer's token counts, until new kernels arrive."""
_EAGER_SCORE_BYTES = 140
"""Eager attention's memory traffic for each score, in both passes, as counted for gpt-oss."""
_HEAD_EXCHANGE_TRAFFIC = 20
"""The memory traffic of reordering a recurrent layer's tensors by heads, in both passes, per byte that is exchanged."""
_HEAD_EXCHANGE_LAUNCHES = 40
_ACCUMULATION_BYTES = 10
"""The memory traffic per parameter of adding a half-precision gradient to an fp32 sum: two reads and a write."""
_OPTIMIZER_BYTES = 40
"""The memory traffic per parameter of clipping and AdamW, which read and write weight, gradient and moments."""


class _SublayerCost(NamedTuple):
    """The cost of a sublayer's forward and backward passes together, as counted in the trainer's step."""

    launches: int
    traffic: float
    """The memory traffic of its operations other than large matmuls, per byte of activations that it saves."""


# Each tuple lists attention, a recurrent layer, a dense feed-forward layer and experts. The first is the cost of the
# layer itself, and the second is what its LoRA adapters add.
_PLAIN = (_SublayerCost(35, 4), _SublayerCost(50, 4), _SublayerCost(15, 4), _SublayerCost(40, 5))
_ADAPTERS = (_SublayerCost(20, 4), _SublayerCost(15, 3), _SublayerCost(15, 4), _SublayerCost(20, 4.5))


class StepTime(NamedTuple):
    """The busiest rank's step. `device`, `host` and `traffic` are seconds that overlap within `seconds`."""

    seconds: float
    device: float
    host: float
    traffic: float
    micro_batches: int
    tokens: float
    """The tokens that the rank computes."""


class _Work(NamedTuple):
    """The work of the blocks for one micro-batch, which does not depend on the layout."""

    active_block_parameters: float
    """The parameters of the blocks that one token is multiplied by."""
    activation_bytes: float
    """Memory traffic for each token."""
    launches: float


class _Communication(NamedTuple):
    """The cost of sharding and replication."""

    copied_bytes: float = 0
    """The memory traffic of FSDP's copies, and of accumulating gradients."""
    launches: float = 0
    seconds: float = 0
    """The time that the data spends on the links between ranks."""


class _TeacherPass(NamedTuple):
    device: float
    launches: float
    traffic: float


def step_time(
    workload: Workload, layout: TrainingLayout, allocation: Allocation, batch: Batch, rates: Rates
) -> StepTime:
    degree = layout.context_parallel
    groups, longest_per_rank = allocation.ranks // degree, workload.longest_per_rank(degree)
    longest_share = longest_per_rank * computed_fraction(workload, batch, layout, groups)
    micro_batches = batch.micro_batches(groups, layout.micro_batch_tokens / longest_share)
    all_tokens = batch.busiest_examples(groups) * batch.mean_length
    step_tokens = all_tokens * longest_share / batch.longest
    tokens = step_tokens / micro_batches
    # The recomputed blocks are the first ones, which the backward pass may not reach.
    recomputed = max(0, workload.recomputed_blocks(layout) / workload.model.layers - (1 - workload.backward_fraction))

    # Padding is gathered but not computed, so the experts are only divided here.
    computed = with_padded_experts(workload, layout.expert_parallel, layout.expert_parallel)
    work = _work(computed, rates.grouped_matmul)
    sequence_length = batch.mean_length // batch.sequences_per_example
    device = _compute_seconds(computed, work, tokens, sequence_length, recomputed, rates)
    dispatch, dispatch_traffic = _dispatch_seconds(computed, allocation, tokens, recomputed, rates)
    device += dispatch
    # The keys of a shared prefix are gathered again for the sequences that follow it, so sharing saves no traffic.
    device += _context_seconds(workload, degree, allocation, all_tokens / degree / micro_batches, rates)
    launches = _LAUNCHES_OUTSIDE_BLOCKS + work.launches * _block_passes(workload, recomputed)
    exchange_seconds, exchange_launches = _head_exchange(workload, degree, allocation, tokens, recomputed, rates)
    device, launches = device + exchange_seconds, launches + exchange_launches
    teacher_traffic = 0.0
    if workload.teacher:
        teacher = _teacher_pass(workload.teacher, layout, allocation, tokens, sequence_length, rates)
        device, launches, teacher_traffic = device + teacher.device, launches + teacher.launches, teacher.traffic

    def micro_batch(communication: _Communication) -> tuple[float, float, float, float]:
        traffic = communication.seconds + teacher_traffic + dispatch_traffic
        own_device = device + communication.copied_bytes / rates.memory_bytes
        host = (launches + communication.launches) * rates.launch_seconds
        shorter, longer = sorted((max(own_device, host), traffic))
        return longer + _UNHIDDEN_TRAFFIC * shorter, own_device, host, traffic

    usual, with_exchange = map(micro_batch, _communication(workload, layout, allocation, rates))
    seconds, device_seconds, host_seconds, traffic_seconds = (
        (micro_batches - 1) * each + once for each, once in zip(usual, with_exchange, strict=True)
    )
    update = _OPTIMIZER_BYTES * workload.trained / layout.shard_size / rates.memory_bytes
    return StepTime(
        seconds + update, device_seconds + update, host_seconds, traffic_seconds, micro_batches, step_tokens
    )


def _teacher_pass(
    teacher: Workload, layout: TrainingLayout, allocation: Allocation, tokens: float, length: int, rates: Rates
) -> _TeacherPass:
    """Returns the cost of the teacher's forward pass over a micro-batch. Sharded blocks are gathered for each."""
    model, work, shards = teacher.model, _work(teacher, rates.grouped_matmul), layout.shard_size
    blocks = max(2 * work.active_block_parameters * tokens / rates.flops, teacher.base_bytes / rates.memory_bytes)
    scores = teacher.sublayers.attention_layers * model.attention_heads * length / 2
    flops = tokens * (2 * teacher.head_parameters + 4 * scores * model.head_size)
    moved = _FORWARD_FRACTION * tokens * (work.activation_bytes + (scores * _EAGER_SCORE_BYTES if teacher.eager else 0))
    gathered_kv = teacher.sublayers.attention_layers * gathered_kv_bytes(teacher, layout.context_parallel) * tokens
    device = blocks + flops / rates.flops + _ring_seconds(gathered_kv, layout.context_parallel, allocation, rates)
    launches, traffic = _FORWARD_FRACTION * work.launches, 0.0
    if shards > 1:
        weights = with_padded_experts(teacher, shards).base_bytes - teacher.root_parameters * teacher.compute_bytes
        moved += weights * (2 + 1 / shards)
        launches += model.layers * _LAUNCHES_PER_COLLECTIVE
        traffic = model.layers * (shards - 1) * _HOP_SECONDS + _ring_seconds(weights, shards, allocation, rates)
    return _TeacherPass(device + moved / rates.memory_bytes, launches, traffic)


def grading_seconds(workload: Workload, rates: Rates) -> float:
    """Returns the time in which the graders' models score one answer, each in a forward pass of its own."""
    models, generation = workload.reward_models, workload.generation
    if models is None or generation is None:
        return 0
    return max(
        2 * models.parameters * generation.longest / rates.flops,
        models.parameters * workload.compute_bytes / rates.memory_bytes,
        models.layers * _STOCK_LAUNCHES_PER_BLOCK * rates.launch_seconds,
    )


def matmul_passes(workload: Workload) -> float:
    """Returns the mean matmuls per weight of the blocks: the forward, the input gradient and the weight gradient."""
    if workload.only_evaluates:
        return 1
    if workload.model.trained is None:
        return 2 if workload.lora_rank else 3
    trained = max(0, workload.master_parameters - workload.trained_root_parameters)
    in_blocks = max(1, workload.model.parameters - workload.root_parameters)
    return 1 + workload.backward_fraction + min(1, trained / in_blocks)


def _block_passes(workload: Workload, recomputed: float) -> float:
    """Returns the blocks' launches and memory traffic, as a multiple of one forward and backward pass through all."""
    return 1 - (1 - _FORWARD_FRACTION) * (1 - workload.backward_fraction) + _FORWARD_FRACTION * recomputed


def generation_seconds(
    workload: Workload, layout: TrainingLayout, allocation: Allocation, sampling: Sampling, rates: Rates
) -> float:
    """Returns the time in which a rank generates one batch, if an answer in it runs to the limit.

    Each new token takes a forward pass, which waits for the host's launches, for memory, or for gathered weights.
    """
    computed = with_padded_experts(workload, layout.expert_parallel, layout.expert_parallel)
    generation, work = workload.generation, _work(computed, rates.grouped_matmul)
    assert generation is not None, "only a job that generates has a sampler"
    prompt_tokens = sampling.batch_tokens * generation.longest_prompt / generation.longest
    prefill = 2 * work.active_block_parameters * prompt_tokens / rates.flops
    host = (_LAUNCHES_OUTSIDE_BLOCKS + _FORWARD_FRACTION * work.launches) * rates.launch_seconds
    # The cache is read and written when it grows, and read again by attention.
    cache = 3 * sampling.batch_tokens * workload.sublayers.attention_layers * workload.layer_cache_bytes
    device = (workload.base_bytes + cache) / rates.memory_bytes
    traffic = 0 if sampling.keep_gathered else _ring_seconds(workload.base_bytes, layout.shard_size, allocation, rates)
    dispatch, _ = _dispatch_seconds(computed, allocation, tokens=0, recomputed=0, rates=rates)
    return prefill + generation.new_tokens * (max(host, device, traffic) + dispatch)


@lru_cache(maxsize=1024)
def _work(workload: Workload, grouped_matmul: bool) -> _Work:
    model, experts, lora = workload.model, workload.sublayers.experts, workload.lora_rank is not None
    activation_bytes = launches = 0.0
    adapted = (lora, lora, lora, workload.adapts_experts)
    for memory, plain, adapters, is_adapted in zip(sublayer_memory(workload), _PLAIN, _ADAPTERS, adapted, strict=True):
        for cost in (plain, adapters) if is_adapted else (plain,):
            activation_bytes += memory.layers * memory.kept * cost.traffic
            launches += memory.layers * cost.launches

    active: float = model.parameters - workload.root_parameters
    if experts:
        degree = workload.expert_parallel
        active -= experts.parameters * (1 / degree - min(1, experts.per_token / experts.count))
        launches += experts.layers * _DISPATCH_LAUNCHES if degree > 1 else 0
        if model.remote_code:
            launches += experts.layers * experts.count * _LAUNCHES_PER_EXPERT_MODULE
        elif not grouped_matmul:
            # An expert has two matrices. An adapter adds two to each, which are trained.
            matmuls = 2 * matmul_passes(workload) + (12 if workload.adapts_experts else 0)
            launches += experts.layers * experts.count / degree * matmuls * _LAUNCHES_PER_LOOPED_MATMUL
    return _Work(max(0, active), activation_bytes, launches)


def _compute_seconds(
    workload: Workload, work: _Work, tokens: float, length: int, recomputed: float, rates: Rates
) -> float:
    model, passes = workload.model, matmul_passes(workload)
    weight_bytes = (model.parameters - workload.root_parameters) * workload.compute_bytes
    # With few tokens for each weight, as in a mixture, reading the weights takes longer than multiplying by them.
    one_pass = max(2 * work.active_block_parameters * tokens / rates.flops, weight_bytes / rates.memory_bytes)
    head = 2 * workload.head_parameters * (1 if workload.only_evaluates else 2 + workload.trained_part.head)
    # On average a token attends to half of its sequence, in two matmuls forward and five backward.
    scores = workload.sublayers.attention_layers * model.attention_heads * length / 2
    flops = tokens * (head + 2 * scores * model.head_size * (2 + 5 * workload.backward_fraction + 2 * recomputed))
    bytes_per_token = work.activation_bytes + (scores * _EAGER_SCORE_BYTES if workload.eager else 0)
    moved = tokens * bytes_per_token * _block_passes(workload, recomputed)
    if workload.quantization:
        moved += (passes + recomputed) * (workload.base_bytes + weight_bytes)
    return (passes + recomputed) * one_pass + flops / rates.flops + moved / rates.memory_bytes


def _context_seconds(workload: Workload, degree: int, allocation: Allocation, tokens: float, rates: Rates) -> float:
    """Returns the time that attention waits for context-parallel communication.

    The keys and values are all-gathered in both passes, and their fp32 gradient is reduced once.
    """
    gathered = workload.sublayers.attention_layers * gathered_kv_bytes(workload, degree) * tokens
    return _ring_seconds(gathered * (2 + FP32 / workload.compute_bytes), degree, allocation, rates)


def _dispatch_seconds(
    workload: Workload, allocation: Allocation, tokens: float, recomputed: float, rates: Rates
) -> tuple[float, float]:
    """Returns the time that expert parallelism adds to a micro-batch, and the part of it that tokens spend on links.

    Nothing overlaps the all-to-alls, of which each pass has two in a layer, and all ranks wait for the busiest one.
    """
    degree, experts = workload.expert_parallel, workload.sublayers.experts
    if degree == 1 or experts is None:
        return 0, 0
    imbalance, passes = workload.rank_imbalance(degree), 1 + workload.backward_fraction + recomputed
    sent = (
        2 * passes * experts.layers * tokens * experts.per_token * workload.model.hidden_size * workload.compute_bytes
    )
    traffic = _all_to_all_seconds(imbalance * sent, degree, allocation, rates)
    flops = 2 * tokens * experts.parameters * experts.per_token / experts.count * (matmul_passes(workload) + recomputed)
    waits = experts.layers * (1 + recomputed) * _DISPATCH_WAIT_SECONDS
    return traffic + waits + (imbalance - 1) * flops / rates.flops, traffic


def _head_exchange(
    workload: Workload, degree: int, allocation: Allocation, tokens: float, recomputed: float, rates: Rates
) -> tuple[float, float]:
    """Returns the device's seconds and the launches that dividing the recurrent layers by heads adds.

    In each pass, a scan's inputs and its output go through all-to-alls, which nothing overlaps.
    """
    scan = scan_of(workload.sublayers, degree) if degree > 1 else None
    if scan is None:
        return 0, 0
    exchanged = scan.layers * tokens * (scan.inputs + scan.outputs) * workload.compute_bytes
    on_links = _all_to_all_seconds(exchanged * (1 + workload.backward_fraction + recomputed), degree, allocation, rates)
    passes = _block_passes(workload, recomputed)
    reordering = passes * exchanged * _HEAD_EXCHANGE_TRAFFIC / rates.memory_bytes
    return on_links + reordering, passes * scan.layers * _HEAD_EXCHANGE_LAUNCHES


def _all_to_all_seconds(size: float, ranks: int, allocation: Allocation, rates: Rates) -> float:
    """Returns the time in which each of so many neighbouring ranks spreads `size` bytes evenly over all of them."""
    per_node = allocation.per_node
    inside = (min(ranks, per_node) - 1) / rates.link_bytes
    across = max(0, ranks - per_node) * per_node / rates.network_bytes(per_node)
    return size / ranks * max(inside, across)


def _communication(
    workload: Workload, layout: TrainingLayout, allocation: Allocation, rates: Rates
) -> tuple[_Communication, _Communication]:
    """Returns the cost of a usual micro-batch, and of one that also does the collectives that run once a step."""
    shards, replicas = layout.shard_size, allocation.ranks // layout.shard_size
    gathered = with_padded_experts(workload, shards, layout.expert_parallel)
    workload = with_padded_experts(workload, shards)
    gradients = FP32 * workload.trained
    accumulation = _Communication(copied_bytes=_ACCUMULATION_BYTES * gathered.trained)
    if not workload.uses_fsdp(layout, allocation.ranks):
        return accumulation, accumulation

    gathers_base = shards > 1 or not workload.frozen_base
    weights = workload.base_bytes if gathers_base else 0
    units = workload.model.layers if gathers_base else 1
    gathers = 1 if layout.keep_gathered else 1 + workload.backward_fraction

    def of_units(units: int, weights: float, gradients: float, stride: int = 1) -> _Communication:
        collectives, ranks = units * (gathers + 1), shards // stride
        latency = collectives * (ranks - 1) * _HOP_SECONDS
        return _Communication(
            # Each gather casts this rank's shard and copies the whole out of a buffer. Gradients are copied into one.
            copied_bytes=gathers * weights * (2 + 3 / ranks) + gradients * (1.5 + 3 / ranks),
            launches=collectives * _LAUNCHES_PER_COLLECTIVE,
            seconds=latency + _ring_seconds(gathers * weights + gradients, ranks, allocation, rates, stride),
        )

    sharding = of_units(units, weights, gradients)
    if (degree := layout.expert_parallel) > 1 and (experts := workload.sublayers.experts):
        # The experts are units of their own. A rank gathers one part of them, and leaves out `degree - 1` such parts.
        own_weights = (weights - gathered.base_bytes) / (degree - 1)
        own_gradients = (gradients - FP32 * gathered.trained) / (degree - 1)
        others = of_units(units, weights - degree * own_weights, gradients - degree * own_gradients)
        own = of_units(experts.layers, own_weights, own_gradients, stride=degree)
        sharding = _Communication(*map(sum, zip(others, own, strict=True)))
    if allocation.nodes == 1 or shards == 1:
        between_replicas = _ring_seconds(2 * gradients, replicas, allocation, rates)
    else:
        # Each of a node's ranks reduces its own shard with the other replicas, and they share the node's network.
        sent = allocation.per_node * 2 * gradients / shards * (replicas - 1) / replicas
        between_replicas = sent / rates.network_bytes(allocation.per_node)
    last = sharding._replace(seconds=sharding.seconds + between_replicas)
    return accumulation if layout.keep_gathered else sharding, last


def _ring_seconds(size: float, ranks: int, allocation: Allocation, rates: Rates, stride: int = 1) -> float:
    """Returns the time of an all-gather or reduce-scatter of `size` bytes, at the speed of the ring's slowest link.

    The ring takes every `stride`-th rank, so that several rings may share a node's network.
    """
    rate = rates.link_bytes
    if ranks * stride > allocation.per_node:
        network = rates.network_bytes(allocation.per_node) / min(stride, allocation.per_node)
        rate = min(rate, network) if allocation.per_node > stride else network
    return size * (ranks - 1) / ranks / rate
