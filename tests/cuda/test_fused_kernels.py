"""Every fused kernel, as the trainer sends it through Inductor: compiled for three GPUs, and interpreted."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from support import fused_kernels

pytestmark = pytest.mark.gpu


@pytest.fixture
def in_new_process(monkeypatch, tmp_path):
    """Triton and Inductor read their variables as they are imported. With empty caches, all is really compiled."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setenv("STANDIN_SM", "90")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function: pool.submit(function).result()


def test_every_kernel_compiles_once_and_for_each_target(in_new_process):
    results = in_new_process(fused_kernels.compile_all)

    unreached = fused_kernels.defined_kernels() - {result.kernel for result in results.values()}
    assert not unreached, "give checked_calls() a layer whose check calls these"
    for label, result in results.items():
        assert all(sizes and all(sizes) for sizes in result.binary_bytes.values()), label
        assert result.direct_call_launches_the_same, label
    # Otherwise a job would train with another kernel than the one that its start-up check has seen.
    assert {label: result.graphs for label, result in results.items()} == dict.fromkeys(results, 1)


def test_every_kernel_gives_the_values_of_its_plain_function_in_the_interpreter(in_new_process, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")

    errors = in_new_process(fused_kernels.interpret_all)

    print(*(f"{label}: {first:.2%}, {direct:.2%}" for label, (first, direct) in errors.items()), sep="\n")
    # The interpreter truncates to bf16 where torch rounds, so results can differ in the last bit.
    last_bit = torch.finfo(torch.bfloat16).eps
    assert errors
    assert {label: both for label, both in errors.items() if not all(error <= last_bit for error in both)} == {}
