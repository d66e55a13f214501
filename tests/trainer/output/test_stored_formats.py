"""Outputs that a released trainer wrote still resume. Never write these files again: add a folder for a new format.

`format_1` holds two jobs of four steps, killed on two ranks after a checkpoint at step 2, without their `.work`
cache, and the curves of the same jobs run to the end by the same release.
"""

import json
import shutil
from pathlib import Path

import pytest

from support.runs import TinyJob


@pytest.mark.slow
@pytest.mark.parametrize("name", ["full", "lora"])
def test_an_output_of_format_1_resumes_on_its_own_curve(name, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "stored")
    job = TinyJob(folder / f"{name}.yaml")

    result, progress, _ = job.train()

    assert (result, progress.resumed_from_step) == ("exported", 2)
    curve = json.loads((folder / f"{name}-curve.json").read_text())
    assert job.curve() == [pytest.approx(line, rel=1e-4) for line in curve]
