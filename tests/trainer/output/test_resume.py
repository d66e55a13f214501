import json
import shutil

import pytest
import torch

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.output.checkpoints import checkpointer
from finetune_trainer.output.checkpoints.shards import StoredTensors
from finetune_trainer.output.files import list_names
from support.runs import Killed, TinyJob, kill_at

pytestmark = pytest.mark.slow

SHARD = "shard-00000.safetensors"
THREE_EPOCHS = {"training": {"epochs": 3}, "checkpoint": {"everySteps": 3}}
"""12 steps. Step 6 is in the middle of epoch 2."""


@pytest.fixture(scope="module", params=["full", "lora"])
def uninterrupted(request, tmp_path_factory):
    sections = THREE_EPOCHS | ({"lora": {"rank": 4}} if request.param == "lora" else {})
    job = TinyJob.create(tmp_path_factory.mktemp(request.param), **sections)
    job.train(ranks=2)
    return job


@pytest.fixture(autouse=True)
def saves_finish_before_the_next_step(monkeypatch):
    """So that a kill after step 7 always finds step 6 on disk."""
    save = checkpointer.Checkpointer.save_in_background

    def save_and_wait(self, *arguments):
        save(self, *arguments)
        self.wait()

    monkeypatch.setattr(checkpointer.Checkpointer, "save_in_background", save_and_wait)


def killed_in_epoch_two(job, ranks=2):
    with pytest.raises(Killed):
        job.train(ranks, kill_at(8))
    assert job.checkpoints()[-1].startswith("step-00000006")
    return job


def assert_identical(job, reference):
    assert job.curve() == reference.curve()
    torch.testing.assert_close(job.weights(), reference.weights(), rtol=0, atol=0)


def test_a_resume_on_the_same_layout_is_exact(uninterrupted):
    job = killed_in_epoch_two(uninterrupted.variant("same"))
    result, progress, _ = job.train(ranks=2)
    assert (result, progress.resumed_from_step) == ("exported", 6)
    assert [line["step"] for line in job.metrics()] == list(range(1, 13))
    assert_identical(job, uninterrupted)


@pytest.mark.parametrize(("before", "after", "context_parallel"), [(2, 1, 1), (1, 2, 1), (2, 2, 2)])
def test_a_resume_on_another_layout_differs_only_by_rounding(uninterrupted, before, after, context_parallel):
    name = f"from-{before}-to-{after}"
    killed_in_epoch_two(uninterrupted.variant(name), before)
    job = uninterrupted.variant(name, runtime={"contextParallel": context_parallel})
    _, progress, _ = job.train(after)
    assert (progress.resumed_from_step, progress.runtime.context_parallel) == (6, context_parallel)
    assert job.curve() == [pytest.approx(line, rel=1e-4) for line in uninterrupted.curve()]
    found = job.weights()
    for name, expected in uninterrupted.weights().items():
        assert (found[name] - expected).norm() <= 1e-4 * expected.norm(), name


def test_dropout_and_the_held_out_loss_resume_exactly(tmp_path):
    dropout = {"attn_pdrop": 0.2, "resid_pdrop": 0.2}
    reference = TinyJob.create(tmp_path, "gpt2", dropout, dataset={"evalFraction": 0.1}, **THREE_EPOCHS)
    reference.train()
    job = killed_in_epoch_two(reference.variant("killed"), ranks=1)
    job.train()
    assert_identical(job, reference)
    assert job.record()["evalLossBefore"] == reference.record()["evalLossBefore"] > job.metrics()[-1]["evalLoss"]
    assert [line["step"] for line in job.metrics() if "evalLoss" in line] == [3, 6, 9, 12]
    assert [start["fromStep"] for start in job.record()["starts"]] == [0, 6]


def flip_some_bytes(folder):
    content = bytearray((folder / SHARD).read_bytes())
    content[-5100:-5000] = bytes(byte ^ 0xFF for byte in content[-5100:-5000])
    (folder / SHARD).write_bytes(content)


def mix_in_an_older_shard(folder):
    (folder / SHARD).write_bytes((folder.with_name("step-00000003-attempt-1") / SHARD).read_bytes())


DAMAGE = [
    flip_some_bytes,
    mix_in_an_older_shard,
    lambda folder: (folder / "shards.json").unlink(),
    lambda folder: (folder / "manifest.json").unlink(),
    lambda folder: (folder / "manifest.json").write_text('{"formatVersion": 1, "st'),
]


@pytest.fixture(scope="module")
def on_one_rank(tmp_path_factory):
    job = TinyJob.create(tmp_path_factory.mktemp("one"), **THREE_EPOCHS)
    job.train()
    return job


@pytest.fixture
def killed(on_one_rank, tmp_path):
    """A copy of a killed run, which is made once. A fixture of the module would run before the saves are patched."""
    job = on_one_rank.variant("killed")
    if not job.output.exists():
        killed_in_epoch_two(job, ranks=1)
    return TinyJob(shutil.copytree(job.manifest.parent, tmp_path / "copy") / job.manifest.name)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_passed_over_with_a_warning(on_one_rank, killed, damage, caplog):
    job = killed
    damage(job.output / "checkpoints/step-00000006-attempt-1")
    _, progress, log = job.train(after=lambda: caplog.text)
    assert progress.resumed_from_step == 3
    assert "skipping checkpoints/step-00000006-attempt-1" in log
    assert_identical(job, on_one_rank)
    assert job.checkpoints() == ["step-00000009-attempt-2", "step-00000012-attempt-2"]


def test_a_checkpoint_of_a_newer_format_is_refused_and_kept(killed):
    manifest = killed.output / "checkpoints/step-00000006-attempt-1/manifest.json"
    manifest.write_text(json.dumps({"formatVersion": 3}))
    with pytest.raises(JobError, match="has format 3") as caught:
        killed.train()
    assert caught.value.reason == Reason.OUTPUT_CONFLICT
    assert manifest.exists()


def test_a_kill_during_the_export_leaves_no_model_and_costs_no_step(on_one_rank):
    job = on_one_rank.variant("export")
    with pytest.raises(Killed):
        job.train(1, kill_at(12, "exporting"))
    assert not (job.output / "model").exists()
    assert job.record()["export"] is None
    assert job.train()[1].resumed_from_step == 12
    assert_identical(job, on_one_rank)


@pytest.mark.parametrize("uninterrupted", ["full"], indirect=True)
def test_a_run_on_s3_resumes_and_exports_like_one_on_a_volume(uninterrupted, s3):
    killed_in_epoch_two(uninterrupted.variant("s3", output={"uri": s3}))
    job = uninterrupted.variant("s3", output={"uri": s3}, monitoring={"trackers": ["tensorboard"]})
    assert job.train(ranks=2)[1].resumed_from_step == 6
    assert_identical(job, uninterrupted)
    assert job.checkpoints() == ["step-00000009-attempt-2", "step-00000012-attempt-2"]
    assert list_names(job.output / "tensorboard")


def test_a_lora_checkpoint_holds_only_the_adapter(uninterrupted):
    names = StoredTensors(uninterrupted.output / "checkpoints" / uninterrupted.checkpoints()[-1]).names
    assert {"lora_" in name for name in names} == {"lora" in uninterrupted.record()["spec"]}
