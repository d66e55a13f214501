"""The planner's memory estimate beside torch's tracking of the real step, and what each rank sends.

Steps run on fake tensors and a fake process group, in the layout that the planner picks.
"""

import argparse
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from finetune_api.errors import JobError
from finetune_operator.placement import plan_job
from finetune_operator.placement.quantities import GIB
from support.placement import fleet_of, gpu_nodes, job_spec, with_pairs
from support.published_models import CONFIGS, as_trained, config_of, facts_of
from support.simulation import MICRO_BATCHES, simulate

MOST_UNDER, MOST_OVER = -0.05, 0.10
SENT = ("weights", "gradients", "context", "tokens")
RECEIVED = ("all", "from other nodes", "of the node's network")


CHOICES = {
    "frozen embedding": {"freeze": [r"model\.embed_tokens\..*"]},
    "first 20 blocks frozen": {"freeze": [r"model\.embed_tokens\..*", r"model\.layers\.1?\d\..*"]},
    "frozen MLPs": {"freeze": [r".*\.mlp\..*"]},
    "whole tables": {"trainModules": ["embed_tokens", "lm_head"]},
    "whole embedding": {"trainModules": ["embed_tokens"]},
    "from block 20 on": {"targetPattern": r"model\.layers\.[2-9]\d\..*_proj"},
}


class Case(NamedTuple):
    model: str
    lora: bool
    checkpointing: str = "auto"
    gpus: int | str = "auto"
    longest: int = 4096
    objective: str = "causal-lm"
    quantization: str | None = None
    experts: bool = False
    gpu: str = "H100"
    batch: int = 4096
    rdma: bool = False
    choice: str | None = None
    """A key of CHOICES."""
    expert_parallel: int | str = "auto"

    def __str__(self):
        traits = {self.quantization: self.quantization, "experts": self.experts}
        traits |= {self.objective: self.objective != "causal-lm"}
        traits |= {f"batch {self.batch}": self.batch != 4096, "RDMA": self.rdma, self.choice: self.choice}
        traits |= {f"expertParallel {self.expert_parallel}": self.expert_parallel != "auto"}
        job = f"{self.model} {'LoRA' if self.lora else 'full'}"
        return ", ".join([job, *(trait for trait, is_set in traits.items() if is_set)])


LARGE_CASES = [
    Case("Llama-3.1-8B", lora=False, gpus=64),
    Case("Llama-3.1-8B", lora=False, gpus=64, longest=524_288),
    Case("Llama-3.1-70B", lora=False, gpus=512),
    Case("Qwen3-30B-A3B", lora=True, gpus=8),
    *(Case(model, lora, longest=262_144) for model in ("Nemotron-H-8B", "Qwen3.5-9B") for lora in (False, True)),
]
PAIR_CASES = [
    *(Case("Llama-3.1-8B", lora, switch, objective="dpo") for lora in (False, True) for switch in ("never", "always")),
    Case("Llama-3.1-8B", lora=True, longest=32_768, objective="dpo"),
    Case("Llama-3.1-8B", lora=False, gpus=16, longest=131_072, objective="orpo"),
    Case("Llama-3.2-1B", lora=False, objective="simpo"),
    Case("Qwen3-30B-A3B", lora=True, objective="dpo"),
]
SMALL_GPU_CASES = [
    Case("Llama-3.1-8B", lora=True, gpus=1, quantization="nf4", gpu="T4"),
    Case("Llama-3.1-8B", lora=True, quantization="nf4", gpu="L4", objective="dpo"),
    Case("Llama-3.1-8B", lora=True, quantization="nf4", longest=131_072, gpu="L4"),
    Case("Llama-3.1-8B", lora=True, gpus=1, quantization="int8", gpu="L4"),
    Case("Llama-3.1-70B", lora=True, quantization="int8", gpu="L4"),
    Case("Llama-3.1-70B", lora=True, gpus=1, quantization="nf4"),
    Case("Llama-3.1-70B", lora=True, quantization="nf4", gpu="L4"),
    *(
        Case(model, lora=True, quantization="nf4" if nf4 else None, experts=experts, gpu=gpu)
        for model in ("Qwen3-30B-A3B", "gpt-oss-20b")
        for nf4, experts, gpu in ((True, False, "L4"), (False, True, "H100"), (True, True, "H100"), (True, True, "L4"))
    ),
    Case("Nemotron-3-Nano-30B-A3B", lora=True, quantization="nf4", experts=True),
]
PARTIAL_CASES = [
    Case("Qwen3-30B-A3B", lora=True, experts=True, gpus=8, batch=32),
    Case("Llama-3.1-8B", lora=False, gpus=4, longest=16_384, batch=32),
    Case("Llama-3.1-70B", lora=False, longest=131_072, batch=16, rdma=True),
    Case("Nemotron-H-8B", lora=True, longest=32_768, batch=32),
    Case("Nemotron-3-Nano-30B-A3B", lora=False, gpus=16, longest=16_384, batch=32, rdma=True),
]
CHOICE_CASES = [
    Case(model, "freeze" not in fields, gpus=gpus, choice=choice)
    for choice, fields in CHOICES.items()
    for model, gpus in (("Qwen3-4B", 1), ("Llama-3.1-8B", 4))
] + [
    Case("Qwen3-30B-A3B", lora=False, gpus=2, choice="frozen MLPs"),
    Case("Llama-3.1-8B", lora=True, quantization="nf4", gpus=2, gpu="L4", choice="whole tables"),
]
EXPERT_CASES = [
    *(Case("Qwen3-235B-A22B", False, gpus=128, batch=128, rdma=True, expert_parallel=n) for n in (1, 8, "auto")),
    Case("Qwen3-235B-A22B", lora=True, gpus=16, batch=16, rdma=True),
    *(Case("Qwen3-30B-A3B", lora, gpus=8, batch=32, expert_parallel=4) for lora in (False, True)),
    Case("Qwen3-30B-A3B", lora=True, experts=True, gpus=8, batch=8, expert_parallel=8),
    Case("Qwen3-30B-A3B", lora=True, experts=True, quantization="nf4", gpus=4, gpu="L4", batch=4, expert_parallel=4),
    Case("gpt-oss-20b", lora=False, gpus=64, batch=128, rdma=True, expert_parallel=8),
    *(Case("Nemotron-3-Nano-30B-A3B", lora, gpus=16, batch=32, rdma=True, expert_parallel=8) for lora in (False, True)),
]
CASES = [
    *(Case(model, lora, switch) for model in CONFIGS for lora in (False, True) for switch in ("never", "always")),
    *LARGE_CASES,
    *PAIR_CASES,
    *SMALL_GPU_CASES,
    *PARTIAL_CASES,
    *CHOICE_CASES,
    *EXPERT_CASES,
]
SELECTIONS = {
    "all": CASES,
    "pairs": PAIR_CASES,
    "nf4": SMALL_GPU_CASES,
    "partial": PARTIAL_CASES,
    "chosen": CHOICE_CASES,
    "experts": EXPERT_CASES,
}


@cache
def model_facts(model):
    return facts_of(config_of(model))


def job_of(case):
    """The arguments of `plan_job`: the spec, the facts and the fleet."""
    chosen = CHOICES.get(case.choice, {})
    spec = job_spec(
        model={"uri": "hf://owner/name", "quantization": case.quantization},
        lora={"experts": case.experts} | chosen if case.lora else None,
        training={"maxLength": case.longest, "batchSize": case.batch, "objective": case.objective}
        | ({} if case.lora else chosen),
        resources={"gpus": case.gpus},
        runtime={"activationCheckpointing": case.checkpointing, "expertParallel": case.expert_parallel},
    )
    facts = as_trained(config_of(case.model), spec)[2] if chosen else model_facts(case.model)
    if spec.training.trains_on_pairs:
        facts = with_pairs(facts, case.longest)
    return spec, facts, fleet_of(gpu_nodes(case.gpu, 64, allocatable={"rdma/ib": 8} if case.rdma else None))


def described(layout):
    traits = {
        f"shard {layout.shard_size}": layout.shard_size > 1,
        f"CP {layout.context_parallel}": layout.context_parallel > 1,
        f"EP {layout.expert_parallel}": layout.expert_parallel > 1,
        f"{layout.micro_batch_tokens:,} tokens": True,
        f"recompute {layout.recomputed_percent or 100}%": layout.activation_checkpointing,
        "kept gathered": layout.keep_gathered,
    }
    return ", ".join(trait for trait, present in traits.items() if present)


def measure(case):
    """Prints one row and returns the estimate's relative error, or None if the planner refuses the job."""
    spec, facts, fleet = job_of(case)
    try:
        plan = plan_job(spec, facts, fleet)
    except JobError as error:
        print(f"| {case} | {error.message} |", flush=True)
        return None
    config = config_of(case.model).get_text_config()
    spec, frozen, _ = as_trained(config, spec) if case.choice else (spec, (), None)
    measured = simulate(config, spec, plan, case.longest, frozen=frozen)
    error = plan.estimated_memory_bytes / measured.peak_bytes - 1
    sent = " / ".join(f"{measured.sent_bytes[purpose] / GIB:.1f}" for purpose in SENT)
    received = " / ".join(f"{measured.received_bytes[source] / MICRO_BATCHES / 1e9:,.0f}" for source in RECEIVED)
    cells = (
        case,
        f"{plan.ranks} {case.gpu}",
        f"{case.longest:,}",
        described(plan),
        f"{measured.peak_bytes / GIB:.1f}",
        f"{plan.estimated_memory_bytes / GIB:.1f}",
        f"{error:+.1%}",
        sent,
        received,
    )
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--jobs", choices=SELECTIONS, default="all", help="nf4 includes int8 and LoRA on experts")
    options = parser.parse_args()
    print(f"GiB for each rank, in a step of {MICRO_BATCHES} micro-batches\n")
    traffic = f"Sent: {' / '.join(SENT)} | GB received for each micro-batch: {' / '.join(RECEIVED)}"
    print(f"| Job | GPUs | Longest | Layout | Tracked | Estimate | Error | {traffic} |")
    print("|---" * 9 + "|")
    results = [measure(case) for model in options.models for case in SELECTIONS[options.jobs] if case.model == model]
    errors = [error for error in results if error is not None]
    print(f"\nErrors from {min(errors):+.1%} to {max(errors):+.1%} (target: {MOST_UNDER:+.0%} to {MOST_OVER:+.0%})")
    sys.exit(min(errors) < MOST_UNDER or max(errors) > MOST_OVER)


if __name__ == "__main__":
    main()
