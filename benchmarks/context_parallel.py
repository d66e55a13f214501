"""Each rank's activation memory and attention work on one long document, without and with context parallelism.

With --hybrids, it instead counts the memory of whole hybrid models on fake tensors, beside the planner's estimate.
"""

import argparse
import ctypes
import os
import re
import sys
import tempfile
from itertools import product
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from finetune_api.plan import Plan
from finetune_operator.placement.memory import estimate
from finetune_operator.placement.quantities import GIB
from finetune_operator.placement.workload import TrainingLayout, Workload
from finetune_trainer.checks import kernel_choice as choice
from support.engines import Case
from support.models import save_tiny_model
from support.placement import job_spec
from support.published_models import config_of, facts_of
from support.ranks import run_ranks
from support.simulation import simulate
from support.stock import random_rows

SHAPE = {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 8, "num_attention_heads": 4}
M_MMAP_THRESHOLD = -3
HYBRIDS = ("Nemotron-H-8B", "Qwen3.5-9B")
HYBRID_TOKENS = 131_072


def resident_megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(case):
    """The peak of the second step above the memory at rest, and the query-key pairs that this rank attends to."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 * 1024)  # So that a freed tensor leaves the process at once.
    pairs, kernel = [], choice.ADAPTERS["sdpa"]

    def counted(q, k, v, segments, scoring):
        pairs.append(segments.attention_area())
        return kernel(q, k, v, segments, scoring)

    choice.ADAPTERS["sdpa"] = counted
    trainer = case.trainer()
    trainer.step(1)
    pairs.clear()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    at_rest = resident_megabytes("VmRSS")
    trainer.step(2)
    return resident_megabytes("VmHWM") - at_rest, sum(pairs)


def count_hybrid(model, recompute):
    """LoRA on a base that is not sharded, so that the peak above the memory at rest is activations and logits."""
    config, alone = config_of(model), None
    workload = Workload(facts_of(config), lora_rank=16, compute_bytes=2, longest=HYBRID_TOKENS)
    for ranks in (1, 8):
        layout = TrainingLayout(1, ranks, HYBRID_TOKENS // ranks, recompute, keep_gathered=ranks > 1)
        numerics = {"attention": "sdpa", "precision": "bf16"}
        plan = Plan(vendor="nvidia", nodes=1, processes_per_node=ranks, **numerics, **layout._asdict())
        tracked = simulate(config, job_spec(lora={"rank": 16}), plan, HYBRID_TOKENS)
        activations = tracked.peak_bytes - tracked.resting_bytes
        alone = alone or activations
        error = estimate(workload, layout, ranks).total / tracked.peak_bytes - 1
        print(
            f"{model}, {'all' if recompute else 'no'} blocks recomputed, CP {ranks}: {activations / GIB:.1f} GiB, "
            f"{activations / alone:.1%} of CP 1; the estimate of the whole peak is off by {error:+.1%}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4095)
    parser.add_argument("--hybrids", action="store_true")
    options = parser.parse_args()
    if options.hybrids:
        for model, recompute in product(HYBRIDS, (True, False)):
            count_hybrid(model, recompute)
        return
    tokens = options.tokens
    with tempfile.TemporaryDirectory() as name:
        folder = save_tiny_model(Path(name), max_position_embeddings=tokens, **SHAPE)
        alone = None
        for ranks in (1, 2, 4):
            case = Case(folder, random_rows([tokens]), {"training": {"epochs": 2}}, {"contextParallel": ranks})
            memory, pairs = zip(*run_ranks(ranks, measure, case), strict=True)
            alone = alone or max(memory)
            print(
                f"CP {ranks}: {max(memory):.0f} MB on the fullest rank, {max(memory) / alone:.0%} of CP 1; "
                f"attention work differs by {max(pairs) / min(pairs) - 1:.1%} across ranks"
            )


if __name__ == "__main__":
    main()
