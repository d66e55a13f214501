"""The replaced matmul kernels give the right product for every layout. They are replaced in a child process only."""

from itertools import product

import pytest
import torch

from finetune_trainer.kernels.cpu import onednn as cpu_matmul
from support.engines import Case
from support.models import save_tiny_model, tiny_model
from support.ranks import run_ranks
from support.stock import assert_matches_stock, random_rows, stock_step

LAYOUTS = (
    lambda rows, columns: torch.randn(rows, columns),
    lambda rows, columns: torch.randn(columns, rows).T,
    lambda rows, columns: torch.randn(rows + 3, columns + 5)[3:, 5:],
    lambda rows, columns: torch.randn(columns + 5, rows + 3)[5:, 3:].T,
    lambda rows, columns: torch.randn(columns).expand(rows, columns),
    lambda rows, columns: torch.randn(rows, 1).expand(rows, columns),
)


@pytest.fixture
def for_every_size(monkeypatch):
    monkeypatch.setattr(cpu_matmul, "_MIN_MULTIPLICATIONS", 1)
    monkeypatch.setattr(cpu_matmul, "_MIN_DIMENSION", 1)
    monkeypatch.setattr(cpu_matmul, "_ROWS_ADDED_AT_ONCE", 16)


def check_products():
    cpu_matmul.use_onednn()
    torch.manual_seed(0)
    for left, right in product(LAYOUTS, repeat=2):
        a, b, bias, base = left(33, 20), right(20, 27), torch.randn(27), torch.randn(33, 27)
        exact = (a.double() @ b.double()).float()
        torch.testing.assert_close(a @ b, exact)
        torch.testing.assert_close(torch.mm(a, b, out=torch.empty(27, 33).T), exact)
        torch.testing.assert_close(torch.addmm(bias, a, b), bias + exact)
        torch.testing.assert_close(torch.addmm(base, a, b, beta=0.5, alpha=2), 0.5 * base + 2 * exact)
        torch.testing.assert_close(base.clone().addmm_(a, b), base + exact)
    with torch.profiler.profile() as profile:
        a @ b
    return {event.key for event in profile.key_averages()}


def test_every_layout_gives_the_product(for_every_size):
    (operations,) = run_ranks(1, check_products)

    assert any("mkldnn" in name for name in operations)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_training_on_onednn_matches_stock(family, for_every_size, tmp_path):
    rows = random_rows([9, 40, 23])
    case = Case(save_tiny_model(tmp_path, family), rows)

    def train():
        cpu_matmul.use_onednn()
        return case.record()

    assert_matches_stock(run_ranks(1, train)[0].result(), stock_step(tiny_model(family), rows))


@pytest.mark.parametrize(
    ("cpu", "pays"),
    [
        ({"cpu_name": "AMD EPYC 9R14", "avx512_f": True}, True),
        ({"cpu_name": "AMD EPYC 7763", "avx512_f": False}, False),
        ({"cpu_name": "Intel Xeon Platinum 8358", "avx512_f": True}, False),
        ({"cpu_name": "Neoverse V2"}, False),
    ],
)
def test_only_amd_processors_with_avx_512_take_it(cpu, pays, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)

    assert cpu_matmul.onednn_is_faster.__wrapped__() == pays


@pytest.mark.parametrize("is_on_for_training", [False, True])
def test_thin_products_take_it_only_inside_the_block(monkeypatch, is_on_for_training):
    monkeypatch.setattr(cpu_matmul, "_is_amd_with_both", lambda: True)
    weight, bias = torch.randn(300, 256) / 16, torch.randn(300)

    def takes_onednn(rows):
        x = torch.randn(rows, 256)
        with torch.profiler.profile() as profile:
            found = torch.nn.functional.linear(x, weight, bias)
        torch.testing.assert_close(found, (x.double() @ weight.double().T + bias).float())
        return any("mkldnn" in event.key for event in profile.key_averages())

    def around_and_inside():
        if is_on_for_training:
            cpu_matmul.use_onednn()
        for _ in range(2):
            with cpu_matmul.thin_matmuls():
                inside = takes_onednn(1), takes_onednn(5), takes_onednn(400)
        return inside, (takes_onednn(5), takes_onednn(400))

    assert run_ranks(1, around_and_inside) == [((True, True, is_on_for_training), (False, is_on_for_training))]
