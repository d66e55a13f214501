"""The planner's memory estimate beside torch's tracking of the real step, and what each rank sends.

Steps run on fake tensors and a fake process group, in the layout that the planner picks for 80 GB GPUs.
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from finetune_api.errors import JobError
from finetune_operator.placement import plan_job
from finetune_operator.placement.memory import TrainingLayout, Workload, estimate
from finetune_operator.placement.quantities import GIB
from support.placement import LLAMA_1B, LLAMA_8B, LLAMA_70B, fleet_of, gpu_nodes, job_spec
from support.simulation import MICRO_BATCHES, simulate

MODELS = {"1B": LLAMA_1B, "8B": LLAMA_8B, "70B": LLAMA_70B}
LORA_RANK = 16
TOLERANCE = 0.15


class Case(NamedTuple):
    model: str
    lora: bool
    ranks: int
    longest: int = 4096


CASES = [
    *(Case(model, lora, ranks) for model in MODELS for lora in (False, True) for ranks in (1, 8, 64)),
    Case("8B", False, 64, longest=524_288),
    Case("70B", False, 512),
]


def planned_layout(case: Case) -> TrainingLayout | None:
    spec = job_spec(
        lora={"rank": LORA_RANK} if case.lora else None,
        training={"maxLength": case.longest, "batchSize": 8 * case.ranks},
        resources={"gpus": case.ranks},
    )
    try:
        plan = plan_job(spec, MODELS[case.model], fleet_of(gpu_nodes("H100", 64)))
    except JobError:
        return None
    return TrainingLayout(*(getattr(plan, field) for field in TrainingLayout._fields))


def measure(case: Case) -> float:
    """Prints one row and returns the estimate's relative error."""
    planned = planned_layout(case)
    layout = planned or TrainingLayout(case.ranks, 1, case.longest, activation_checkpointing=True)
    workload = Workload(MODELS[case.model], LORA_RANK if case.lora else None, 2, case.longest)
    measured, expected = simulate(workload, layout, case.ranks), estimate(workload, layout, case.ranks).total
    error = expected / measured.peak_bytes - 1
    traits = {
        f"shard {layout.shard_size}": True,
        f"CP {layout.context_parallel}": layout.context_parallel > 1,
        f"{max(layout.micro_batch_tokens, case.longest // layout.context_parallel):,} tokens": True,
        "recompute": layout.activation_checkpointing,
        "kept gathered": layout.keep_gathered,
        "refused": planned is None,
    }
    sent = " / ".join(f"{measured.sent_bytes[purpose] / GIB:.1f}" for purpose in ("weights", "gradients", "context"))
    cells = (
        f"{case.model} {'LoRA' if case.lora else 'full'}",
        case.ranks,
        f"{case.longest:,}",
        ", ".join(trait for trait, present in traits.items() if present),
        f"{measured.peak_bytes / GIB:.1f}",
        f"{expected / GIB:.1f}",
        f"{error:+.1%}",
        sent,
    )
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--ranks", nargs="+", type=int, help="Only the cases with these numbers of ranks.")
    options = parser.parse_args()
    print(f"GiB for each rank, in a step of {MICRO_BATCHES} micro-batches\n")
    print("| Model | Ranks | Longest | Layout | Tracked | Estimate | Error | Sent: weights / gradients / context |")
    print("|---|---|---|---|---|---|---|---|")
    chosen = (case for case in CASES if case.model in options.models and case.ranks in (options.ranks or [case.ranks]))
    worst = max((abs(measure(case)) for case in chosen), default=0)
    print(f"\nWorst error: {worst:.1%} (target: {TOLERANCE:.0%})")
    sys.exit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
