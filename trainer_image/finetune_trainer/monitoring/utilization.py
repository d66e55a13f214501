"""Measures the hardware's peak FLOP/s, which is the denominator of MFU, and a run's peak memory."""

import resource
import sys
import time
from functools import cache

import torch

from finetune_api.plan import Plan

_SIZE = 768
_TRIES = 4


def peak_flops(plan: Plan, device: torch.device) -> float | None:
    """Returns the peak FLOP/s of all ranks together: a GPU's rating, or on CPU a measurement."""
    if device.type != "cpu":
        return plan.peak_tflops * 1e12 * plan.ranks if plan.peak_tflops else None
    return measure_cpu_flops() * plan.ranks


@cache
def measure_cpu_flops() -> float:
    """Returns this process's FLOP/s in the best of a few fp32 matmuls."""
    matrix = torch.ones(_SIZE, _SIZE)
    fastest = float("inf")
    for _ in range(_TRIES):
        started = time.perf_counter()
        torch.mm(matrix, matrix)
        fastest = min(fastest, time.perf_counter() - started)
    return 2 * _SIZE**3 / fastest


def peak_memory() -> int:
    """Returns this rank's peak memory in bytes: that of its tensors on a GPU, or of the whole process on CPU."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
