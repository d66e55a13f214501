"""An objective with a value for each token, defined outside the package, trains and is checked like any other."""

import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from finetune_api.errors import JobError
from finetune_api.metrics import BestMetric
from finetune_api.reasons import Reason
from finetune_api.spec.training import OBJECTIVE_FAMILIES, TrainingSpec
from finetune_api.verdict import is_worse
from finetune_trainer import objectives
from finetune_trainer.objectives.objective import Objective, find_objective
from finetune_trainer.packing import packer
from finetune_trainer.packing.documents import next_token_document
from finetune_trainer.packing.values import NamedValues
from support.commands import finetune
from support.engines import Case
from support.models import save_tiny_model, tiny_model
from support.runs import TinyJob, kill_at
from support.stock import assert_matches_stock, random_rows

PREFIX = list(range(10, 30))
# Part of the common prefix is trained, so one row of a pack has to take several documents' weights.
ROWS = [(PREFIX + ids, [-100] * 15 + PREFIX[15:] + labels) for ids, labels in random_rows([9, 14, 30, 5, 21, 3])]


@pytest.fixture
def weighted(monkeypatch):
    """Makes the default objective's name stand for weighted.py in this folder."""
    monkeypatch.setattr(objectives, "__path__", [*objectives.__path__, str(Path(__file__).parent)])
    monkeypatch.setitem(OBJECTIVE_FAMILIES, "causal-lm", "weighted")
    objective = find_objective(TrainingSpec())
    yield objective
    del sys.modules[objective.__module__]


def stock_result(rows):
    model, total, count = tiny_model("llama"), 0, 0
    for index, (ids, labels) in enumerate(rows):
        logprobs = model(input_ids=torch.tensor([ids])).logits[0].log_softmax(dim=1)
        for position, label in enumerate(labels[1:]):
            if label != -100:
                total, count = total - (1 + index) / (1 + position % 3) * logprobs[position, label], count + 1
    (total / count).backward()
    return (total / count).item(), {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize(
    ("rows", "ranks", "runtime", "plan", "shares_prefixes"),
    [
        pytest.param(ROWS, 1, {}, {}, True, id="shared prefixes"),
        pytest.param(ROWS, 1, {"packing": "never"}, {}, False, id="unpacked"),
        pytest.param(ROWS, 2, {}, {"contextParallel": 2}, True, id="context parallel", marks=pytest.mark.slow),
        pytest.param(ROWS[:1], 2, {}, {}, False, id="an idle rank", marks=pytest.mark.slow),
    ],
)
def test_the_loss_and_every_gradient_match_stock(tmp_path, weighted, rows, ranks, runtime, plan, shares_prefixes):
    record = Case(save_tiny_model(tmp_path), rows, {"runtime": runtime}, plan).train(ranks)

    assert record.runtime.shared_prefixes == shares_prefixes
    assert record.steps[0].tokens == sum(len(ids) for ids, _ in rows)
    assert_matches_stock(record.result(), stock_result(rows))


def test_the_start_up_check_catches_values_that_reach_the_wrong_tokens(tmp_path, monkeypatch, weighted):
    monkeypatch.setattr(packer, "NamedValues", SimpleNamespace(of=lambda examples: NamedValues.of(examples[::-1])))

    with pytest.raises(JobError, match="differs from stock transformers'") as raised:
        Case(save_tiny_model(tmp_path), ROWS).train()
    assert raised.value.reason == Reason.KERNEL_CHECK_FAILED


def test_an_objective_whose_check_examples_lack_its_values_does_not_train_unchecked(tmp_path, monkeypatch, weighted):
    monkeypatch.setattr(weighted, "check_example", Objective.check_example)

    with pytest.raises(KeyError, match="weight"):
        Case(save_tiny_model(tmp_path), ROWS, may_be_unchecked=True).train()


def test_token_values_fit_the_trained_tokens_even_after_a_cut():
    document = next_token_document([1, 2, 3, 4, 5], [-100, -100, 3, 4, 5])
    with pytest.raises(ValueError, match="for 3 trained tokens"):
        replace(document, token_values={"weight": np.ones(5)})

    start = replace(document, token_values={"weight": np.array([7, 8, 9])}).truncated(3)
    assert start.token_values["weight"].tolist() == [7, 8]


@pytest.mark.slow
@pytest.mark.parametrize("higher_is_better", [True, False])
def test_its_own_metric_chooses_the_export_and_the_verdict_across_a_restart(
    tmp_path, monkeypatch, weighted, higher_is_better
):
    monkeypatch.setattr(weighted, "best_metric", BestMetric(name="evalLikelihood", higher_is_better=higher_is_better))
    sections = {"dataset": {"evalFraction": 0.2}, "output": {"select": "best"}, "checkpoint": {"everySteps": 1}}
    job = TinyJob.create(tmp_path, training={"maxSteps": 4}, **sections)
    with pytest.raises(Exception, match="Killed"):
        job.train(before=kill_at(4))
    progress = job.train()[1].progress

    lines = job.metrics()
    likelihoods = [line["evalLikelihood"] for line in lines]
    assert likelihoods == sorted(likelihoods)
    assert progress.exported_step == (4 if higher_is_better else 1)
    assert progress.metrics == {"likelihood": lines[-1]["likelihood"]}
    assert progress.eval_metrics["evalLikelihood"] == likelihoods[progress.exported_step - 1]
    assert progress.eval_metrics_before == job.record()["evalMetricsBefore"]
    assert is_worse(progress) != higher_is_better
    for text in ((job.output / "model/README.md").read_text(), " ".join(finetune("report", job.output).out.split())):
        assert "held-out likelihood rose from" in text
        assert ("worse than its base" in text) != higher_is_better
        assert ("which had the lowest held-out likelihood" in text) != higher_is_better


@pytest.mark.slow
def test_a_best_metric_that_is_never_reported_ends_the_job_before_step_1(tmp_path, monkeypatch, weighted):
    monkeypatch.setattr(weighted, "best_metric", BestMetric(name="evalScore", higher_is_better=True))
    job = TinyJob.create(tmp_path, dataset={"evalFraction": 0.2})

    with pytest.raises(ValueError, match="evalScore, which it does not report"):
        job.train()
    assert job.metrics() == []
