"""How much of its hardware a run uses: the peak against which MFU is taken, and the peak of its memory."""

import resource
import sys
import time

import torch

from finetune_api.plan import Plan

_SIZE = 768
_TRIES = 4


def peak_flops(plan: Plan, device: torch.device) -> float | None:
    """Of all ranks together: a GPU's rated peak, or on CPU the best of a few fp32 matrix products."""
    if device.type != "cpu":
        return plan.peak_tflops and plan.peak_tflops * 1e12 * plan.ranks
    matrix = torch.ones(_SIZE, _SIZE)
    fastest = float("inf")
    for _ in range(_TRIES):
        started = time.perf_counter()
        torch.mm(matrix, matrix)
        fastest = min(fastest, time.perf_counter() - started)
    return 2 * _SIZE**3 / fastest * plan.ranks


def peak_memory() -> int:
    """Of this rank so far, in bytes: tensors on its GPU, or on CPU the whole process."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
