import errno
import resource
import signal
import threading

import pytest
import torch
import torch.distributed as dist

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.launch.failures import describe
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.checkpoints import checkpointer
from finetune_trainer.training.engine import Engine
from support.runs import TinyJob

pytestmark = pytest.mark.slow


def stop_at(stop_step, rank=0):
    def before(phase, step, channel):
        if (phase, step, dist.get_rank()) == ("stepping", stop_step, rank):
            channel.request_stop()

    return before


@pytest.fixture
def job(tmp_path):
    return TinyJob.create(tmp_path, training={"epochs": 2}, checkpoint={"everySteps": 2})


def test_a_stop_on_one_rank_saves_the_same_step_on_all(job):
    result, progress, _ = job.train(2, stop_at(3, rank=1))
    assert (result, progress.checkpoint.step, len(job.metrics())) == ("interrupted", 3, 3)
    assert not (job.output / "model").exists()


def test_training_goes_on_during_a_save_and_does_not_change_it(job, monkeypatch):
    reference = job.variant("reference")
    reference.train()
    trained_on, write = threading.Event(), checkpointer.write_shards

    def write_late(*arguments):
        assert trained_on.wait(120)
        return write(*arguments)

    def before(phase, step, channel):
        if step == 4:
            trained_on.set()
        stop_at(5)(phase, step, channel)

    with monkeypatch.context() as patch:
        patch.setattr(checkpointer, "write_shards", write_late)
        job.variant("job", checkpoint={"keep": 9}).train(1, before)
    for later in job.checkpoints()[1:]:
        (job.output / "checkpoints" / later / "manifest.json").unlink()
    assert job.train()[1].resumed_from_step == 2
    assert job.curve() == reference.curve()
    torch.testing.assert_close(job.weights(), reference.weights(), rtol=0, atol=0)


def test_time_also_brings_a_checkpoint_and_only_the_newest_are_kept(job):
    job = job.variant("timed", checkpoint={"everySteps": 500, "everyMinutes": 1e-9, "keep": 3})
    job.train()
    assert job.checkpoints() == [f"step-0000000{step}-attempt-1" for step in (6, 7, 8)]


def test_a_full_disk_is_named_and_keeps_the_last_checkpoint(job):
    job.train(2, stop_at(1))

    def fill_the_disk(phase, step, _):
        if dist.get_rank() == 1:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    with pytest.raises(OSError, match=f"Errno {errno.EFBIG}") as caught:
        job.train(2, fill_the_disk)
    assert describe(caught.value, "saving").reason == Reason.DISK_FULL
    assert job.train()[1].resumed_from_step == 1


def test_a_nan_loss_fails_at_once_and_keeps_the_last_good_checkpoint(job, monkeypatch):
    step = Engine.step

    def poisoned(engine, micro_batches, number):
        if number == 5:
            next(engine.model.parameters()).data.fill_(float("nan"))
        return step(engine, micro_batches, number)

    monkeypatch.setattr(Engine, "step", poisoned)
    with pytest.raises(JobError) as caught:
        job.train()
    assert (caught.value.reason, caught.value.field) == (Reason.NON_FINITE_LOSS, "spec.training.learningRate")
    assert len(job.metrics()) == 4
    assert (job.output / "checkpoints/step-00000004-attempt-1/manifest.json").exists()


@pytest.mark.parametrize(("phase", "step", "kept"), [("stepping", 1, []), ("exporting", 8, [6, 8])])
def test_a_superseded_attempt_commits_nothing_more(job, phase, step, kept):
    def take_over(current_phase, current_step, _):
        if (current_phase, current_step) == (phase, step):
            OutputAttempt(job.output, 2).holder_path.write_text("")

    with pytest.raises(JobError, match="newer attempt"):
        job.train(1, take_over)
    assert [int(path.parent.name[5:13]) for path in sorted(job.output.glob("checkpoints/*/manifest.json"))] == kept
    assert not (job.output / "model").exists()
