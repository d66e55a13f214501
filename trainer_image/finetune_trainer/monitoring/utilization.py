"""How much of its hardware a run uses: the peak against which MFU is taken, and the peak of its memory."""

import resource
import sys
import time

import torch

from finetune_api.plan import Plan

_SIZE = 768
_TRIES = 4


def peak_flops(plan: Plan, device: torch.device) -> float | None:
    """The peak of all ranks together. A GPU has a rated one; on CPU it is the best of a few timed fp32 matmuls."""
    if device.type != "cpu":
        return plan.peak_tflops * 1e12 * plan.ranks if plan.peak_tflops else None
    matrix = torch.ones(_SIZE, _SIZE)
    fastest = float("inf")
    for _ in range(_TRIES):
        started = time.perf_counter()
        torch.mm(matrix, matrix)
        fastest = min(fastest, time.perf_counter() - started)
    return 2 * _SIZE**3 / fastest * plan.ranks


def peak_memory() -> int:
    """This rank's peak so far, in bytes. It counts the tensors on a GPU, and the whole process on CPU."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
