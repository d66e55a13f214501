"""Counts the operations, launches and collectives of the trainer's real step in a layout, and prices them.

Nothing here comes from the planner's own model of time. The step runs on fake tensors, in models of a few blocks and
with micro-batches of one and of two examples, and the counts are extended linearly to the real depth and size. What
the weights cost in each layout, and what the tokens add, are counted apart, so that each is counted only once.
"""

import math
from collections import Counter
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from step_shares import BYTES_PER_SECOND, CostCounter
from torch.distributed.tensor import DTensor

from finetune_api.plan import Plan
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.kernels.quantized_weight import QuantizedWeight
from finetune_trainer.packing.balancing import PackingBudget, balance_by_cost
from support.published_models import CONFIGS, config_of, shortened
from support.simulation import FakeTrainer, fake_ranks

H100_TFLOPS = 989
LAUNCH_SECONDS = 50e-6
"""The host's time for an operation that launches kernels. With COLLECTIVE_SECONDS, it fits the stand-in runtime."""
COLLECTIVE_SECONDS = 1e-3
"""The host's time in FSDP around one collective."""
HOP_SECONDS = 5e-6
LINK_BYTES = {"H100": 360e9, "L4": 20e9, "T4": 10e9}
NODE_BYTES = {"rdma": 320e9, "tcp": 2e9}

FEW_TOKENS = 128
COUNTS = {}

# For each collective: the argument that holds the whole tensor, that which holds the group, and the turns of its ring.
_COLLECTIVES = {"_allgather_base_": (0, 2, 1), "_reduce_scatter_base_": (1, 2, 1), "allreduce_": (0, 1, 2)}


class Cost(NamedTuple):
    """Of one micro-batch, or of the optimizer's update. Device time is an H100's."""

    device: float
    launches: float
    collectives: float
    overlapped: float
    """Seconds of FSDP's collectives, which run beside the computation."""
    blocking: float
    """Seconds of context and expert parallelism's collectives, for which the layer waits."""


class StepCounter(CostCounter):
    def __init__(self, longest, plan, context_group):
        super().__init__(longest)
        self._plan, self._context_group = plan, context_group
        self._counts = Counter()

    def take(self):
        """The cost since the last call."""
        self._counts["device"] += self.seconds.total()
        cost = [self._counts[name] for name in Cost._fields]
        self._counts.clear()
        self.seconds.clear()
        return cost

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types or QuantizedWeight in types:
            return NotImplemented  # The operations on the tensors inside them come back here.
        name = func.overloadpacket.__name__
        if name in _COLLECTIVES:
            self._count_collective(*_COLLECTIVES[name], args)
        if name == "all_to_all_single":
            self._count_all_to_all(args[0].nbytes, len(args[1]))
        if func.namespace in ("c10d", "_c10d_functional", "profiler"):
            return func(*args, **(kwargs or {}))
        if name == "all_gather_copy_in":  # It touches only this rank's part of its output.
            self._counts.update(device=2 * sum(own.nbytes for own in args[0]) / BYTES_PER_SECOND, launches=1)
            return func(*args, **(kwargs or {}))
        before = self.seconds.total()
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self._counts["launches"] += self.seconds.total() > before
        return result

    def _count_all_to_all(self, size, ranks):
        """Tokens are routed evenly here, which favours expert parallelism."""
        per_node = self._plan.processes_per_node
        seconds = size * (min(ranks, per_node) - 1) / ranks / LINK_BYTES[self._plan.gpu]
        if ranks > per_node:
            seconds = max(seconds, size * (ranks - per_node) / ranks * per_node / NODE_BYTES[self._plan.network])
        self._counts.update(blocking=HOP_SECONDS + seconds, launches=1)

    def _count_collective(self, tensor_index, group_index, turns, args):
        group, tensors = dist.ProcessGroup.unbox(args[group_index]), args[tensor_index]
        size = tensors.nbytes if torch.is_tensor(tensors) else sum(tensor.nbytes for tensor in tensors)
        ranks, per_node = dist.get_process_group_ranks(group), self._plan.processes_per_node
        rate = LINK_BYTES[self._plan.gpu]
        if (on_this_node := sum(rank < per_node for rank in ranks)) < len(ranks):
            # The node's other ranks run the same collective in their own groups, and all share its network.
            rate = min(rate, NODE_BYTES[self._plan.network] * on_this_node / per_node)
        is_context = self._context_group is not None and group.group_name == self._context_group.group_name
        hops = turns * (len(ranks) - 1)
        self._counts["blocking" if is_context else "overlapped"] += hops * (HOP_SECONDS + size / len(ranks) / rate)
        self._counts["collectives"] += not is_context


class Job(NamedTuple):
    model: str
    spec: FineTuneJobSpec
    plan: Plan
    """Gives the devices, the precision and the attention kernel."""
    sequence_length: int
    examples: int
    """In a step."""

    def example_tokens(self, degree):
        """What one rank computes of an example. Half of a pair's sequences is a prompt, which is shared if unsplit."""
        sequences = (1.5 if degree == 1 else 2) if self.spec.training.trains_on_pairs else 1
        return -(-int(self.sequence_length * sequences) // degree)

    def shortened(self, degree):
        """A long example is slow to count. Attention is priced at the real length whatever the length that runs."""
        return self._replace(sequence_length=min(self.sequence_length, 4096 * degree))

    @property
    def identity(self):
        """What all counts depend on. Jobs that agree in it share them."""
        spec, plan = self.spec, self.plan
        method = spec.training.objective, str(spec.lora), spec.model.quantization
        return self.model, *method, plan.attention, plan.precision

    @property
    def devices(self):
        return self.plan.gpu, self.plan.nodes, self.plan.processes_per_node, self.plan.network


def step_seconds(job, layout, recomputed_share, host_slowdown=1):
    """A micro-batch takes as long as the slowest of the device, the host and FSDP's traffic."""
    plan, degree = job.plan, layout.context_parallel
    example_tokens = job.example_tokens(degree)
    rounds = _rounds(job.examples, plan.ranks // degree, layout.micro_batch_tokens // example_tokens)
    first, middle, last, update = _cost_of_weights(job, layout.shard_size, layout.keep_gathered, layout.expert_parallel)
    runs = [(False, 1 - recomputed_share), (True, recomputed_share)]
    one, two = sum(
        share * _cost_of_tokens(job, degree, recompute, layout.expert_parallel) for recompute, share in runs if share
    )

    def of_tokens(examples):
        return one + (examples * example_tokens / job.shortened(degree).example_tokens(degree) - 1) * (two - one)

    def seconds(counts):
        cost = Cost(*counts)
        host = cost.launches * LAUNCH_SECONDS + cost.collectives * COLLECTIVE_SECONDS
        device = cost.device * H100_TFLOPS / plan.peak_tflops
        return max(device + cost.blocking, host * host_slowdown, cost.overlapped)

    if len(rounds) == 1:
        return seconds(first + last - middle + of_tokens(rounds[0])) + seconds(update)
    total = seconds(first + of_tokens(rounds[0])) + seconds(last + of_tokens(rounds[-1])) + seconds(update)
    return total + sum(times * seconds(middle + of_tokens(size)) for size, times in Counter(rounds[1:-1]).items())


@cache
def _rounds(examples, groups, per_micro_batch):
    """The examples in the fullest micro-batch of each round, as the trainer's own balancing assigns them."""
    packs = balance_by_cost(np.ones(examples, dtype=int), PackingBudget(groups, max(1, per_micro_batch), 0))
    return [max(map(len, packs[start : start + groups])) for start in range(0, len(packs), groups)]


def _cost_of_weights(job, shard_size, keep_gathered, experts):
    """The first, a middle and the last micro-batch of a step with next to no tokens, and then its update."""
    key = (*job.identity, *job.devices, shard_size, keep_gathered, experts)
    if key not in COUNTS:
        layout = {"shard_size": shard_size, "keep_gathered": keep_gathered, "expert_parallel": experts}
        COUNTS[key] = _count(job._replace(sequence_length=FEW_TOKENS), layout, [1, 1, 1], FEW_TOKENS)
    return COUNTS[key]


def _cost_of_tokens(job, degree, recompute, experts):
    """What one shortened example, and two, add to a micro-batch. That does not depend on where the weights are."""
    key = (
        *job.identity,
        job.sequence_length,
        recompute,
        degree,
        experts,
        *(job.devices if degree * experts > 1 else ()),
    )
    if key not in COUNTS:
        shard_size = math.lcm(job.plan.shard_size, experts)
        layout = {"context_parallel": degree, "activation_checkpointing": recompute}
        layout |= {"shard_size": shard_size, "expert_parallel": experts}
        first, _, last, _ = _cost_of_weights(job, shard_size, job.plan.keep_gathered, experts)
        COUNTS[key] = _count(job.shortened(degree), layout, [1, 2], job.sequence_length)[:2] - [first, last]
    return COUNTS[key]


def _count(job, layout, examples, attended_length):
    """The Cost of each micro-batch of a step and of its update, for the whole model. `examples` gives their sizes."""
    plain = {"context_parallel": 1, "activation_checkpointing": False, "recomputed_percent": None}
    plan = job.plan.model_copy(update=plain | layout | {"micro_batch_tokens": FEW_TOKENS})
    models = _small_models(job.model)
    return sum(weight * _step(config, job._replace(plan=plan), examples, attended_length) for weight, config in models)


def _small_models(name):
    """Configs and their weights: one block of each kind, and that with one more block of a kind, for each kind."""
    if pattern := CONFIGS[name].get("hybrid_override_pattern"):
        base = "".join(dict.fromkeys(pattern))
        more = [(pattern.count(kind) - 1, config_of(name, hybrid_override_pattern=base + kind)) for kind in base]
        return [(1 - len(pattern) + len(base), config_of(name, hybrid_override_pattern=base)), *more]
    layers = config_of(name).get_text_config().num_hidden_layers
    one, two = (shortened(name, blocks).get_text_config() for blocks in (1, 2))  # The trainer loads no tower for text.
    return [(2 - layers, one), (layers - 1, two)]


def _step(config, job, examples, attended_length):
    with fake_ranks(job.plan) as mesh:
        trainer = FakeTrainer(config, job.spec, job.plan, mesh, FEW_TOKENS)
        tokens = job.example_tokens(job.plan.context_parallel)
        micro_batches = [trainer.micro_batch(size * tokens, job.sequence_length) for size in examples]
        counter, parts = StepCounter(attended_length, job.plan, mesh.context.group), []
        trainer.before_each_micro_batch(lambda: parts.append(counter.take()))
        with trainer.running(counter):
            counter.take()
            trainer.backward(micro_batches)
            parts.append(counter.take())
            trainer.update()
    # What comes before the first micro-batch, such as casting the weights, is counted with it.
    return np.array([np.add(*parts[:2]), *parts[2:], counter.take()])
