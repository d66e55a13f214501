"""Where the time of a training step on CPU goes, and how fast its matmuls run."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from workloads import add_options, download_model, rows_of, spec_of, write_job

from finetune_api.assignment import ASSIGNMENT_VARIABLE, Assignment
from finetune_api.manifest import load_manifest
from finetune_operator.placement import LocalMachine, plan_local
from finetune_trainer.launch.node import rank_environment
from finetune_trainer.preparation.prepare import prepare
from finetune_trainer.preparation.records import open_prepared
from finetune_trainer.training.trainer import Trainer

LONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
WARM_UP, STEPS = 2, 4
PARTS = {
    "matmuls": ("aten::mm", "aten::addmm", "mkldnn::_linear"),
    "attention": ("aten::_scaled_dot_product", "aten::bmm", "aten::baddbmm", "aten::_softmax"),
    "AdamW": ("aten::_fused_adamw",),
    "other operators": ("aten::",),
}


def profile_steps(assignment):
    trainer = Trainer(assignment, open_prepared(assignment))
    for step in range(1, WARM_UP + 1):
        trainer.step(step)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        started = time.perf_counter()
        results = [trainer.step(step) for step in range(WARM_UP + 1, STEPS + 1)]
        elapsed = time.perf_counter() - started
    seconds = Counter()
    for event in profile.key_averages():
        if part := next((name for name, prefixes in PARTS.items() if event.key.startswith(prefixes)), None):
            seconds[part] += event.self_cpu_time_total / 1e6
    seconds["Python and autograd"] = elapsed - seconds.total()
    print(" ", ", ".join(f"{part} {spent / elapsed:.0%}" for part, spent in seconds.most_common()))
    rate = sum(result.flops for result in results) / (seconds["matmuls"] + seconds["attention"])
    print(f"  matmuls and attention do the model's operations at {rate / 1e9:.0f} GFLOP/s")


def main():
    if ASSIGNMENT_VARIABLE in os.environ:
        return profile_steps(Assignment.from_environment())
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    arguments, model = parser.parse_args(), download_model()
    for workload in arguments.workloads:
        print(workload, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            rows = rows_of(workload, model, arguments.data, STEPS)
            spec = load_manifest(write_job(Path(folder), spec_of(workload, model, STEPS), rows)).spec
            assignment = Assignment(name="profile", spec=spec)
            plan = plan_local(spec, prepare(assignment), LocalMachine())
            # A rank's allocator and threads are set by its environment, so it has to be a new process.
            environment = rank_environment(assignment.model_copy(update={"plan": plan}), plan) | LONE_RANK
            subprocess.run([sys.executable, __file__], env=environment, check=True)
    return None


if __name__ == "__main__":
    main()
