"""Every fused kernel, from Inductor or written in Triton: compiled for several GPUs, and interpreted."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from support import expert_kernels, fused_kernels

pytestmark = pytest.mark.gpu


@pytest.fixture
def in_new_process(monkeypatch, tmp_path):
    """Triton and Inductor read their variables as they are imported. With empty caches, all is really compiled."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setenv("STANDIN_SM", "90")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *call: pool.submit(*call).result()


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


@pytest.mark.parametrize(
    ("target", "shared_kib", "dtypes"),
    [
        ("sm_80", 163, ["bfloat16"]),
        ("sm_89", 99, ["float16", "float32"]),
        ("sm_90", 227, ["bfloat16"]),
        ("gfx942", 64, ["bfloat16", "float32"]),
    ],
)
def test_the_experts_kernels_fit_each_target_and_the_check_compiles_all(in_new_process, target, shared_kib, dtypes):
    for dtype in dtypes:
        binaries, compiled_in_training = in_new_process(expert_kernels.compile_for, target, getattr(torch, dtype))

        print(dtype, len(binaries), "binaries, with up to", max(own.shared_bytes for own in binaries), "shared bytes")
        assert {binary.kernel for binary in binaries} == {"_sort", "_matmul", "_outer"}
        assert compiled_in_training == 0
        assert [own for own in binaries if own.shared_bytes > shared_kib * 1024 or own.tf32 or own.atomics] == []
        assert dtype == "float32" or all(own.matrix_instructions for own in binaries if own.kernel != "_sort")


def test_the_experts_kernels_match_stock_in_the_interpreter_and_a_fault_fails_their_check(in_new_process, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")

    wrong = in_new_process(expert_kernels.differences_from_stock)
    errors = in_new_process(expert_kernels.errors_at_large_sizes)
    without_fault, with_fault = in_new_process(expert_kernels.check_with_and_without_a_fault)

    assert {case: own for case, own in wrong.items() if own} == {}
    assert errors.pop("64-bit offsets") <= torch.finfo(torch.float16).eps
    assert max(errors.values()) < 1e-5, errors
    assert without_fault is None
    assert with_fault
