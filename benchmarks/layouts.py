"""The counted time of each plan's step, beside that of the best layout that fits on the same GPUs.

The jobs are those of memory_estimate.py, and step_counts.py counts their time. The rivals have every shard size, up to
16 examples in a micro-batch, and the fewest recomputed blocks that fit; where the plan splits sequences, they also have
other degrees, and likewise where it divides experts. A rival fits if its estimated memory is within the limit that the
plan keeps to.
"""

import argparse
import sys
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from memory_estimate import SELECTIONS, described, job_of
from step_counts import Job, step_seconds

from finetune_api.errors import JobError
from finetune_operator.placement import plan_job
from finetune_operator.placement.allocations import Allocation, gpu_budget
from finetune_operator.placement.fitting import fit
from finetune_operator.placement.memory import room_needed
from finetune_operator.placement.request import SizingRequest
from finetune_operator.placement.sizing import FRACTION_WITH_HEADROOM
from finetune_operator.placement.workload import TrainingLayout
from support.published_models import CONFIGS

MOST_OVER_THE_BEST = 1.10
MOST_EXAMPLES = 16
RECOMPUTATION = {
    "never": [(False, None)],
    "always": [(True, None)],
    "auto": [(False, None), *((True, percent) for percent in range(1, 100)), (True, None)],
}


def rivals(job, workload, limit):
    plan = job.plan
    divisors = [number for number in range(1, plan.ranks + 1) if plan.ranks % number == 0]
    groups = [number for number in divisors if number % plan.processes_per_node == 0]
    degrees = [1]
    if plan.context_parallel > 1:
        degrees = [number for number in divisors if number in groups or plan.processes_per_node % number == 0]
    # The trainer ignores `keep_gathered` for LoRA on one rank.
    gathered = [False] if plan.ranks == 1 and job.spec.lora else [False, True]
    weights = dict.fromkeys([*product(groups, gathered), *([(1, gathered[-1])] if job.spec.lora else [])])
    of_experts = [plan.expert_parallel]
    if plan.expert_parallel > 1 and job.spec.runtime.expert_parallel == "auto":
        of_experts = [number for number in divisors if workload.sublayers.experts.count % number == 0]
    choices = product(degrees, of_experts, weights, range(1, MOST_EXAMPLES + 1))
    for degree, experts, (shard_size, keep_gathered), examples in choices:
        if shard_size % experts:
            continue
        tokens = examples * job.example_tokens(degree)
        layouts = (
            TrainingLayout(shard_size, degree, tokens, recompute, keep_gathered, percent, experts)
            for recompute, percent in RECOMPUTATION[job.spec.runtime.activation_checkpointing]
        )
        if fitting := next((one for one in layouts if room_needed(workload, one, plan.ranks) <= limit), None):
            yield fitting


def measure(case):
    """Prints one row and returns the plan's time over the best rival's, or None if the planner refuses the job."""
    spec, facts, fleet = job_of(case)
    try:
        plan = plan_job(spec, facts, fleet)
    except JobError as error:
        print(f"| {case} | {error.message} |", flush=True)
        return None
    (gpu,) = (pool.kind.gpu for pool in fleet.pools if pool.kind.gpu)
    request, budget = SizingRequest.of(spec, facts), gpu_budget(gpu)
    network = plan.network or "rdma"
    sized = fit(request, gpu, (Allocation(plan.nodes, plan.processes_per_node, budget),), network)
    job = Job(case.model, spec, plan, case.longest, request.batch.examples)
    planned = TrainingLayout(*(getattr(plan, field) for field in TrainingLayout._fields))

    def seconds(layout, host_slowdown=1):
        share = sized.workload.recomputed_blocks(layout) / sized.workload.model.layers
        return step_seconds(job, layout, share, host_slowdown)

    def over_the_best(layouts, host_slowdown=1):
        return seconds(planned, host_slowdown) / min(seconds(layout, host_slowdown) for layout in layouts)

    keeps_headroom = plan.estimated_memory_bytes <= FRACTION_WITH_HEADROOM * budget
    fitting = [planned, *rivals(job, sized.workload, FRACTION_WITH_HEADROOM * budget if keeps_headroom else budget)]
    cells = (
        case,
        f"{plan.ranks} {case.gpu}",
        case.checkpointing,
        described(planned),
        described(min(fitting, key=seconds)),
        f"{seconds(planned):,.2f}",
        f"{sized.step_time.seconds:,.2f}",
        f"{over_the_best(fitting):.3f}",
        f"{over_the_best(fitting, 0.5):.2f} / {over_the_best(fitting, 2):.2f}",
        f"{over_the_best([planned, *rivals(job, sized.workload, budget)]):.2f}",
    )
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return over_the_best(fitting)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CONFIGS, default=list(CONFIGS))
    parser.add_argument("--jobs", choices=sorted(SELECTIONS.keys() - {"chosen"}), default="all")
    options = parser.parse_args()
    print(
        "| Job | GPUs | Checkpointing | Plan | Best | Counted, s | Planner's estimate, s | Plan / best "
        "| With a host twice as fast / slow | If rivals give up the headroom |"
    )
    print("|---" * 10 + "|")
    # Time is extrapolated from one and two blocks, which cannot stand for a job that trains only some of its weights.
    cases = [case for case in SELECTIONS[options.jobs] if not case.choice]
    results = [measure(case) for model in options.models for case in cases if case.model == model]
    worst = max(ratio for ratio in results if ratio is not None)
    print(f"\nThe worst plan takes {worst:.3f} times as long as its best rival (target: {MOST_OVER_THE_BEST:.2f})")
    sys.exit(worst > MOST_OVER_THE_BEST)


if __name__ == "__main__":
    main()
