"""A result keeps a base that exists nowhere else, and is never put on another base."""

import io
import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file

from finetune_api.assignment import DISK_VARIABLE, Assignment
from finetune_api.errors import JobError
from finetune_api.manifest import load_manifest
from finetune_api.spec.sources import ModelSpec
from finetune_trainer.base.storage.scratch import MoreDiskNeeded
from finetune_trainer.data.sources.model_folder import stored_model
from finetune_trainer.launch.stages import prepare_stage
from finetune_trainer.output.origins import facts_without_weights
from finetune_trainer.output.record import read_record
from finetune_trainer.preparation.prepare import prepare
from support import runs
from support.commands import finetune
from support.hub import files_of, hub  # noqa: F401
from support.runs import TinyJob, contents

pytestmark = pytest.mark.slow

STEP_1, STEP_2 = "checkpoints/step-00000001-attempt-1", "checkpoints/step-00000002-attempt-1"


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    """A full run, LoRA on its first checkpoint, and more LoRA on that. Only the last two outputs are left."""
    folder = tmp_path_factory.mktemp("stages")
    first = TinyJob.create(folder, training={"maxSteps": 2}, checkpoint={"everySteps": 1})
    first.train()
    second = first.variant("second", model={"uri": f"job-output/{STEP_1}"}, lora={"rank": 2})
    second.train()
    second.variant("third", model={"uri": "second-output"}).train()
    for path in (*folder.glob("*/.work"), first.output, first.base):
        shutil.rmtree(path)
    return folder


@pytest.fixture
def moved(stages, tmp_path):
    """All of it in another place, with nothing at the first."""
    folder = shutil.copytree(stages, tmp_path / "moved")
    hidden = stages.rename(stages.with_name("hidden"))
    yield folder
    hidden.rename(stages)


@pytest.fixture
def chat(monkeypatch):
    def ask(output):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hi")))
        return finetune("chat", output, "--max-tokens", 1)

    return ask


def start(job):
    return prepare_stage(Assignment(name="job", spec=load_manifest(job.manifest).spec))


def next_stage(folder, uri):
    return TinyJob(folder / "second.yaml").variant("next", model={"uri": str(uri)})


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def kept_base(output):
    (weights,) = output.glob("base/*/model.safetensors")
    return weights.parent


def change_weights(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({name: tensor + 1 for name, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"})


def in_the_layout_without_base(output):
    """It named the checkpoint as the base, kept its copies in .work, and stored no hashes with the adapter."""
    checkpoint = str(output.parent / "job-output" / STEP_1)
    edit(output / "run.json", baseUri=checkpoint)
    edit(output / "model/adapter_config.json", base_model_name_or_path=checkpoint)
    (output / "model/base_hashes.json").unlink()
    (output / ".work").mkdir()
    (output / "base").rename(output / ".work/parents")


def test_peft_alone_loads_the_adapter_on_the_base_that_it_names(stages):
    output = stages / "third-output"
    model = AutoPeftModelForCausalLM.from_pretrained(output / "model")

    assert model.peft_config["default"].base_model_name_or_path == str(kept_base(output))
    assert str(kept_base(output)) in (output / "model/README.md").read_text()


@pytest.mark.parametrize(("name", "is_old"), [("second", False), ("third", False), ("third", True)])
def test_an_output_works_without_its_parents_and_in_another_place(moved, chat, tmp_path, name, is_old):
    output, job = moved / f"{name}-output", TinyJob(moved / f"{name}.yaml")
    assert finetune("cp", output, "pvc://claim/copy", "--mount", f"claim={tmp_path}").code == 0
    for folder in moved.glob("*-output"):
        shutil.rmtree(folder)
    (tmp_path / "copy").rename(output)
    if is_old:
        in_the_layout_without_base(output)

    for source in (output, output / STEP_2):
        assert chat(source).code == 0
        assert finetune("check", "-f", next_stage(moved, source).manifest).code == 0
    assert finetune("export", output, "--to", tmp_path / "exported").code == 0
    assert chat(tmp_path / "exported").code == 0
    following = next_stage(moved, output)
    assert start(following).result == "prepared"
    assert start(job).result == ("prepared" if is_old else "exported")  # The old form has edited files.
    weights = [(kept_base(own) / "model.safetensors").read_bytes() for own in (following.output, output)]
    assert weights[0] == weights[1]


def test_a_run_resumes_on_its_own_copies(moved, monkeypatch):
    job = TinyJob(moved / "third.yaml")
    weights, curve = job.weights(), job.curve()
    for folder in (moved / "second-output", job.output / "model", job.output / STEP_2):
        shutil.rmtree(folder)
    edit(job.output / "run.json", export=None, final=None)
    monkeypatch.setattr(runs, "prepare", lambda assignment: prepare(assignment, read_record(job.output)))

    assert job.train()[1].resumed_from_step == 1
    assert job.curve() == curve
    torch.testing.assert_close(job.weights(), weights, rtol=0, atol=0)


def test_a_job_on_another_parent_adds_nothing_to_the_output(moved):
    before = contents(moved / "second-output")
    job = TinyJob(moved / "second.yaml").variant("second", model={"uri": "third-output"})

    assert "on another model" in start(job).failure.message
    assert contents(job.output) == before


@pytest.mark.parametrize("form", ["output", "checkpoint", "alone", "with hashes in run.json", "with samples"])
def test_every_use_of_an_adapter_refuses_a_changed_base(moved, chat, tmp_path, form):
    output = source = moved / "second-output"
    base = kept_base(output).rename(tmp_path / "ordinary")
    edit(output / "run.json", baseUri=str(base))
    edit(output / "model/adapter_config.json", base_model_name_or_path=str(base))
    if form == "checkpoint":
        source = output / STEP_2
    elif form == "alone":
        source = (output / "model").rename(tmp_path / "alone")
    elif form != "output":
        (output / "model/base_hashes.json").unlink()
    if form == "with samples":
        edit(output / "run.json", modelFiles=None, modelHash=stored_model(ModelSpec(uri=str(base)), {}).sampled_hash())
    job = next_stage(moved, source)
    assert start(job).result == "prepared"  # The base has only moved so far.

    change_weights(base)
    refusal = f"{base} is not the model that"
    assert refusal in start(job).failure.message
    assert refusal in chat(source).err
    assert refusal in finetune("check", "-f", job.manifest).err
    assert refusal in finetune("export", output, "--to", tmp_path / "exported").err
    with pytest.raises(JobError, match="is not the model that"):
        facts_without_weights(ModelSpec(uri=str(source)), {})


def test_a_base_on_the_hub_must_have_the_same_files_at_its_commit(moved, hub, tmp_path):  # noqa: F811
    base, adapter = kept_base(moved / "second-output"), (moved / "second-output/model").rename(tmp_path / "adapter")
    edit(adapter / "adapter_config.json", base_model_name_or_path="a/base")
    job = next_stage(moved, adapter)

    def push():
        hub.push("a/base", files_of(base))
        shutil.rmtree(job.output, ignore_errors=True)

    push()
    assert (finetune("check", "-f", job.manifest).code, start(job).result) == (0, "prepared")
    change_weights(base)
    push()
    assert "model.safetensors shows" in finetune("check", "-f", job.manifest).err
    assert "model.safetensors shows" in start(job).failure.message


def test_a_pod_asks_for_more_disk_before_it_stages_a_base_there(moved, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(moved))
    monkeypatch.setenv(DISK_VARIABLE, "1")
    spec = load_manifest(next_stage(moved, moved / "second-output").manifest).spec

    with pytest.raises(MoreDiskNeeded):
        prepare(Assignment(name="next", spec=spec))
