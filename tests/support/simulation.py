"""The trainer's own step for rank 0 of any number of ranks, on fake tensors and a fake process group."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes
from transformers import LlamaConfig, LlamaForCausalLM

from finetune_api.plan import Plan
from finetune_trainer.attention.function import PACKED_ATTENTION
from finetune_trainer.base.mesh import Mesh
from finetune_trainer.kernels.attention.varlen import torch_varlen
from finetune_trainer.kernels.layers.cross_entropy import LogitTransform
from finetune_trainer.model.architecture import Architecture
from finetune_trainer.model.assembly import assemble
from finetune_trainer.model.build import BuildSettings
from finetune_trainer.model.loading import LoadedModel
from finetune_trainer.model.parameters import own_share, replace_parameters, slots
from finetune_trainer.objectives.accumulation import Accumulator
from finetune_trainer.objectives.causal_lm import CausalLm
from finetune_trainer.packing.documents import next_token_document
from finetune_trainer.packing.packer import Packer
from finetune_trainer.training.optimizer import build_optimizer
from support.placement import job_spec

CPU = torch.device("cpu")
MICRO_BATCHES = 2
"""The second one meets the first one's gradients; more would change nothing."""


@dataclass(frozen=True)
class Measurement:
    peak_bytes: int
    sent_bytes: Counter
    """By purpose: weights (all-gathers), gradients (reductions) and context (keys and values)."""


def simulate(workload, layout, ranks):
    """The second step of a Llama with the workload's shape, on full micro-batches in which every token is trained."""
    precision = "fp32" if workload.compute_bytes == 4 else "bf16"
    plan = Plan(
        vendor="nvidia", attention="sdpa", precision=precision, nodes=1, processes_per_node=ranks, **layout._asdict()
    )
    spec = job_spec(lora=workload.lora_rank and {"rank": workload.lora_rank})
    with _fake_ranks(ranks):
        mesh = Mesh.arrange(CPU, shard_size=plan.shard_size, context_size=plan.context_parallel)
        documents = _documents(workload.longest, plan.micro_batch_tokens * plan.context_parallel)
        micro_batch = Packer(context_group=mesh.context.group).micro_batch([[document] for document in documents], 1)
        settings = BuildSettings(spec, plan, mesh, PACKED_ATTENTION, torch_varlen, LogitTransform())
        build = _assemble(workload.model, settings)
        training = spec.training.resolved(lora=bool(spec.lora), context_length=None)
        with FakeTensorMode(allow_non_fake_inputs=True), _Meter(mesh.context.group) as meter:
            _make_fake(build.saved)
            optimizer = build_optimizer(build.saved, training)
            accumulator = _Accumulator(build, CausalLm(training, None, None))
            for micro_batches in (1, MICRO_BATCHES):
                meter.start_over()
                accumulator.backward([micro_batch] * micro_batches, torch.amp.GradScaler("cpu", enabled=False))
                optimizer.step()
                optimizer.zero_grad()
        return Measurement(meter.get_tracker_snapshot("peak")[CPU]["Total"], meter.sent)


class _Accumulator(Accumulator):
    def _count(self, micro_batches):
        with _disable_current_modes():  # Fake tensors have no values to count with.
            return super()._count(micro_batches)


def _documents(longest, capacity):
    lengths = [longest] * max(1, capacity // longest) + [capacity % longest] * (capacity > longest)
    return [next_token_document(np.ones(length), np.ones(length)) for length in lengths if length]


def _assemble(facts, settings):
    config = LlamaConfig(
        num_hidden_layers=facts.layers,
        hidden_size=facts.hidden_size,
        intermediate_size=facts.intermediate_size,
        num_attention_heads=facts.attention_heads,
        num_key_value_heads=facts.key_value_heads,
        vocab_size=facts.vocabulary_size,
        tie_word_embeddings=facts.tied_embeddings,
    )
    dtype = settings.dtype if settings.spec.lora else torch.float32
    with torch.device("meta"):
        model = Architecture(LlamaForCausalLM, config, causal=True).build(PACKED_ATTENTION).to(dtype)
    values = {slot: own_share(getattr(*slot).detach(), settings.base_mesh) for slot in slots(model)}
    return assemble(LoadedModel(model, values, set()), settings)


def _make_fake(model):
    """After assembly, since PEFT cannot move fake parameters."""

    def fake(old):
        if isinstance(old, DTensor):
            return DTensor(fake(old.to_local()), old._spec, requires_grad=False)
        return torch.empty(old.shape, dtype=old.dtype)

    replace_parameters(model, lambda _, old: fake(old))
    for module in model.modules():
        module._buffers.update({name: fake(buffer) for name, buffer in module._buffers.items()})


@contextmanager
def _fake_ranks(ranks):
    """DTensor makes tensors of global shape to learn an operation's result, which a tracker must not count."""
    propagate = ShardingPropagator._propagate_tensor_meta_non_cached

    def unseen(*arguments):
        with _disable_current_modes():
            return propagate(*arguments)

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        with mock.patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", unseen):
            yield
    finally:
        dist.destroy_process_group()


class _Meter(MemTracker):
    """torch's memory tracker, which also counts what this rank would send in ring collectives."""

    def __init__(self, context_group):
        super().__init__()
        self._mod_tracker = mock.MagicMock(is_bw=False, parents=())  # Figures for each module allow one pass only.
        self._context_name = context_group and context_group.group_name
        self.sent = Counter()

    def start_over(self):
        self._peak_mem.clear()
        self.sent.clear()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.c10d._allgather_base_.default:
            self._count("weights", args[0].nbytes, args[2])
        elif func is torch.ops.c10d._reduce_scatter_base_.default:
            self._count("gradients", args[1].nbytes, args[2])
        elif func is torch.ops.c10d.allreduce_.default:
            self._count("gradients", 2 * sum(tensor.nbytes for tensor in args[0]), args[1])
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _count(self, purpose, whole, boxed_group):
        group = dist.ProcessGroup.unbox(boxed_group)
        self.sent["context" if group.group_name == self._context_name else purpose] += whole - whole // group.size()
