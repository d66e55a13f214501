"""The share of a GPU step that matmuls and attention take, by counted bytes and FLOPs, with and without fused layers.

The trainer's own step runs on fake tensors. Each operation is priced at its FLOPs or at the bytes that it reads and
writes, whichever takes longer. This is a model and not a timing: it leaves out launches and the network.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from finetune_operator.placement import plan_job
from finetune_trainer.kernels.layers.adapted_linear import FusedLora
from finetune_trainer.model.transforms.fusing import GPU_FUSIONS
from support.placement import fleet_of, gpu_nodes, job_spec
from support.published_models import CONFIGS, config_of, facts_of
from support.simulation import MICRO_BATCHES, FakeTrainer, fake_ranks

# What an H100 sustains.
FLOPS = 660e12
BYTES_PER_SECOND = 2.6e12
LORA_RANK = 16
MATMUL_PARTS = ("matmuls", "attention", "LoRA's thin matmuls")

_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view")
_LOOKUPS = ("embedding", "index", "index_select", "gather")


class CostCounter(TorchDispatchMode):
    def __init__(self, longest):
        super().__init__()
        self._longest = longest
        self.seconds = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if func.is_view or name in _ALLOCATIONS or func.namespace == "prim":
            return result
        moved = _bytes(result) if name in _LOOKUPS else _bytes((args, kwargs))
        moved += _bytes(result) + _bytes_read_again(name, args)
        part, flops = self._arithmetic(name, args, result)
        self.seconds[part] += max(flops / FLOPS, moved / BYTES_PER_SECOND)
        return result

    def _arithmetic(self, name, args, result):
        if name in ("mm", "addmm", "addmm_", "_grouped_mm"):
            left, right = args[1:3] if name.startswith("addmm") else args[:2]
            sizes = (*left.shape[-2:], right.size(-1))
            part = "LoRA's thin matmuls" if LORA_RANK in sizes else "matmuls"
            return part, 2 * sizes[0] * sizes[1] * sizes[2]
        if name == "grouped_matmul":
            stack, up = args[2], args[6]
            flops = 2 * result.numel() * (stack.size(1) + (0 if up is None else up.size(1)))
            return "LoRA's thin matmuls" if LORA_RANK in stack.shape[1:] else "matmuls", flops
        if name == "grouped_outer":
            flops = 2 * len(args[0] if args[1] is None else args[1]) * result.size(1) * result.size(2)
            return "LoRA's thin matmuls" if LORA_RANK in result.shape[1:] else "matmuls", flops
        if name.startswith("_varlen_attn"):
            # A query sees half of its example. The forward pass is two matmuls, and the backward pass is five.
            matmuls = 5 if name.endswith("backward") else 2
            return "attention", matmuls * args[0].numel() * self._longest
        return "fused layers" if name == "fused_kernel" else "other", 0


def _bytes_read_again(name, args):
    """The experts' kernels read a token once for each of its experts, and the sort reads all ids twice for each."""
    if name == "sort_by_expert":
        return (2 * args[1] - 1) * args[0].nbytes
    gathered = {"grouped_matmul": [args[:2]], "grouped_outer": [args[:2], args[2:4]]}.get(name, [])
    return sum(rows.nbytes // len(rows) * len(index) - rows.nbytes for rows, index in gathered if index is not None)


def _bytes(values):
    """A broadcast tensor is read once."""
    tensors = (value for value in tree_leaves(values) if isinstance(value, torch.Tensor))
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)


def count(config, spec, plan, longest, fusions):
    with fake_ranks(plan) as mesh:
        trainer = FakeTrainer(config, spec, plan, mesh, longest, fusions)
        with trainer.running(CostCounter(longest)) as counter:
            trainer.step(micro_batches=1)
            counter.seconds.clear()
            trainer.step(MICRO_BATCHES)
    return counter.seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=CONFIGS, default="Llama-3.1-8B")
    parser.add_argument("--full", action="store_true", help="a full fine-tune in place of LoRA")
    parser.add_argument("--experts", action="store_true", help="LoRA on a mixture's experts too")
    parser.add_argument("--tokens", type=int, default=4096, help="in each example")
    options = parser.parse_args()
    lora = None if options.full else {"rank": LORA_RANK, "experts": options.experts}
    spec = job_spec(lora=lora, training={"maxLength": options.tokens}, resources={"gpus": 1})
    config = config_of(options.model)
    plan = plan_job(spec, facts_of(config), fleet_of(gpu_nodes("H100")))
    recompute = "with" if plan.activation_checkpointing else "without"
    print(f"{MICRO_BATCHES} micro-batches of {plan.micro_batch_tokens:,} tokens on one H100, {recompute} recomputation")
    for label, fusions in {"only LoRA fused": (FusedLora(),), "all layers fused": GPU_FUSIONS}.items():
        seconds = count(config, spec, plan, options.tokens, fusions)
        share = sum(seconds[part] for part in MATMUL_PARTS) / seconds.total()
        parts = ", ".join(f"{part} {spent / seconds.total():.1%}" for part, spent in seconds.most_common())
        print(f"{label}: {seconds.total():.2f} s, {share:.1%} in matmuls and attention ({parts})", flush=True)


if __name__ == "__main__":
    main()
