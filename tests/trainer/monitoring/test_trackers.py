import sys
import threading
from unittest.mock import create_autospec

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from upath import UPath

from finetune_api.assignment import Assignment
from finetune_trainer.launch.stages import prepare_stage
from finetune_trainer.monitoring import trackers
from finetune_trainer.monitoring.trackers import Trackers
from finetune_trainer.output.attempts import OutputAttempt
from support.records import job_spec, run_record
from support.runs import TinyJob, wait_until


@pytest.mark.slow
def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    sections = {"monitoring": {"trackers": ["tensorboard"]}, "checkpoint": {"everySteps": 2}}
    job = TinyJob.create(tmp_path, training={"epochs": 2}, dataset={"evalFraction": 0.1}, **sections)
    job.train(1, lambda phase, step, channel: step == 5 and channel.request_stop())
    (job.output / "checkpoints/step-00000005-attempt-1/manifest.json").unlink()
    # TensorBoard reads files in the order of their names, which begin with the second in which they were made.
    (first,) = (job.output / "tensorboard").iterdir()
    first.rename(first.with_name("events.out.tfevents.0"))
    job.train(ranks=2)
    events = EventAccumulator(str(job.output / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [
        (line["step"], pytest.approx(line["loss"])) for line in job.metrics()
    ]
    assert [event.step for event in events.Scalars("evalLoss")] == [0, 2, 4, 6, 8]


class Service:
    """Stands in for a tracker's library."""

    def __init__(self, before_log):
        self.before_log, self.steps = before_log, []

    def log(self, values, step):
        self.before_log()
        self.steps.append(step)

    def finish(self):
        pass


def trackers_on(service, tmp_path, monkeypatch):
    monkeypatch.setattr(Trackers, "_start", lambda *_: service)
    return Trackers(OutputAttempt(UPath(tmp_path), 1), run_record(job_spec(monitoring={"trackers": ["mlflow"]})))


def test_a_tracker_that_comes_back_gets_the_steps_that_it_missed(tmp_path, monkeypatch, caplog):
    outages = [ConnectionError("refused")] * 2

    def fail_twice():
        if outages:
            raise outages.pop()

    monkeypatch.setattr(trackers, "RETRY_SECONDS", 0)
    service = Service(fail_twice)
    feeds = trackers_on(service, tmp_path, monkeypatch)
    for step in (1, 2, 3):
        feeds.log(step, {"loss": 1.0})
    wait_until(lambda: service.steps == [1, 2, 3], "the backlog")
    feeds.close()
    assert "the mlflow tracker is down" in caplog.text
    assert feeds.problems() == []


def test_a_tracker_that_hangs_holds_up_neither_steps_nor_the_end(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(trackers, "CLOSE_SECONDS", 0)
    released = threading.Event()
    service = Service(released.wait)
    feeds = trackers_on(service, tmp_path, monkeypatch)
    for step in range(20_000):
        feeds.log(step, {"loss": 1.0})
    feeds.close()
    assert service.steps == []
    assert "missing steps that are in metrics.jsonl" in caplog.text
    assert "missing steps" in feeds.problems()[0]
    released.set()


def test_an_outage_just_after_a_run_has_begun_starts_no_second_run(tmp_path, monkeypatch):
    library = create_autospec(trackers.MLflowTracker)
    run = library.return_value
    run.store_init_configuration.side_effect = [ConnectionError("refused"), None]
    monkeypatch.setattr(trackers, "MLflowTracker", library)
    monkeypatch.setattr(trackers, "RETRY_SECONDS", 0)
    feeds = Trackers(OutputAttempt(UPath(tmp_path), 1), run_record(job_spec(monitoring={"trackers": ["mlflow"]})))
    feeds.log(1, {"loss": 1.0})
    wait_until(lambda: run.log.called, "the first step")
    feeds.close()
    assert run.start.call_count == 1


@pytest.mark.parametrize(("mode", "kept"), [("offline", True), ("online", False)])
def test_an_offline_wandb_run_is_kept_in_the_output(tmp_path, monkeypatch, mode, kept):
    library = create_autospec(trackers.WandBTracker)
    monkeypatch.setattr(trackers, "WandBTracker", library)
    monkeypatch.setenv("WANDB_MODE", mode)
    monkeypatch.delenv("WANDB_DIR", raising=False)
    Trackers(OutputAttempt(UPath(tmp_path), 1), run_record(job_spec(monitoring={"trackers": ["wandb"]}))).close()
    assert library.call_args.kwargs["dir"] == (str(tmp_path) if kept else None)


def test_an_upload_that_fails_is_only_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(trackers, "is_local", lambda _: False)
    (tmp_path / "tensorboard").touch()
    record = run_record(job_spec(monitoring={"trackers": ["tensorboard"]}))
    feeds = Trackers(OutputAttempt(UPath(tmp_path), 1), record)
    feeds.close()
    assert "lacks its files" in feeds.problems()[0]
    assert "the trackers' files could not be copied to the output" in caplog.text


@pytest.mark.parametrize(("in_pod", "fix"), [(True, "trainer images"), (False, "[trainer,trackers]")])
def test_a_missing_library_is_refused_before_anything_is_read(tmp_path, monkeypatch, in_pod, fix):
    monkeypatch.setitem(sys.modules, "wandb", None)
    spec = job_spec(monitoring={"trackers": ["tensorboard", "wandb"]}, output={"uri": str(tmp_path)})
    failure = prepare_stage(Assignment(name="job", spec=spec), in_pod=in_pod).failure

    assert (failure.reason, failure.field) == ("InvalidSpec", "spec.monitoring.trackers")
    assert "wandb is not installed" in failure.message
    assert fix in failure.message


@pytest.mark.slow
def test_trackers_that_fail_in_training_are_named_in_the_final_report(tmp_path, monkeypatch):
    def fail(_, name):
        raise ImportError(name="wandb") if name == "wandb" else ConnectionError("https://user:password@host")

    monkeypatch.setattr(Trackers, "_start", fail)
    job = TinyJob.create(tmp_path, training={"maxSteps": 1}, monitoring={"trackers": ["mlflow", "wandb"]})
    result, progress, _ = job.train()

    assert result == "exported"
    assert progress.runtime.tracker_problems == [
        "The mlflow tracker is down (ConnectionError); check MLFLOW_TRACKING_URI.",
        "The wandb tracker is off, because wandb cannot be imported.",
    ]
