"""A row kernel gives its function's results, whether a call goes through torch.compile or straight to its graph."""

import weakref

import torch

from finetune_trainer.kernels.layers.compiled import TokenwiseKernel
from support.ranks import run_ranks
from support.tracing import skip_code_generation


def scaled_difference(first, unused, second, scale, with_sum):
    difference = (second - first) * scale
    return difference.sum(0) if with_sum else None, difference


def compare_calls():
    kernel = TokenwiseKernel(scaled_difference)
    for rows, scale, with_sum in [(5, 2.0, True), (9, 2.0, True), (1, 2.0, True), (5, 3.0, False), (5, 2.0, True)]:
        for _ in range(2):
            first, unused, second = (torch.randn(4, rows, requires_grad=True).T for _ in range(3))
            with torch.no_grad():
                results = kernel(first, unused, second, scale, with_sum)
                torch.testing.assert_close(results, scaled_difference(first, unused, second, scale, with_sum))

    with torch.no_grad():
        output = weakref.ref(kernel(*torch.randn(3, 7, 4), 2.0, True)[1])
    return output() is None and len(kernel._direct_calls) == 4


def test_repeated_and_changed_calls_give_the_functions_results_and_keep_no_tensor(monkeypatch):
    # The traced graph runs as it is, which needs no compiler. benchmarks/fused_layers.py generates its code.
    skip_code_generation(monkeypatch)

    assert run_ranks(1, compare_calls) == [True]
