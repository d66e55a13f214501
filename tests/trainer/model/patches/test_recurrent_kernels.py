"""Installed Mamba kernels that cannot serve are named, in a job and by the doctor."""

import sys

import pytest
import torch

from finetune_trainer.base.comparison import CheckFailed
from finetune_trainer.base.mesh import join_ranks
from finetune_trainer.doctor.training_checks import check_recurrent_kernels
from finetune_trainer.model.patches import recurrent_kernels
from support.engines import Case
from support.models import save_tiny_model, tiny_model
from support.planted_faults import install_recurrent_kernel
from support.ranks import run_ranks
from support.runs import TinyJob
from support.stock import assert_matches_stock, random_rows, stock_step

ROWS = random_rows([9, 14])


@pytest.mark.parametrize(("capability", "lacks_code"), [((7, 0), True), ((7, 5), False), ((9, 0), False)])
def test_the_kernels_have_no_code_for_a_v100(monkeypatch, capability, lacks_code):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)

    assert recurrent_kernels.are_unsupported_on(torch.device("cuda")) == lacks_code


def test_a_hybrid_trains_in_plain_torch_on_a_gpu_that_the_kernels_have_no_code_for(tmp_path, monkeypatch):
    calls = tmp_path / "calls"
    expected = stock_step(tiny_model("nemotron_h"), ROWS)
    install_recurrent_kernel(monkeypatch, "nemotron_h", "causal_conv1d_fn", lambda _: calls.touch())
    monkeypatch.setattr(recurrent_kernels, "are_unsupported_on", lambda _: True)

    record = Case(save_tiny_model(tmp_path, "nemotron_h"), ROWS).train()

    assert not calls.exists()
    assert record.runtime.notes[0].endswith("their kernels have no code for this GPU.")
    assert_matches_stock(record.result(), expected)


def test_a_package_that_fails_to_import_is_named_only_for_a_model_that_uses_it(tmp_path, monkeypatch):
    for package in ("mamba_ssm", "fla"):
        (tmp_path / f"{package}.py").write_text("raise ImportError('undefined symbol')")
        monkeypatch.delitem(sys.modules, package, raising=False)
    job = Case(save_tiny_model(tmp_path / "model", "nemotron_h"), ROWS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(recurrent_kernels, "are_in_use", lambda _: True)

    (note,) = [note for note in job.train().runtime.notes if "imported" in note]

    assert "mamba_ssm cannot be imported (ImportError: undefined symbol)" in note


@pytest.mark.slow
def test_the_doctor_fails_a_wrong_convolution_kernel(tmp_path, monkeypatch):
    job = TinyJob.create(tmp_path).planned()
    install_recurrent_kernel(
        monkeypatch, "nemotron_h", "causal_conv1d_fn", lambda own: own.update(weight=own["weight"].flip(-1))
    )

    with pytest.raises(CheckFailed, match="nemotron_h: Training without the Mamba"):
        run_ranks(1, lambda: check_recurrent_kernels(job, join_ranks(job.plan, on_cpu=True)))
