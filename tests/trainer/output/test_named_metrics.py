"""An objective's own metrics reach every place that the loss does."""

import json
import logging
import time

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from upath import UPath

from finetune_api.progress import Progress, StepProgress
from finetune_operator.placement import LocalMachine, plan_local
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.metrics import HeldOutMetrics, parse_metrics
from finetune_trainer.training.held_out import HeldOutResults
from finetune_trainer.training.recorder import RunRecorder
from support.commands import finetune
from support.records import FACTS, job_spec, run_record, step_metrics


def test_they_survive_a_resume_and_reach_the_file_the_log_a_tracker_and_the_report(tmp_path, caplog):
    caplog.set_level(logging.INFO, "finetune_trainer")
    spec = job_spec(monitoring={"trackers": ["tensorboard"]})
    plan = plan_local(spec, FACTS, LocalMachine(), 1)
    before = HeldOutMetrics.of(2.0, {"rewardAccuracy": 0.5})
    record = run_record(spec, eval_loss_before=before.loss, eval_metrics_before=before.named, starts=[])
    attempt = OutputAttempt(UPath(tmp_path), 1)
    attempt.holder_path.parent.mkdir()
    attempt.holder_path.touch()

    first = RunRecorder(attempt, plan, record, [], began=time.time(), submitter=None)
    first.add(step_metrics(1).with_named({"rewardAccuracy": 0.25}))
    first.close()
    assert "held-out reward accuracy before training 50.0%" in caplog.text
    assert "reward accuracy 25.0%" in caplog.text
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("rewardAccuracy")] == [(1, 0.25)]
    assert [(event.step, event.value) for event in events.Scalars("evalRewardAccuracy")] == [(0, 0.5)]

    resumed = RunRecorder(
        attempt, plan, record, parse_metrics(first.prepare_checkpoint()), began=time.time(), submitter=None
    )
    after = HeldOutMetrics.of(1.0, {"rewardAccuracy": 0.875})
    resumed.add(step_metrics(2, eval_loss=after.loss).with_named({"rewardAccuracy": 0.75} | after.named))
    resumed.close()
    resumed.commit({}, {}, Progress(progress=StepProgress(step=2, total_steps=2)), HeldOutResults(after, [], None))

    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [(line["rewardAccuracy"], line.get("evalRewardAccuracy")) for line in lines] == [(0.25, None), (0.75, 0.875)]
    assert json.loads((tmp_path / "run.json").read_text())["evalMetricsBefore"] == {"evalRewardAccuracy": 0.5}
    page = (tmp_path / "report.html").read_text()
    assert "<h2>Reward accuracy</h2>" in page
    assert "<h2>Held-out reward accuracy</h2>" in page
    rows = {" ".join(line.split()) for line in finetune("report", str(tmp_path))[1].splitlines()}
    assert rows >= {
        "Last reward accuracy 75.0%",
        "Before After",
        "Held-out reward accuracy 50.0% 87.5%",
    }


def test_pairs_that_all_tie_reach_the_file_but_neither_the_log_nor_a_tracker(tmp_path, caplog):
    caplog.set_level(logging.INFO, "finetune_trainer")
    spec, tied = job_spec(monitoring={"trackers": ["tensorboard"]}), {"rewardAccuracy": 0, "rewardMargin": 0}
    record = run_record(spec, eval_loss_before=0.69, eval_metrics_before=HeldOutMetrics.of(0.69, tied).named, starts=[])
    attempt = OutputAttempt(UPath(tmp_path), 1)
    attempt.holder_path.parent.mkdir()
    attempt.holder_path.touch()

    recorder = RunRecorder(
        attempt, plan_local(spec, FACTS, LocalMachine(), 1), record, [], began=time.time(), submitter=None
    )
    recorder.add(step_metrics(1).with_named(tied))
    recorder.close()

    tracked = " ".join(EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tags()["scalars"])
    for text in (caplog.text.lower(), tracked.lower()):
        assert ("margin" in text, "accuracy" in text) == (True, False)
    assert json.loads(recorder.prepare_checkpoint())["rewardAccuracy"] == 0


def test_a_metric_that_is_undefined_in_a_step_is_absent_there():
    line = step_metrics(1).with_named({"mean": float("nan"), "count": 0}).to_line()
    assert parse_metrics(line)[0].named == {"count": 0}


def test_a_metric_cannot_replace_one_that_every_run_has():
    with pytest.raises(ValueError, match="may not name a metric gradNorm"):
        step_metrics(1).with_named({"gradNorm": 0.0})
