"""Steps of published models at full size, in the planner's layout for H100s or A100s, on torch's real CUDA allocator.

Run it as `hack/standin.sh python benchmarks/cuda/full_size.py [MODEL:KIND:GPUS ...]`, and with STANDIN_SM=80 for A100s.
No values are computed, and the other ranks are a fake process group. So it measures memory and the host's work, and not
a GPU's speed.
"""

import argparse
import gc
import sys
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

import torch
from torch.utils._pytree import tree_map_only

from cuda_standin import runtime
from cuda_standin.values import without_values
from finetune_operator.placement import plan_job
from finetune_operator.placement.quantities import GIB
from finetune_trainer.kernels.layers.compiled import TokenwiseKernel
from finetune_trainer.training.optimizer import build_optimizer
from support import fake_kernels, simulation
from support.placement import fleet_of, gpu_nodes, job_spec
from support.published_models import config_of, facts_of

CUDA = torch.device("cuda", 0)
TOKENS = 4096
GPUS = {(8, 0): "A100", (9, 0): "H100"}
LORA = {"full": None, "lora": {"rank": 16}, "experts": {"rank": 16, "experts": True}}
JOBS = [
    "Llama-3.1-8B:lora:1",
    "Llama-3.1-8B:full:8",
    "Qwen3-30B-A3B:lora:1",
    "Qwen3-30B-A3B:experts:1",
    "Qwen3-30B-A3B:experts:8",
]


class Measurement(NamedTuple):
    allocated_bytes: int
    reserved_bytes: int
    launches: float
    waits: float
    host_seconds: float
    """The last three are those of a whole step, divided by its micro-batches."""


def launch_uncompiled(kernel, *arguments):
    """Allocates the results as the compiled kernel does, and counts as one launch."""
    signature = tuple((own.shape, own.dtype) if torch.is_tensor(own) else own for own in arguments)
    runtime.launches.value += 1
    templates = fake_kernels._results(kernel.function, signature)
    return tree_map_only(torch.Tensor, lambda own: torch.empty_like(own, device=CUDA), templates)


def measure(config, spec, plan):
    """The first step creates AdamW's moments, and the second is counted. The peaks are those of both."""
    # Gradient hooks keep an earlier job's adapters alive.
    earlier = torch.cuda.memory_allocated()
    with (
        mock.patch.object(simulation, "CPU", CUDA),
        mock.patch.object(TokenwiseKernel, "launch", launch_uncompiled),
        simulation.fake_ranks(plan) as mesh,
    ):
        trainer = simulation.FakeTrainer(config, spec, plan, mesh, TOKENS)
        with CUDA:
            simulation._make_fake(trainer._build.hf_model)
        trainer._optimizer = build_optimizer(trainer._build.checkpoint_model, trainer._training)
        torch.cuda.reset_peak_memory_stats()
        trainer.step(micro_batches=1)
        before = counters()
        trainer.step(simulation.MICRO_BATCHES)
        spent = [(now - then) / simulation.MICRO_BATCHES for now, then in zip(counters(), before, strict=True)]
    return Measurement(torch.cuda.max_memory_allocated() - earlier, torch.cuda.max_memory_reserved() - earlier, *spent)


def counters():
    return runtime.launches.value, runtime.waits.value, time.process_time()


def report(job):
    model, kind, gpus = job.split(":")
    config = config_of(model)
    spec = job_spec(lora=LORA[kind], training={"maxLength": TOKENS}, resources={"gpus": int(gpus)})
    plan = plan_job(spec, facts_of(config), fleet_of(gpu_nodes(GPUS[torch.cuda.get_device_capability()])))
    measured = measure(config, spec, plan)
    sizes = plan.estimated_memory_bytes, measured.allocated_bytes, measured.reserved_bytes
    cells = (
        job,
        f"{plan.micro_batch_tokens:,}",
        *(f"{size / GIB:.1f}" for size in sizes),
        f"{measured.launches:,.0f}",
        f"{measured.waits:g}",
        f"{measured.host_seconds:.2f}",
    )
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS, metavar="MODEL:KIND:GPUS", help=f"KIND is {', '.join(LORA)}")
    options = parser.parse_args()
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")  # The ranks run with this.
    runtime.largest_copy.value = 2**16  # Larger copies would touch, and so really take, the model's memory.
    print("| Job | Micro-batch | Estimate, GiB | Allocated | Reserved | Launches | Waits | Host CPU, s |")
    print("|---|---|---|---|---|---|---|---|")
    with without_values():
        for job in options.jobs:
            report(job)
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
