"""`finetune doctor` fails where something is wrong. tests/trainer/test_on_gpu.py runs it where nothing is."""

import os
import subprocess
import sys

import pytest

from finetune_trainer.base import devices
from finetune_trainer.doctor.examination import check_device_access

# Python runs this at the start of every process. SDPA ignores its mask, and saving a checkpoint kills the rank.
FAULTS = """
import os
if "RANK" in os.environ:
    from finetune_trainer.output.checkpoints import shards
    from torch.nn import functional

    sdpa = functional.scaled_dot_product_attention
    functional.scaled_dot_product_attention = lambda *tensors, attn_mask=None, **options: sdpa(*tensors, **options)
    shards.write_shards = lambda *_, **__: os._exit(1)
"""


@pytest.mark.slow
def test_a_broken_kernel_and_a_crash_are_named(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]).rstrip(os.pathsep)

    command = [sys.executable, "-m", "finetune_cli", "doctor"]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)

    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.returncode == 1
    assert any(line.startswith("FAILED attention sdpa the output is off by") for line in lines)
    assert any(line.startswith("ok attention eager") for line in lines)
    assert any(line.startswith("ok 8-bit weights") for line in lines)
    assert "FAILED checkpoint and resume a rank crashed, so later checks did not run" in lines
    assert "The end of the log:" in lines


@pytest.fixture
def device_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "DEVICE_FOLDER", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return tmp_path


def test_a_device_that_cannot_be_opened_names_its_group_and_the_chart_value(device_folder, monkeypatch):
    (device_folder / "kfd").touch()
    group = (device_folder / "kfd").stat().st_gid
    monkeypatch.setattr(os, "access", lambda *_: False)  # No mode keeps root out.

    result = check_device_access(gpus=0)

    assert not result.passed
    assert f"kfd without group {group}" in result.detail
    assert f"trainer.podSecurityContext.supplementalGroups to [{group}]" in result.detail


def test_a_card_that_torch_does_not_see_fails_unless_it_was_hidden(device_folder, monkeypatch):
    assert check_device_access(gpus=0).passed
    (device_folder / "nvidiactl").touch()
    assert not check_device_access(gpus=0).passed
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert check_device_access(gpus=0).passed
