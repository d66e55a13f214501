"""The plan for this machine, for `finetune run`."""

import math
from dataclasses import dataclass

from finetune_api.errors import JobError
from finetune_api.facts import Facts
from finetune_api.plan import Plan
from finetune_api.reasons import Reason
from finetune_api.spec.hardware import ResourcesSpec
from finetune_api.spec.job import FineTuneJobSpec
from finetune_operator.placement.allocations import Allocation, cpu_budget, gpu_budget
from finetune_operator.placement.catalogue import Catalogue, GpuVendor
from finetune_operator.placement.expert_parallel import refuse_impossible_degree
from finetune_operator.placement.fitting import fit, memory_advice
from finetune_operator.placement.labels import Gpu
from finetune_operator.placement.quantities import count
from finetune_operator.placement.request import SizingRequest
from finetune_operator.placement.saving import with_storage


@dataclass(frozen=True)
class LocalGpu:
    vendor: GpuVendor
    name: str
    architecture: str
    memory_bytes: int


@dataclass(frozen=True)
class LocalMachine:
    gpus: tuple[LocalGpu, ...] = ()
    memory_bytes: int = 0
    """Host memory, which limits training on CPU. 0 sets no limit."""


def plan_local(
    spec: FineTuneJobSpec, facts: Facts, machine: LocalMachine, processes: int | None = None, out_of_memory: int = 0
) -> Plan:
    """Plans a job for this machine.

    By default there is one process for each GPU, or one on CPU. `spec.resources` is ignored, except for `gpus: 0`.

    `out_of_memory` counts past GPU OOMs, each of which makes the plan use less memory.
    """
    gpus = () if spec.resources.gpus == 0 else machine.gpus
    refuse_impossible_degree(spec, facts.model)
    degrees = spec.runtime.fixed_degrees
    processes = processes or len(gpus) or math.lcm(*degrees.values())
    if gpus and processes > len(gpus):
        message = f"--processes {processes} asks for more than this machine's {count(len(gpus), 'GPU')}"
        raise JobError(Reason.INVALID_SPEC, message)
    for name, degree in degrees.items():
        if processes % degree:
            message = f"{degree} does not divide {count(processes, 'rank')}; pass a multiple of it as --processes"
            raise JobError(Reason.INVALID_SPEC, message, f"spec.runtime.{name}")
    gpu = _one_model(gpus[:processes]) if gpus else None
    budget = gpu_budget(gpu) if gpu else cpu_budget(machine.memory_bytes, processes)
    spec = spec.model_copy(update={"resources": ResourcesSpec(gpus="auto" if gpu else 0)})
    try:
        job = fit(SizingRequest.of(spec, facts, out_of_memory), gpu, (Allocation(1, processes, budget),))
    except JobError as error:
        if error.reason != Reason.DOES_NOT_FIT:
            raise
        raise JobError(error.reason, f"{error.message}; {memory_advice(spec)}", "spec.training.maxLength") from None
    return with_storage(job.plan(f"{count(processes, 'rank')} on this machine's {gpu or 'CPU'}"), job)


def _one_model(gpus: tuple[LocalGpu, ...]) -> Gpu:
    first = gpus[0]
    if len({gpu.architecture for gpu in gpus}) > 1:
        names = ", ".join(sorted({gpu.name for gpu in gpus}))
        message = f"this machine has GPUs of different architectures ({names}); choose with CUDA_VISIBLE_DEVICES"
        raise JobError(Reason.INVALID_SPEC, message)
    model = Catalogue().by_name(first.name, first.vendor)
    memory = min(gpu.memory_bytes for gpu in gpus)
    name, tflops, link_gbps = (model.name, model.tflops, model.link_gbps) if model else (first.name, None, None)
    return Gpu(first.vendor, name, first.architecture.partition(":")[0], memory, tflops, link_gbps=link_gbps)
