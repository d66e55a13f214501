"""The estimate against torch's tracking of the trainer's real step. benchmarks/memory_estimate.py has whole models."""

import pytest

from finetune_operator.placement.memory import TrainingLayout, Workload, estimate
from support.placement import llama

pytestmark = pytest.mark.slow

# A first, a middle and a last block of each width, since a fake step costs by the block and not by its size.
WIDE_1B = llama(3, 2048, 8192, 32, 8, tied=True)
WIDE_8B = llama(3, 4096, 14_336, 32, 8)
WIDE_70B = llama(3, 8192, 28_672, 64, 8)
CASES = {
    "one rank in fp32": (Workload(WIDE_1B, None, 4, 256), TrainingLayout(1, 1, 1024, False), 1),
    "lora without recomputation": (Workload(WIDE_8B, 16, 2, 4096), TrainingLayout(1, 1, 16_384, False), 1),
    "gathered for the whole step": (Workload(WIDE_8B, None, 2, 1024), TrainingLayout(8, 1, 2048, True, True), 8),
    "sharded and replicated": (Workload(WIDE_70B, None, 2, 4096), TrainingLayout(32, 1, 8192, True), 64),
    "context parallel": (Workload(WIDE_8B, None, 2, 524_288), TrainingLayout(16, 16, 256, True), 16),
}


@pytest.mark.parametrize(("workload", "layout", "ranks"), CASES.values(), ids=CASES)
def test_the_estimate_is_within_15_percent_of_the_second_steps_peak(workload, layout, ranks):
    from support.simulation import simulate  # imports torch, which the other tests here never need

    peak = simulate(workload, layout, ranks).peak_bytes
    assert estimate(workload, layout, ranks).total == pytest.approx(peak, rel=0.15)
