"""Simulates the same jobs on a busy cluster of 64 GPUs with and without resources.maxGpus.

The operator's own decisions run against the scheduler, kubelets and trainers of tests/support/busy_cluster.py.
"""

import argparse
import math
import random
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.busy_cluster import BusyCluster

NODES, GPUS = 8, 64
SIZES = {1: 3, 2: 3, 4: 3, 8: 3, 16: 1}
"""How often each value of resources.gpus occurs."""
MEDIAN_HOURS, SPREAD = 2.0, 0.8
GROWTH = 4
STEP_GPU_SECONDS = 21
"""About what the simulated trainers need for a step. It turns a job's drawn length into its number of steps."""
SHARES = {"none": 0.0, "half": 0.5, "all": 1.0}


class Arrival(NamedTuple):
    gap_seconds: int
    gpus: int
    steps: int
    draw: float
    """A job is elastic if this is below the share of elastic jobs."""


def arrivals(seed: int, hours: float, load: float) -> list[Arrival]:
    generator = random.Random(seed)
    mean_gpus = statistics.fmean(SIZES, SIZES.values())
    mean_gap = 3600 * mean_gpus * MEDIAN_HOURS * math.exp(SPREAD**2 / 2) / (load * GPUS)
    jobs, elapsed = [], 0
    while (elapsed := elapsed + (gap := round(generator.expovariate(1 / mean_gap)))) < 3600 * hours:
        (gpus,) = generator.choices(list(SIZES), list(SIZES.values()))
        seconds = 3600 * generator.lognormvariate(math.log(MEDIAN_HOURS), SPREAD)
        jobs.append(Arrival(gap, gpus, math.ceil(seconds * gpus / STEP_GPU_SECONDS), generator.random()))
    return jobs


def simulate(jobs: list[Arrival], share: float) -> dict[str, float]:
    cluster = BusyCluster(NODES, poll_seconds=300)
    runs = []
    for index, job in enumerate(jobs):
        cluster.wait(job.gap_seconds)
        max_gpus = GROWTH * job.gpus if job.draw < share else None
        runs.append(cluster.submit(f"job-{index}", job.gpus, max_gpus, steps=job.steps))
    idle_hours = cluster.idle_gpu_seconds / 3600
    while not all(run.status.phase.final for run in runs):
        cluster.wait(3600)
    assert all(run.status.phase == "Succeeded" for run in runs), [run.status.message for run in runs]
    hours = [(run.status.completion_time - run.submitted_at).total_seconds() / 3600 for run in runs]
    waits = [(run.trained_on[0][0] - run.submitted_at).total_seconds() / 60 for run in runs]
    in_other_half = [job.draw >= SHARES["half"] for job in jobs]
    return {
        "hours to finish": statistics.fmean(hours),
        "idle GPU-hours": idle_hours,
        "GPU-hours used": sum(run.status.gpu_hours for run in runs),
        "resizes per job": statistics.fmean(run.resizes for run in runs),
        "other half: hours to finish": statistics.fmean(hours, in_other_half),
        "other half: minutes to step 1": statistics.fmean(waits, in_other_half),
        "resizes that left a pod waiting": sum(run.attempts_left_waiting for run in runs),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--hours", type=float, default=24, help="for how long jobs arrive")
    parser.add_argument("--loads", type=float, nargs="+", default=[0.6, 0.85], help="the fraction of GPUs asked for")
    options = parser.parse_args()
    for load in options.loads:
        workloads = [arrivals(seed, options.hours, load) for seed in range(options.seeds)]
        print(f"== load {load:.0%}, {sum(map(len, workloads))} jobs in {options.seeds} seeds")
        for name, share in SHARES.items():
            results = [simulate(jobs, share) for jobs in workloads]
            print(f"{name} of the jobs have maxGpus")
            for figure in results[0]:
                values = [result[figure] for result in results]
                by_seed = ", ".join(f"{value:.2f}" for value in values)
                print(f"  {figure}: {statistics.fmean(values):.2f} ({by_seed})", flush=True)


if __name__ == "__main__":
    main()
