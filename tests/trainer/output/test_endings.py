"""Keeping the best step, stopping early and being told to stop, each across a restart."""

import json
import shutil

import pytest
import torch

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.manifest import load_manifest
from finetune_api.verdict import is_worse
from finetune_trainer.launch.stages import prepare_stage
from finetune_trainer.training import loop
from support.architectures import load_stock
from support.commands import finetune
from support.exports import tensors_in
from support.runs import TinyJob, contents, kill_at
from support.stock import random_rows, stock_loss

pytestmark = pytest.mark.slow

ROWS = random_rows([12, 20, 9, 14], vocabulary=16)
HELD_OUT = random_rows([15, 18], seed=1, vocabulary=16)


@pytest.fixture
def job(tmp_path):
    """It first learns that only 16 tokens occur, which helps on the held-out rows, and then its rows by heart."""
    for name, rows in (("train", ROWS), ("held-out", HELD_OUT)):
        lines = (json.dumps({"input_ids": ids, "labels": labels}) + "\n" for ids, labels in rows)
        (tmp_path / f"{name}.jsonl").write_text("".join(lines))
    return TinyJob.create(
        tmp_path,
        dataset={"uri": "train.jsonl", "evalUri": "held-out.jsonl"},
        training={"maxSteps": 24, "learningRate": 2e-2, "schedule": "constant"},
        monitoring={"evalEverySteps": 2},
        checkpoint={"everySteps": 1, "keep": 1},
    )


def held_out_losses(job):
    return {line["step"]: line["evalLoss"] for line in job.metrics() if "evalLoss" in line}


def loss_of(folder):
    return stock_loss(load_stock(folder), HELD_OUT).item()


def start(job):
    return prepare_stage(Assignment(name="job", spec=load_manifest(job.manifest).spec))


def is_finished(job):
    return start(job).result == "exported"


def assert_refused_if_cut_short(job, pattern, which):
    """With an export to mend, both preparation and the loop refuse, and the result stays as it is."""
    damaged = [max(job.output.glob(pattern), key=lambda file: file.stat().st_size), job.output / "model/config.json"]
    whole = {file: file.read_bytes() for file in damaged}
    for file, content in whole.items():
        file.write_bytes(content[:-9])
    before, record = contents(job.output), job.record()

    assert f"the {which} checkpoint is damaged" in start(job).failure.message
    assert contents(job.output) == before
    with pytest.raises(JobError, match=f"the {which} checkpoint is damaged"):
        job.train()
    assert {path: content for path, content in contents(job.output).items() if path.name != "run.json"} == {
        path: content for path, content in before.items() if path.name != "run.json"
    }
    assert (job.record()["export"], job.record()["final"]) == (record["export"], record["final"])
    for file, content in whole.items():
        file.write_bytes(content)


def test_the_best_step_is_exported_after_patience_has_run_out_across_a_restart(job):
    job = job.variant("best", output={"select": "best"}, training={"earlyStoppingPatience": 3})

    def kill_once_worse(phase, step, channel):
        losses = list(held_out_losses(job).values())
        if len(losses) > 2 and losses[-1] > losses[-2] > min(losses):
            kill_at(step)(phase, step, channel)

    with pytest.raises(Exception, match="Killed"):
        job.train(2, before=kill_once_worse)
    result, report, _ = job.train()

    losses, progress = held_out_losses(job), report.progress
    best = min(losses, key=losses.get)
    assert report.resumed_from_step > best
    assert (result, progress.ended_by) == ("exported", "earlyStoppingPatience")
    assert (progress.exported_step, progress.step) == (best, best + 3 * 2)
    assert loss_of(job.output / "model") == pytest.approx(losses[best], rel=1e-4) == progress.eval_loss
    assert [int(name.split("-")[1]) for name in job.checkpoints()] == [best, progress.step]
    assert f"The export is from step {best}" in (job.output / "model/README.md").read_text()
    places = {(worst["file"], worst["line"], worst["trainedTokens"]) for worst in job.record()["worstExamples"]}
    trained = [len(labels) - labels.count(-100) for _, labels in HELD_OUT]
    assert places == {("held-out.jsonl", 1, trained[0]), ("held-out.jsonl", 2, trained[1])}
    assert is_finished(job)

    assert_refused_if_cut_short(job, f"checkpoints/{job.checkpoints()[0]}/*", "best")

    exported = job.weights()
    shutil.rmtree(job.output / "model")
    assert job.train()[1].progress.step == progress.step
    torch.testing.assert_close(job.weights(), exported, rtol=0, atol=0)


def test_a_running_job_is_told_to_stop_and_any_kept_step_can_be_exported(job, tmp_path, monkeypatch):
    job = job.variant("stopped", checkpoint={"keep": 9})
    monkeypatch.setattr(loop, "STOP_FILE", tmp_path / "stop")
    (tmp_path / "stop").write_text("")

    def tell_rank_zero(phase, step, channel):
        if torch.distributed.get_rank():
            loop.STOP_FILE = tmp_path / "absent"
        elif step == 5:
            (tmp_path / "stop").write_text("true")

    result, report, _ = job.train(2, before=tell_rank_zero)

    assert (result, report.progress.step, report.progress.ended_by) == ("exported", 5, "stop")
    assert loss_of(job.output / "model") == pytest.approx(report.progress.eval_loss, rel=1e-4)
    assert is_finished(job)
    assert_refused_if_cut_short(job, "checkpoints/step-00000005-*/metrics.jsonl", "last")

    assert finetune("export", job.output, "--to", tmp_path / "newest").code == 0
    torch.testing.assert_close(tensors_in(tmp_path / "newest"), job.weights(), rtol=0, atol=0)
    assert finetune("export", job.output, "--to", tmp_path / "deep/second", "--step", 2).code == 0
    assert loss_of(tmp_path / "deep/second") == pytest.approx(held_out_losses(job)[2], rel=1e-4)


def test_a_job_that_was_interrupted_exports_that_step_once_it_is_stopped(job):
    def interrupt(phase, step, channel):
        if step == 3:
            channel.request_stop()

    assert job.train(before=interrupt)[0] == "interrupted"
    document = load_manifest(job.manifest).document
    result, report, _ = TinyJob.write(job.manifest.parent, "job", document["spec"] | {"stop": True}).train()

    assert (result, report.progress.step, len(job.metrics())) == ("exported", 3, 3)
    assert loss_of(job.output / "model") == pytest.approx(held_out_losses(job)[3], rel=1e-4)


def test_a_run_that_only_gets_worse_ends_and_says_so(job):
    job = job.variant("worse", training={"learningRate": 30, "earlyStoppingPatience": 2})
    progress = job.train()[1].progress

    assert (progress.step, is_worse(progress)) == (4, True)
    for text in ((job.output / "model/README.md").read_text(), finetune("report", job.output).out):
        assert "The result is worse than its base" in text
