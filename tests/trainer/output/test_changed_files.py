"""Files that are replaced, damaged or deleted before, during or after a run."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save, save_file

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.manifest import load_manifest
from finetune_api.reasons import Reason
from finetune_trainer.data.sources import model_identity
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.launch.stages import prepare_stage
from finetune_trainer.output.record import read_record
from finetune_trainer.preparation.prepare import prepare_again_if_needed
from finetune_trainer.training import loop
from support.runs import TinyJob, contents

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """A finished LoRA run of 4 steps, whose base has a draft layer that the trainer does not hold."""
    job = TinyJob.create(tmp_path_factory.mktemp("job"), lora={"rank": 2}, output={"merged": True})
    weights = job.base / "model.safetensors"
    weights.write_bytes(save(load_file(weights) | {"mtp.fc.weight": torch.randn(2048, 1024)}, {"format": "pt"}))
    job.train()
    return job


@pytest.fixture
def finished(reference, tmp_path):
    """A copy of all of it, as `cp -r` with a star makes one: without the hidden folders."""
    hidden = shutil.ignore_patterns(".work", ".attempts")
    return TinyJob(shutil.copytree(reference.manifest.parent, tmp_path / "copy", ignore=hidden) / "job.yaml")


@pytest.fixture
def unstarted(finished):
    shutil.rmtree(finished.output)
    return finished


def start(job):
    manifest = load_manifest(job.manifest)
    return prepare_stage(Assignment(name=manifest.name, spec=manifest.spec))


def results(job):
    """The cards are left out, because they name the base by its path."""
    files = {path.relative_to(job.output.path): content for path, content in contents(job.output).items()}
    exported = (path for path in files if path.parts[0] in ("model", "merged"))
    return {path: files[path] for path in exported if path.name not in ("README.md", "adapter_config.json")}


def at_step(step, action):
    def before(phase, current_step, _):
        if (phase, current_step) == ("stepping", step):
            action()

    return before


def overwrite(file, content, offset=0):
    with file.open("r+b") as stream:
        stream.seek(offset)
        stream.write(content)


def test_a_moved_model_is_the_same_and_one_that_differs_between_the_samples_is_another(finished):
    assert start(finished).result == "exported"

    folder = ModelFolder(finished.output.parent / "base", trust_code=False)
    sampled_hash = folder.sampled_hash()
    overwrite(finished.base / "model.safetensors", b"\x01", offset=100_000)
    failure = start(finished).failure

    assert folder.sampled_hash() == sampled_hash
    assert failure.reason == Reason.OUTPUT_CONFLICT
    assert "on another model" in failure.message
    assert "model.safetensors differs" in failure.message


def test_files_that_show_no_change_are_not_hashed_again(reference, monkeypatch):
    monkeypatch.setattr(model_identity, "sha256_of", lambda file: pytest.fail(f"{file} was read"))

    assert start(reference).result == "exported"


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_does_not_depend_on_its_base_or_on_work_once_it_has_started(reference, unstarted, ranks):
    def wreck():
        overwrite(unstarted.base / "model.safetensors", bytes(2**23), offset=4096)
        (unstarted.base / "config.json").write_text("{}")
        shutil.rmtree(unstarted.output / ".work", ignore_errors=True)

    unstarted.train(ranks, at_step(2, wreck))

    assert unstarted.curve() == [pytest.approx(line, rel=1e-4) for line in reference.curve()]
    expected, found = results(reference), results(unstarted)
    assert found.keys() == expected.keys()
    assert [path for path in found if found[path] != expected[path] and (ranks == 1 or path.suffix == ".json")] == []
    assert "has changed or gone" in unstarted.record()["exportChecks"]["model"]["notLoaded"]


def test_weights_that_change_while_they_are_loaded_end_the_attempt(unstarted, monkeypatch):
    class Overtaken(loop.Trainer):
        def __init__(self, *arguments):
            save_file(load_file(unstarted.base / "model.safetensors"), unstarted.base / "model.safetensors")
            super().__init__(*arguments)

    monkeypatch.setattr(loop, "Trainer", Overtaken)
    with pytest.raises(JobError, match=r"model\.safetensors changed") as raised:
        unstarted.train()
    assert raised.value.reason == Reason.FILES_CHANGED


def test_tokens_that_are_overwritten_during_a_run_are_never_trained_on(reference, unstarted):
    def zero_labels():
        overwrite(next((unstarted.output / ".work/examples").glob("*/labels.bin")), bytes(4096))

    with pytest.raises(JobError, match=r"labels\.bin") as raised:
        unstarted.train(1, at_step(2, zero_labels))

    assert raised.value.reason == Reason.FILES_CHANGED
    assert unstarted.curve() == reference.curve()[: len(unstarted.curve())]


STORE_DAMAGE = {
    "zeroed labels": lambda entry: overwrite(entry / "labels.bin", bytes(4096)),
    "short ids": lambda entry: (entry / "input_ids.bin").write_bytes(bytes(8)),
    "no split": lambda entry: (entry / "train.npy").unlink(),
    "another template": lambda entry: (entry / "tokenizer/chat_template.jinja").write_text("x"),
    "torn marker": lambda entry: (entry / ".complete").write_text("{"),
    "no .work": lambda entry: shutil.rmtree(entry.parents[1]),
}


@pytest.mark.parametrize("damage", STORE_DAMAGE.values(), ids=STORE_DAMAGE)
@pytest.mark.parametrize("stage", ["prepare", "train"])
def test_a_damaged_token_store_is_rebuilt_by_whichever_stage_meets_it(finished, damage, stage):
    assignment = finished.planned()
    (entry,) = (path for path in (finished.output / ".work/examples").iterdir() if path.is_dir())
    whole = {file: file.read_bytes() for file in entry.rglob("*") if file.is_file() and file.name != ".complete"}
    damage(entry)

    start(finished) if stage == "prepare" else prepare_again_if_needed(assignment, read_record(finished.output))
    assert {file: file.read_bytes() for file in whole} == whole


EXPORT_DAMAGE = {
    "deleted weights": lambda output: (output / "model/adapter_model.safetensors").unlink(),
    "short weights": lambda output: (output / "merged/model.safetensors").write_bytes(bytes(1000)),
    "one other byte": lambda output: overwrite(output / "merged/model.safetensors", b"\x01", offset=100_000),
    "deleted folder": lambda output: shutil.rmtree(output / "merged"),
}


@pytest.mark.parametrize("damage", EXPORT_DAMAGE.values(), ids=EXPORT_DAMAGE)
def test_a_damaged_export_is_not_finished_and_cannot_be_without_its_checkpoint(finished, damage):
    damage(finished.output)
    assert start(finished).result == "prepared"

    shutil.rmtree(finished.output / "checkpoints")
    assert "the last checkpoint is gone" in start(finished).failure.message


def test_an_export_is_made_again_around_the_users_files(reference, finished):
    output = finished.output
    own = {"model/adapter.gguf": b"g", "model/README.md": b"Mine", "merged/README.md": b"Mine", "merged/a/b.txt": b"b"}
    for name, content in (own | {"merged/config.json": b"edited"}).items():
        (output / name).parent.mkdir(exist_ok=True)
        (output / name).write_bytes(content)
    (output / "merged/model.safetensors").unlink()
    untouched = (output / "model/adapter_model.safetensors").stat().st_ino

    assert finished.train()[1].resumed_from_step == 4
    assert results(reference).items() <= results(finished).items()
    assert {name: (output / name).read_bytes() for name in own} == own
    assert (output / "replaced/attempt-2/merged/config.json").read_bytes() == b"edited"
    assert (output / "model/adapter_model.safetensors").stat().st_ino == untouched
    assert finished.record()["export"].keys() == reference.record()["export"].keys()
    assert start(finished).result == "exported"


def test_adding_merged_leaves_the_adapters_folder_as_it_is(reference, unstarted):
    unstarted.variant("job", output={"merged": False}).train()
    (unstarted.output / "model/adapter.gguf").write_bytes(b"converted")
    (unstarted.output / "model/README.md").write_text("Mine")
    before = contents(unstarted.output / "model")
    unstarted.variant("job", output={"merged": True}).train()

    assert contents(unstarted.output / "model") == before
    assert results(reference).items() <= results(unstarted).items()


def test_a_copy_without_hidden_folders_goes_on_from_its_newest_step(unstarted):
    job = unstarted.variant("job", checkpoint={"everySteps": 1})
    job.train(1, lambda phase, step, channel: step == 2 and channel.request_stop())
    # The copy of an output that had two attempts, which a trainer of format 1 then went on with as attempt 1.
    older = min((job.output / "checkpoints").iterdir())
    shutil.copytree(older, older.with_name(older.name.replace("attempt-1", "attempt-2")))
    shutil.rmtree(job.output / ".attempts")

    assert job.train()[1].resumed_from_step == 2
    assert job.checkpoints() == ["step-00000003-attempt-3", "step-00000004-attempt-3"]
