"""The trainer's own step for rank 0 of any number of ranks, on fake tensors and a fake process group."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes
from transformers import AutoModelForCausalLM
from transformers.distributed.expert_parallel import AllToAllEP

from finetune_trainer.attention.function import PACKED_ATTENTION
from finetune_trainer.base.mesh import Axis, Mesh
from finetune_trainer.generation.decoding import CachedDecoding, using_attention
from finetune_trainer.generation.requests import prompt_document
from finetune_trainer.generation.training_model import generate_with_trained_weights
from finetune_trainer.kernels.attention.segmentwise import eager
from finetune_trainer.kernels.attention.varlen import torch_varlen
from finetune_trainer.kernels.layers.cross_entropy import LogitTransform
from finetune_trainer.kernels.quantized_formats import FORMATS
from finetune_trainer.kernels.quantized_weight import QuantizedWeight
from finetune_trainer.model.assembly import assemble
from finetune_trainer.model.build import BuildSettings
from finetune_trainer.model.heads import chunked_loss
from finetune_trainer.model.loading import LoadedModel, kept_in_fp32, master_weights
from finetune_trainer.model.parameters import local_shard, replace_parameters, slots
from finetune_trainer.model.quantized_targets import quantized_targets
from finetune_trainer.model.roles import Frozen, tuned_role
from finetune_trainer.model.teacher import FrozenTeacher
from finetune_trainer.model.transforms.fusing import GPU_FUSIONS
from finetune_trainer.objectives.objective import find_objective
from finetune_trainer.packing.batch_source import StepBatch
from finetune_trainer.packing.documents import next_token_document
from finetune_trainer.packing.packer import Packer
from finetune_trainer.training.accumulation import Accumulator, TokenCounts
from finetune_trainer.training.optimizer import build_optimizer, clip_gradients
from support.fake_kernels import gpu_kernels

CPU = torch.device("cpu")
MICRO_BATCHES = 2
"""The second one meets the first one's gradients; more would change nothing."""


@dataclass(frozen=True)
class Measurement:
    peak_bytes: int
    sent_bytes: Counter
    """By purpose: weights (all-gathers), gradients (reductions), context (keys and scans) and tokens (to experts)."""
    received_bytes: Counter
    """`all` that the rank receives, what of it comes `from other nodes`, and its share `of the node's network`."""
    resting_bytes: int
    """What the rank holds between steps, which is its weights and AdamW's moments."""


def simulate(config, spec, plan, longest, teacher=None, frozen=()):
    """Tracks the second step, which is the first to hold AdamW's moments throughout."""
    with fake_ranks(plan) as mesh:
        trainer = FakeTrainer(config, spec, plan, mesh, longest, teacher=teacher, frozen=frozen)
        with trainer.running(_Meter(mesh.context.group, plan)) as meter, _without_repeated_chunks(meter):
            trainer.step(micro_batches=1)
            meter.start_over()
            resting = meter.get_tracker_snapshot("current")[CPU]["Total"]
            trainer.step(MICRO_BATCHES)
        return Measurement(meter.get_tracker_snapshot("peak")[CPU]["Total"], meter.sent, meter.received, resting)


def simulate_sampling(config, spec, plan, answers, prompt_length, new_tokens):
    """Returns the peak bytes while a padded batch is generated, after a step unless the job only evaluates."""
    with fake_ranks(plan) as mesh:
        trainer = FakeTrainer(config, spec, plan, mesh, prompt_length)
        prompts = [prompt_document(np.ones(prompt_length - row % 2)) for row in range(answers)]
        with trainer.running(_Meter(mesh.context.group, plan)) as meter:
            if not spec.training.only_evaluates:
                trainer.step(micro_batches=1)
            meter.start_over()
            trainer.generate(prompts, new_tokens)
        return meter.get_tracker_snapshot("peak")[CPU]["Total"]


class FakeTrainer:
    """Assembles a model as on a GPU, and trains it on full micro-batches in which every token is trained."""

    def __init__(self, config, spec, plan, mesh, longest, fusions=GPU_FUSIONS, teacher=None, frozen=()):
        self._fusions = fusions
        # Every varlen kernel keeps the same tensors, so torch's stands for flash-attn too.
        kernel = eager if plan.attention == "eager" else torch_varlen
        role = Frozen() if spec.training.only_evaluates and spec.lora is None else tuned_role(spec, frozen)
        settings = BuildSettings(spec.model, role, spec.runtime, plan, mesh, PACKED_ATTENTION, kernel, LogitTransform())
        with gpu_kernels(fusions):
            self._build = assemble(_empty_model(config, settings), settings)
            of_teacher = replace(
                settings,
                role=Frozen(),
                plan=plan.model_copy(update={"activation_checkpointing": False, "expert_parallel": 1}),
            )
            self._teacher = teacher and assemble(_empty_model(teacher, of_teacher), of_teacher)
        self._training = spec.training.resolved(lora=spec.lora is not None)
        self._objective = find_objective(spec.training)(self._training, config, None)
        if teacher:
            self._objective = replace(self._objective, teacher=FrozenTeacher(self._teacher))
        self._accumulator = Accumulator(self._build, self._objective)
        # The sum over the ranks cannot be read from a fake tensor.
        self._accumulator._count = lambda _: (1, TokenCounts(0, 0, 0, 0))
        self._micro_batch = self.micro_batch(plan.micro_batch_tokens, longest)

    def micro_batch(self, tokens, longest):
        """So many tokens for each rank. Call it outside `running`, since packing needs real values."""
        context, has_pairs = self._build.settings.mesh.context, self._training.trains_on_pairs
        capacity, sharing = tokens * context.size, has_pairs
        examples = _pairs(longest, capacity, sharing=sharing) if has_pairs else _examples(longest, capacity)
        random = np.random.RandomState(0)
        examples = [self._objective.check_example(example, random) for example in examples]
        return Packer(context_group=context.group, share_prefixes=sharing).micro_batch(examples, len(examples[0]))

    @contextmanager
    def running(self, observer):
        """`observer` is a dispatch mode, which sees every operation from the creation of the weights on."""
        with gpu_kernels(self._fusions), FakeTensorMode(allow_non_fake_inputs=True), _routing_evenly(), observer:
            for build in filter(None, (self._build, self._teacher)):
                _make_fake(build.hf_model)
            if not self._training.only_evaluates:
                self._optimizer = build_optimizer(self._build.checkpoint_model, self._training)
            yield observer

    def step(self, micro_batches):
        self.backward([self._micro_batch] * micro_batches)
        self.update()

    def backward(self, micro_batches):
        self._accumulator.backward(StepBatch(micro_batches), torch.amp.GradScaler("cpu", enabled=False))

    def generate(self, prompts, new_tokens):
        """Runs the sampler's own passes. Its loop needs the tokens' values, so every answer runs to the limit here."""
        model = self._build.hf_model
        attention = "sdpa" if model._supports_sdpa else "eager"

        def decode():
            with using_attention(model, attention):
                decoding = CachedDecoding(model, prompts, None, new_tokens)
                logits = decoding.prefill()
                for _ in range(new_tokens - 1):
                    logits = decoding.extend(logits.float().log_softmax(dim=1).argmax(dim=1))

        peers = mock.Mock(any=lambda value: [value])
        generate_with_trained_weights(self._build, attention, peers, decode)

    def before_each_micro_batch(self, callback):
        """It is called ahead of FSDP's own hook, which gathers the embedding."""
        self._build.fsdp_root.register_forward_pre_hook(lambda *_: callback(), prepend=True)

    def update(self):
        clip_gradients(self._optimizer, self._training.max_grad_norm)
        self._optimizer.step()
        self._optimizer.zero_grad()


def _routing_evenly():
    """Gives every rank of an expert group the same number of tokens, since fake counts cannot be read."""
    dispatch = AllToAllEP._dispatch_tokens

    def evenly(self, hidden_states, top_k_index, top_k_weights):
        sizes = [len(part) for part in np.array_split(range(top_k_index.numel()), self.ep_mesh.size())]
        with mock.patch.object(FakeTensor, "tolist", return_value=[sizes, sizes]):
            return dispatch(self, hidden_states, top_k_index, top_k_weights)

    return mock.patch.object(AllToAllEP, "_dispatch_tokens", evenly)


def _without_repeated_chunks(meter):
    """Makes the loss jump to its last chunk once a whole chunk has left the memory in use as it found it.

    The chunks between would only repeat that one's allocations. If memory grows from chunk to chunk, none is skipped.
    """

    def chunk_starts(*bounds):
        starts, in_use_before = range(*bounds), None
        for start in starts[:-1]:
            in_use = meter.get_tracker_snapshot("current")[CPU]["Total"]
            if in_use == in_use_before:
                break
            in_use_before = in_use
            yield start
        yield from starts[-1:]

    return mock.patch.object(chunked_loss, "range", chunk_starts, create=True)


def _examples(longest, capacity):
    lengths = [longest]
    while sum(lengths) < capacity:
        lengths.append(min(longest, capacity - sum(lengths)))
    return [[next_token_document(np.ones(length), np.ones(length))] for length in lengths]


def _pairs(length, capacity, *, sharing):
    """Half of each sequence is the prompt. The last pair is made shorter, to fill the micro-batch."""
    rows_per_token = 1.5 if sharing else 2
    pairs = []
    for number, (document,) in enumerate(_examples(length, int(capacity / rows_per_token))):
        prompt, answer = np.full(len(document) // 2, 2 + number), np.ones(len(document) - len(document) // 2)
        labels = np.append(np.full(len(prompt), -100), answer)
        pairs.append([next_token_document(np.append(prompt, token * answer), labels) for token in (0, 1)])
    return pairs


def _empty_model(config, settings):
    """What the loader would return, with no values."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, attn_implementation=PACKED_ATTENTION, dtype=settings.dtype)
    in_fp32 = kept_in_fp32(model, settings.dtype)
    masters = master_weights(model, settings.role)
    in_full = {*masters.values(), *in_fp32}
    replace_parameters(model, lambda slot, empty: empty.float() if slot in in_full else empty)
    values = {slot: local_shard(getattr(*slot).detach(), settings.base_mesh) for slot in slots(model)}
    quantized = {}
    name = settings.model.quantization
    for slot in quantized_targets(model, name, masters).slots if name else ():
        whole = FORMATS[name].empty(values.pop(slot).shape, torch.device("meta"))
        quantized[slot] = FORMATS[name](*(local_shard(part, settings.base_mesh) for part in whole))
    return LoadedModel(model, values, in_fp32, quantized, [])


def _make_fake(model):
    """After assembly, since PEFT cannot move fake parameters."""

    def fake(old):
        if isinstance(old, DTensor):
            return DTensor(fake(old.to_local()), old._spec, requires_grad=False)
        return torch.empty(old.shape, dtype=old.dtype)

    replace_parameters(model, lambda _, old: fake(old))
    for module in model.modules():
        module._buffers.update({name: fake(buffer) for name, buffer in module.named_buffers(recurse=False)})


@contextmanager
def fake_ranks(plan):
    """DTensor makes tensors of global shape to learn an operation's result, which a tracker must not count."""
    propagate = ShardingPropagator._propagate_tensor_meta_non_cached

    def unseen(*arguments):
        with _disable_current_modes():
            return propagate(*arguments)

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=plan.ranks)
    try:
        with (
            mock.patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", unseen),
            mock.patch.object(Axis, "all_gather", lambda axis, value: [value] * axis.size),
        ):
            mesh = Mesh.arrange(
                CPU, shard_size=plan.shard_size, context_size=plan.context_parallel, expert_size=plan.expert_parallel
            )
            if plan.context_parallel > 1:
                # A group of its own tells this traffic from FSDP's among the same ranks.
                mesh = replace(mesh, context=Axis(dist.new_group(list(range(plan.context_parallel)))))
            yield mesh
    finally:
        dist.destroy_process_group()


class _Meter(MemTracker):
    """torch's memory tracker, which also counts what this rank would send and receive in collectives."""

    def __init__(self, context_group, plan):
        super().__init__()
        self._mod_tracker = mock.MagicMock(is_bw=False, parents=())  # Figures for each module allow one pass only.
        self._context_name = context_group and context_group.group_name
        self._per_node = plan.processes_per_node
        self.sent, self.received = Counter(), Counter()

    def start_over(self):
        self._peak_mem.clear()
        self.sent.clear()
        self.received.clear()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if QuantizedWeight in types:
            return NotImplemented  # It holds no memory itself, and what it dequantizes comes back here.
        if func is torch.ops.c10d._allgather_base_.default:
            self._count("weights", args[0].nbytes, args[2])
        elif func is torch.ops.c10d._reduce_scatter_base_.default:
            self._count("gradients", args[1].nbytes, args[2])
        elif func is torch.ops.c10d.allreduce_.default:
            self._count("gradients", 2 * sum(tensor.nbytes for tensor in args[0]), args[1])
        elif func is torch.ops._c10d_functional.all_to_all_single.default:
            self._count("tokens", args[0].nbytes, args[3])
        elif func is torch.ops.c10d.alltoall_base_.default:
            self._count("tokens", args[1].nbytes, args[2])
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _count(self, purpose, whole, group):
        group = _resolve_process_group(group) if isinstance(group, str) else dist.ProcessGroup.unbox(group)
        neighbours = sum(rank < self._per_node for rank in dist.get_process_group_ranks(group))
        remote = whole - whole * neighbours // group.size()
        # A ring brings each byte into a node once, whereas an all-to-all has different bytes for each of its ranks.
        on_network = remote if purpose == "tokens" else remote // neighbours
        self.received.update(
            {"all": whole - whole // group.size(), "from other nodes": remote, "of the node's network": on_network}
        )
        self.sent["context" if group.group_name == self._context_name else purpose] += whole - whole // group.size()
