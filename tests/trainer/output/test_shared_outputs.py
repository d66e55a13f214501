"""Someone else's output is data: nothing in it runs, names a path outside it, or leads there through a link."""

import base64
import hashlib
import json
import pickle
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from upath import UPath

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.manifest import load_manifest
from finetune_trainer.base.storage.entries import listed_hashes, local_copy
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_files import WEIGHT_INDEX, weight_files
from finetune_trainer.data.tokenizer import load_tokenizer
from finetune_trainer.launch.stages import prepare_stage
from finetune_trainer.model.architecture import find_architecture
from finetune_trainer.model.heads.head import CAUSAL_LM
from finetune_trainer.output.foreign_files import publish_report
from finetune_trainer.output.ownership import acquire_output
from finetune_trainer.output.record import read_record
from support.commands import finetune
from support.crafted import WritesMarker
from support.records import run_record, step_metrics, write_run

CHECKPOINT = "checkpoints/step-00000002-attempt-1"


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parent / "format_1_chats", tmp_path / "stored")


@pytest.fixture
def output(stored):
    return stored / "lenient-output"


def export(output, target):
    return finetune("export", output, "--to", target, "--base", output.parent / "base")


def assignment_of(stored):
    return Assignment(name="lenient", spec=load_manifest(stored / "lenient.yaml").spec)


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def vouch_for(folder, name):
    content, files = (folder / name).read_bytes(), json.loads((folder / "manifest.json").read_text())["files"]
    digest = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    edit_json(folder / "manifest.json", files=files | {name: digest})


def test_a_call_in_a_checkpoints_pickle_is_refused_and_does_not_run(output, tmp_path):
    metadata = output / CHECKPOINT / ".metadata"
    metadata.write_bytes(pickle.dumps(WritesMarker(tmp_path / "marker")) + metadata.read_bytes())
    vouch_for(metadata.parent, metadata.name)

    code, _, error = export(output, tmp_path / "model")
    assert (code, "could run code" in error, (tmp_path / "marker").exists()) == (2, True, False)


@pytest.mark.parametrize("name", ["{tmp}/marker", "../../marker", "modeling_own.py", "model.safetensors"])
def test_export_json_can_change_only_settings_inside_the_export(output, tmp_path, name):
    files = {name.format(tmp=tmp_path): base64.b64encode(b"x").decode()}
    edit_json(output / CHECKPOINT / "export.json", changedFiles=files)
    vouch_for(output / CHECKPOINT, "export.json")

    for command in (
        ["export", output, "--to", tmp_path / "model", "--base", output.parent / "base"],
        ["check", "-f", output.parent / "lenient.yaml", "--set", f"model.uri={output / CHECKPOINT}"],
    ):
        assert "export.json is malformed" in finetune(*command).err
    assert [file.name for file in tmp_path.iterdir()] == ["stored"]


def test_a_record_cannot_switch_remote_code_on(stored, output, tmp_path):
    (stored / "base/words.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w')")
    edit_json(stored / "base/tokenizer_config.json", auto_map={"AutoTokenizer": ["words.Words", "words.Words"]})
    spec = json.loads((output / "run.json").read_text())["spec"]
    model = spec["model"] | {"uri": str(stored / "base"), "trustRemoteCode": True}
    edit_json(output / "run.json", spec=spec | {"model": model}, baseUri=model["uri"])

    assert finetune("export", output, "--to", tmp_path / "model").code == 0
    checked = finetune("check", "-f", stored / "lenient.yaml", "--set", f"model.uri={output / CHECKPOINT}")
    assert "ModelNotFound" not in checked.err
    assert not (tmp_path / "marker").exists()


def test_a_manifest_that_names_a_file_elsewhere_is_refused(output, tmp_path):
    vouch_for(output / CHECKPOINT, "../../run.json")
    assert "'../../run.json' is not a path inside its folder" in export(output, tmp_path / "model").err


@pytest.mark.parametrize(
    "change",
    [
        {"export": {"model/../../file": {"size": 0, "sha256": ""}}},
        {"modelFiles": {"/file": {"stamp": "", "sha256": None}}},
        {"modelCommit": "../../.."},
        {"parent": {"uri": "base", "kept": "../.."}},
    ],
)
def test_a_record_that_names_a_path_elsewhere_is_refused(output, change):
    edit_json(output / "run.json", **change)
    with pytest.raises(JobError, match="is not a path inside its folder"):
        read_record(UPath(output))


@pytest.mark.parametrize(
    "name", ["checkpoints", f"{CHECKPOINT}/metrics.jsonl", ".attempts/2.heartbeat", ".work", "logs"]
)
def test_an_output_with_a_link_that_leads_out_is_neither_resumed_nor_read(stored, output, tmp_path, name):
    link, elsewhere = output / name, tmp_path / "elsewhere"
    link.parent.mkdir(exist_ok=True)
    link.rename(elsewhere) if link.exists() else elsewhere.touch()
    link.symlink_to(elsewhere)

    problem = f"{name!r} in {output} is a link that leads out"
    assert problem in prepare_stage(assignment_of(stored)).failure.message
    assert problem in export(output, tmp_path / "model").err


def test_an_export_that_was_killed_does_not_block_the_next(output, tmp_path):
    (output / "my-data").symlink_to(tmp_path)  # A user's own link is not the trainer's concern.
    (output / "wandb/offline-run/logs").mkdir(parents=True)
    (output / "wandb/offline-run/logs/debug-core.log").symlink_to(tmp_path / "cache")
    target = tmp_path / "model"
    for name in (".finetune-killed", ".finetune-running"):
        (target / name / "model").mkdir(parents=True)
    with FileLock(target / ".finetune-running/lock"):
        assert export(output, target).code == 0
    assert [file.name for file in target.glob(".*")] == [".finetune-running"]
    whole = {file.name: file.read_bytes() for file in target.glob("[!.]*")}

    assert "is not empty" in export(output, target).err
    (config,) = (file for file in target.iterdir() if file.name in ("config.json", "adapter_config.json"))
    config.unlink()  # It arrives last.
    assert export(output, target).code == 0
    assert {file.name: file.read_bytes() for file in target.iterdir()} == whole

    config.unlink()
    (target / "README.md").write_text("mine")
    assert "is not empty" in export(output, target).err
    assert (target / "README.md").read_text() == "mine"


def test_a_users_files_under_the_trainers_names_are_kept(stored, tmp_path):
    names = ["report.html", "prompts.npz", "reference.npz", "logs/attempt-1-node-0-part-0001.jsonl", "model"]
    (tmp_path / "new/logs").mkdir(parents=True)
    for name in names:
        (tmp_path / "new" / name).write_text(name)

    attempt = acquire_output(UPath(tmp_path / "new"), assignment_of(stored))
    (tmp_path / "new/report.html").write_text("later")
    publish_report(attempt, b"page")

    kept = tmp_path / "new/replaced/attempt-1"
    assert [(kept / name).read_text() for name in [*names, "report.html~"]] == [*names, "later"]


def test_a_report_replaces_only_a_report(tmp_path):
    write_run(tmp_path / "out", run_record(), [step_metrics(1)])
    (tmp_path / "rows.jsonl").write_text("{}\n")

    assert "is not a report" in finetune("report", tmp_path / "out", "--html", tmp_path / "rows.jsonl").err
    assert (tmp_path / "rows.jsonl").read_text() == "{}\n"
    assert [finetune("report", tmp_path / "out", "--html", tmp_path / "page.html").code for _ in range(2)] == [0, 0]


def test_a_models_settings_choose_no_kernel_from_the_hub(stored):
    edit_json(stored / "base/config.json", attn_implementation="owner/kernel", experts_implementation="sonicmoe")
    config = find_architecture(stored / "base", CAUSAL_LM, trust_remote_code=False).config
    assert (config._attn_implementation, config._experts_implementation) == (None, None)


def test_a_models_settings_name_no_file_outside_it(stored, tmp_path):
    base, outside = stored / "base", str(tmp_path / "tokenizer.1.0.json")
    shutil.copy(base / "tokenizer.json", outside)
    edit_json(base / "tokenizer_config.json", merges_file=outside, gguf_file=outside, vocab=outside)
    assert outside not in load_tokenizer(base, trust_code=False).init_kwargs.values()

    edit_json(base / "tokenizer_config.json", fast_tokenizer_files=[outside])
    edit_json(base / "config.json", configuration_files=["config./../../1.json"])
    (base / WEIGHT_INDEX).write_text(json.dumps({"weight_map": {"weight": "../model.safetensors"}}))
    for read in (
        lambda: load_tokenizer(base, trust_code=False),
        lambda: ModelConfig(UPath(base)),
        lambda: weight_files([WEIGHT_INDEX, "../model.safetensors"], UPath(base).joinpath),
    ):
        with pytest.raises(JobError, match="inside the model's folder"):
            read()


def test_a_cache_entry_names_no_file_outside_it(tmp_path, monkeypatch):
    (tmp_path / ".complete").write_text('{"../file": "hash"}')
    with pytest.raises(ValueError, match="not a path inside"):
        listed_hashes(tmp_path)

    entry = UPath("s3://bucket/entry", anon=True)
    listing = {"bucket/entry/../file": {"ETag": "1"}}
    monkeypatch.setattr(entry.fs, "find", lambda *_, **__: listing)
    monkeypatch.setattr(entry.fs, "get_file", lambda *_: pytest.fail("it was downloaded"))
    with pytest.raises(JobError, match="not a path inside"):
        local_copy(entry)
