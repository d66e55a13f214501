"""Whether vLLM can sample for a job, and how much of each rank's memory it gets.

Each rank has a vLLM process of its own, with the whole model. While it samples, the rank holds only its weights and
its optimizer's state, and while the rank trains, vLLM sleeps.
"""

from finetune_operator.placement.allocations import Allocation
from finetune_operator.placement.labels import Gpu
from finetune_operator.placement.layouts import Sizing
from finetune_operator.placement.memory import sampling_estimate
from finetune_operator.placement.quantities import GIB
from finetune_operator.placement.request import SizingRequest
from finetune_operator.placement.sizing import FRACTION_AFTER_OOM
from finetune_operator.placement.workload import Workload

ASLEEP_BYTES = 2 * GIB
"""What stays on the GPU while vLLM sleeps: its CUDA context and its captured graphs."""
HOST_BYTES = 6 * GIB
"""The host memory of its server and its engine, without weights."""
_WORKING_BYTES = 2 * GIB
"""Its activations and logits."""
_FEWEST_ANSWERS = 4
_OLD_GPUS = ("sm_70", "gfx908")


def unsuitable(request: SizingRequest, gpu: Gpu | None, workload: Workload) -> str | None:
    """Returns why vLLM cannot sample for this job, whatever the memory, or None."""
    if workload.quantization:
        return "it cannot hold the same quantized weights as the trainer"
    if workload.lora_rank and (workload.master_parameters or (request.spec.lora and request.spec.lora.train_modules)):
        return "the adapter also trains whole modules, which it does not load"
    if request.images:
        return "the prompts have images, which it would process in its own way"
    if gpu and gpu.architecture in _OLD_GPUS:
        return f"it has no kernels for {gpu.architecture}"
    if gpu and workload.lora_rank and not workload.half_precision:
        return "its LoRA kernels need bf16 or fp16"
    return None


def beside_sleeping_vllm(allocations: tuple[Allocation, ...]) -> tuple[Allocation, ...]:
    return tuple(own._replace(budget=max(0, own.budget - ASLEEP_BYTES)) for own in allocations)


def least_bytes(workload: Workload) -> int:
    """Returns the memory for the whole weights and for a few answers to the longest prompt."""
    assert workload.generation is not None
    cache = _FEWEST_ANSWERS * workload.generation.longest * workload.sublayers.attention_layers
    adapter = workload.adapter_parameters * workload.compute_bytes
    return (
        workload.base_bytes + adapter + cache * workload.layer_cache_bytes + (0 if workload.on_cpu else _WORKING_BYTES)
    )


def available_bytes(workload: Workload, sizing: Sizing, out_of_memory: int) -> int:
    """Returns what the rank leaves free between two steps."""
    allocation, layout, _ = sizing
    idle = sampling_estimate(workload, layout, allocation.ranks, batch_tokens=0, keep_gathered=False)
    return int(
        allocation.budget * FRACTION_AFTER_OOM**out_of_memory
        - idle.weights
        - idle.optimizer
        - _copies(workload, sizing)
    )


def _copies(workload: Workload, sizing: Sizing) -> int:
    """A rank without FSDP keeps its half-precision copy of the trained weights between steps."""
    keeps_copies = workload.half_precision and not workload.uses_fsdp(sizing.layout, sizing.allocation.ranks)
    return workload.trained * workload.compute_bytes if keeps_copies else 0
