"""Outputs that a released trainer wrote still resume. Never write these files again: add a folder for a new format.

`format_1` holds two jobs of four steps, killed on two ranks after a checkpoint at step 2, without their `.work`
cache, and the curves of the same jobs run to the end by the same release. `format_1_chats` holds two more, with
their cache: one on a template whose think block that release left open, and one whose validation file it trained.
Beside them, `lenient` is a run of the release after it, whose rows were cut, dropped, left with an unread column and
held out singly.
`format_1_wrappers` holds runs on Gemma 3, whose checkpoints have its tower, and on Qwen3.5 without its wrapper.
"""

import json
import logging
import shutil
from pathlib import Path

import pytest
from upath import UPath

from finetune_api.assignment import Assignment
from finetune_api.manifest import load_manifest
from finetune_trainer.launch.stages import prepare_stage
from finetune_trainer.preparation.verification import examples_are_intact
from support.architectures import load_stock
from support.commands import finetune
from support.exports import tensors_in
from support.runs import TinyJob
from support.stock import stock_loss

LATER_METRICS = {"evalTokenAccuracy", "evalExactMatch"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["full", "lora"])
def test_an_output_of_format_1_resumes_on_its_own_curve(name, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "stored")
    job = TinyJob(folder / f"{name}.yaml")

    result, progress, _ = job.train()

    assert (result, progress.resumed_from_step) == ("exported", 2)
    curve = json.loads((folder / f"{name}-curve.json").read_text())
    assert job.curve() == [pytest.approx(line, rel=1e-4) for line in curve]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3-lora", "gemma3-full", "qwen3-5-lora", "qwen3-5-full"])
def test_a_wrapper_of_format_1_resumes_on_its_own_curve_and_is_exported_in_the_bases_form(name, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "format_1_wrappers", tmp_path / "stored")
    job = TinyJob(folder / f"{name}.yaml")
    manifest = load_manifest(job.manifest)

    assert prepare_stage(Assignment(name=name, spec=manifest.spec)).result == "prepared"
    assert job.train()[1].resumed_from_step == 2
    curve = json.loads((folder / f"{name}-curve.json").read_text())
    assert job.curve() == [pytest.approx(line, rel=1e-4) for line in curve]
    if manifest.spec.lora:
        assert all(".language_model." in tensor for tensor in job.weights())
    else:
        assert job.weights().keys() == tensors_in(Path(manifest.spec.model.uri)).keys()


@pytest.mark.slow
def test_a_checkpoint_of_format_1_is_evaluated_and_no_copy_of_its_model_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
    folder = shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "stored")
    record = folder / "full-output/run.json"
    record.write_text(record.read_text().replace("/tmp/job", str(folder)))
    (checkpoint,) = folder.glob("full-output/checkpoints/*")
    assert finetune("export", checkpoint, "--to", tmp_path / "model").code == 0
    rows = map(json.loads, (folder / "rows.jsonl").read_text().splitlines())
    loss = stock_loss(load_stock(tmp_path / "model"), [(row["input_ids"], row["labels"]) for row in rows]).item()
    command = "evaluate", checkpoint, "--data", folder / "rows.jsonl", "--to", tmp_path / "judged", "-o", "json"

    assert "--set graders=null" in finetune(*command).err  # The model has no tokenizer.
    for _ in ("evaluates", "finds the finished evaluation"):
        code, printed, error = finetune(*command, "--set", "graders=null")
        assert code == 0, error
        assert json.loads(printed)["evalLoss"] == pytest.approx(loss, rel=1e-5)
        assert not list((tmp_path / "judged").rglob("*.safetensors"))


@pytest.mark.parametrize("damaged", [None, "labels.bin", "input_ids.bin", "train.npy"])
def test_the_token_store_of_format_1_is_verified_by_its_data_hash(chats, damaged):
    (entry,) = (chats / "held-out-output/.work/examples").iterdir()
    if damaged:
        content = (entry / damaged).read_bytes()
        (entry / damaged).write_bytes(content[:-8] + bytes([content[-8] ^ 1]) + content[-7:])

    assert examples_are_intact(UPath(entry)) == (damaged is None)


@pytest.fixture
def chats(tmp_path):
    return shutil.copytree(Path(__file__).parent / "format_1_chats", tmp_path / "stored")


@pytest.fixture
def run(monkeypatch, forked_ranks):
    """`finetune run` in this process, which has already imported the libraries. The rank is forked from it."""
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
    return lambda job: finetune("run", "-f", job.manifest)


@pytest.fixture
def resume(run, caplog):
    def resume(job):
        """Returns the warnings of `finetune run`."""
        caplog.clear()
        code, _, error = run(job)
        assert code == 0, error
        assert job.record()["starts"][-1]["fromStep"] == 2
        return caplog.text

    return resume


@pytest.mark.slow
@pytest.mark.parametrize(("name", "has_cache"), [("think-block", True), ("held-out", True), ("held-out", False)])
def test_a_run_whose_data_is_now_read_differently_goes_on_with_its_own_examples(chats, resume, name, has_cache):
    job = TinyJob(chats / f"{name}.yaml")
    if not has_cache:
        shutil.rmtree(job.output / ".work")

    assert "continues with its original examples" in resume(job)
    curve = json.loads((chats / f"{name}-curve.json").read_text())
    stored_metrics = [{key: line[key] for key in line.keys() - LATER_METRICS} for line in job.curve()]
    assert stored_metrics == [pytest.approx(line, rel=1e-4) for line in curve]


@pytest.mark.slow
@pytest.mark.parametrize("has_cache", [True, False])
def test_a_run_whose_data_is_now_refused_goes_on_with_its_own_examples(chats, resume, has_cache):
    job = TinyJob(chats / "lenient.yaml")
    if not has_cache:
        shutil.rmtree(job.output / ".work")
    anew = load_manifest(job.variant("anew").manifest).spec
    stored = load_manifest(job.manifest).spec

    assert "ignore: [notes, longRows]" in prepare_stage(Assignment(name="anew", spec=anew)).failure.message
    assert "continues with its original examples" in resume(job)
    curve = json.loads((chats / "lenient-curve.json").read_text())
    assert job.curve() == [pytest.approx(line, rel=1e-4) for line in curve]
    assert prepare_stage(Assignment(name="lenient", spec=stored)).result == "exported"
    assert "1 of 12 rows was dropped" in (job.output / "model/README.md").read_text()


@pytest.mark.slow
def test_without_its_cache_such_a_run_goes_on_with_the_new_examples(chats, resume):
    job = TinyJob(chats / "think-block.yaml")
    shutil.rmtree(job.output / ".work")

    assert "its remaining steps train on the new ones" in resume(job)
    curve = json.loads((chats / "think-block-curve.json").read_text())
    assert job.curve()[:2] == curve[:2]
    assert [line["trainedTokens"] for line in job.curve()[2:]] == [
        line["trainedTokens"] + 2 * len("</think>") for line in curve[2:]
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["think-block", "held-out"])
def test_edited_data_is_still_another_runs(chats, run, name):
    rows = chats / "data/training.jsonl"
    rows.write_text(rows.read_text().replace("It is", "It was"))
    error = run(TinyJob(chats / f"{name}.yaml")).err

    assert "OutputConflict" in error
    assert "on other data" in error
