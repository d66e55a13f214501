"""A new objective is one file and one spec value, and it is exact in every layout."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import finetune_api
import finetune_trainer
from finetune_trainer.training import trainer
from support.engines import Case
from support.models import save_tiny_model, tiny_model
from support.runs import TinyJob
from support.stock import assert_matches_stock, random_rows, stock_loss

MARGIN = Path(__file__).with_name("margin.py")
PREFIX = list(range(10, 30))
ROWS = [(PREFIX + ids, [-100] * len(PREFIX) + labels) for ids, labels in random_rows([9, 14, 30, 5, 21, 3])]
PAIRS = [ROWS[0:2], ROWS[2:4], ROWS[4:6]]


@pytest.mark.slow
def test_its_own_metric_reaches_the_metrics_file_and_the_report(tmp_path):
    source = tmp_path / "source"
    for package in (finetune_api, finetune_trainer):
        shutil.copytree(Path(package.__file__).parent, source / package.__name__)
    shutil.copy(MARGIN, source / "finetune_trainer" / "objectives")
    spec_file = source / "finetune_api" / "spec" / "training.py"
    spec_file.write_text(spec_file.read_text().replace("ObjectiveName = Literal[", 'ObjectiveName = Literal["margin",'))
    job = TinyJob.create(tmp_path, dataset={"evalFraction": 0.2}, training={"epochs": 2})
    toy = job.manifest.with_name("toy.yaml")  # This process would refuse the new value in the job's own manifest.
    toy.write_text(job.manifest.read_text().replace("training:", "training:\n    objective: margin"))

    path = os.pathsep.join([str(source), os.environ.get("PYTHONPATH", "")]).rstrip(os.pathsep)
    command = [sys.executable, "-m", "finetune_cli", "run", "-f", toy]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)

    first, *_, last = job.metrics()
    assert last["toyMargin"] > first["toyMargin"]
    assert "evalToyMargin" in last
    assert "toy margin" in (job.output / "report.html").read_text().lower()


def stock_result(family):
    model, margins = tiny_model(family), []
    for pair in PAIRS:
        first, second = (-stock_loss(model, [row]) * sum(label != -100 for label in row[1]) for row in pair)
        margins.append(first - second)
    loss = torch.nn.functional.softplus(-torch.stack(margins) / 50).mean()
    loss.backward()
    return (loss.item(), {name: weight.grad for name, weight in model.named_parameters()}), sum(margins).item() / 3


@pytest.mark.parametrize(
    ("family", "ranks", "runtime", "plan"),
    [
        ("llama", 1, {}, {}),
        pytest.param("llama", 2, {}, {"contextParallel": 2}, marks=pytest.mark.slow),
        pytest.param("llama", 2, {"packing": "never"}, {"activationCheckpointing": True}, marks=pytest.mark.slow),
        pytest.param("bloom", 2, {}, {}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_loss_on_pairs_matches_stock(tmp_path, monkeypatch, family, ranks, runtime, plan):
    monkeypatch.setattr(trainer, "find_objective", lambda _: runpy.run_path(MARGIN)["OBJECTIVE"])

    record = Case(save_tiny_model(tmp_path, family), PAIRS, {"runtime": runtime}, plan).train(ranks)

    expected, margin = stock_result(family)
    assert_matches_stock(record.result(), expected)
    assert record.steps[0].metrics == {"toyMargin": pytest.approx(margin, rel=1e-4)}
