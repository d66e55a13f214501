"""The stand-in itself. The GPU tests mean something on it only while it refuses what a card would refuse."""

import pytest
import torch

from cuda_standin import runtime
from support.ranks import run_ranks

pytestmark = pytest.mark.gpu


def on_card(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype, device="cuda")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: on_card(4) + torch.ones(4), "same device"),
        (lambda: on_card(4, 4) @ on_card(4, 4, dtype=torch.float32), "same dtype"),
        (lambda: on_card(4, 4, dtype=torch.int64) @ on_card(4, 4, dtype=torch.int64), "not implemented for 'Long'"),
        (lambda: torch.empty(81 * 2**30, dtype=torch.uint8, device="cuda"), "CUDA out of memory"),
    ],
    ids=["devices", "types", "only on the CPU", "memory"],
)
def test_it_refuses_what_a_card_would(mistake, message):
    with pytest.raises(RuntimeError, match=message):
        run_ranks(1, mistake)


def test_it_counts_launches_and_waits():
    def count():
        x = on_card(4)
        launches, waits = runtime.launches.value, runtime.waits.value
        doubled = x + x
        queued = runtime.launches.value - launches, runtime.waits.value - waits
        return queued, doubled.tolist(), runtime.waits.value - waits

    assert run_ranks(1, count) == [((1, 0), [2, 2, 2, 2], 1)]


def test_a_matmul_adds_in_fp32_and_rounds_once():
    """Rounded by itself, the product of 257 would be 256, and adding 1 to that would give 256 again."""
    assert run_ranks(1, lambda: on_card(1, 1).addmm_(on_card(1, 257), on_card(257, 1)).item()) == [258]
