"""The peak against which model FLOPs utilization (MFU) is taken."""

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
