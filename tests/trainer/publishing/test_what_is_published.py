"""Which results and addresses are refused, and what a real run publishes."""

import json
import shutil

import pytest
from pydantic import ValidationError

from finetune_api.images import parse_image
from finetune_trainer.launch import stages
from finetune_trainer.publishing.result import open_result
from finetune_trainer.publishing.targets import publish
from support.commands import finetune
from support.data import jsonl
from support.hub import TOKEN, hub  # noqa: F401
from support.models import save_tiny_model
from support.placement import gpu_nodes
from support.records import job_spec
from support.results import finished_output, in_image, model_files, refusal
from support.runs import Killed, TinyJob, kill_at

MARKER = "zebra-4711"
DIGEST = "sha256:" + "0" * 64


def push(output, target, overwrite=False):
    return publish(output, target, overwrite=overwrite, if_worse=True)


def files_under(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"publish": ["s3://bucket/model"]}, "or hf://owner/name"),
        ({"publish": ["oci://a.example/model"]}, "repository:tag"),
        ({"publish": ["oci://a.example/Model:v1"]}, "lower-case"),
        ({"publish": [f"oci://a.example/model:v1@{DIGEST}"]}, "no digest"),
        ({"publish": ["hf://owner/name/folder"]}, "hf://owner/name"),
        ({"publish": ["hf://owner/name\n"]}, "hf://owner/name"),
        ({"publish": ["hf://a/b", "hf://a/b"]}, "twice"),
        ({"publish": ["oci://me:secret@a.example/model:v1"]}, "must not hold credentials"),
        ({"publish": ["oci://me:se/cret@a.example/model:v1"]}, "must not hold credentials"),
        ({"publish": ["hf://a/b"], "training": {"maxSteps": 0}}, "exports no model"),
        ({"model": {"uri": "oci://me:secret@a.example/model:v1"}}, "must not hold credentials"),
        ({"model": {"uri": "oci://a.example/model"}}, "repository:tag"),
        ({"model": {"uri": "oci://a.example/model:v1", "revision": "v2"}}, "remove revision"),
    ],
)
def test_a_bad_address_is_refused_without_showing_a_password(sections, words):
    others = {name: section for name, section in sections.items() if name != "publish"}

    with pytest.raises(ValidationError) as raised:
        job_spec(output={"uri": "out", "publish": sections.get("publish")}, **others)

    (problem,) = raised.value.errors()
    assert words in problem["msg"]
    assert "cret@" not in problem["msg"]


def test_only_loopback_addresses_count_as_loopback():
    hosts = ("localhost", "127.0.0.2:5000", "[::1]:5000", "[::1]", "localhost.example", "127.0.0.1.example", "10.0.0.1")

    assert [parse_image(f"oci://{host}/a:b").is_on_loopback for host in hosts] == [True] * 4 + [False] * 3


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"export": None, "final": None}, "PublishFailed: the run in"),
        ({"export": {}, "total_steps": 0}, "only an evaluation"),
        ({"loss_after": 3.0}, "WorseThanBase: The result is worse than its base"),
    ],
)
def test_a_result_that_is_not_fit_is_refused(tmp_path, fields, words):
    assert words in refusal(open_result, finished_output(tmp_path, **fields), if_worse=False)


@pytest.mark.parametrize(
    ("base", "image", "is_refused"),
    [
        ("owner/base", "trainer", False),
        ("pvc://models/base", "trainer", False),
        ("/mnt/base", None, False),
        ("/mnt/base", "trainer", True),
        (f"s3://bucket/output/base/{'a' * 32}", None, True),
    ],
)
def test_an_adapter_is_published_alone_only_if_its_base_has_an_address(tmp_path, base, image, is_refused):
    files = {"adapter_config.json": json.dumps({"base_model_name_or_path": base}).encode()}
    output = finished_output(tmp_path, files, plan={"image": image})

    if is_refused:
        assert "set spec.output.merged" in refusal(open_result, output, if_worse=False)
    else:
        assert [file.name for file in open_result(output, if_worse=False).files] == list(files)


@pytest.mark.parametrize("target", ["predictions.jsonl", "../private.txt"])
def test_no_link_out_of_the_models_folder_is_followed(tmp_path, target):
    output = finished_output(tmp_path / "output")
    (output / target).write_text(MARKER)
    (output / "model/README.md").unlink()
    (output / "model/README.md").symlink_to(output / target)

    assert "is a link that leads out" in refusal(open_result, output, if_worse=False)


def test_only_the_card_may_differ_from_what_was_exported(registry, tmp_path):
    output, target = finished_output(tmp_path / "output"), f"{registry.new_repository()}:v1"
    (output / "model/README.md").write_bytes(b"Edited")
    push(output, target)

    for change in (lambda file: file.write_bytes(b"[]"), lambda file: file.unlink()):
        change(output / "model/config.json")
        assert "config.json is missing or has changed" in refusal(push, output, target, overwrite=True)
    assert registry.files(target) == in_image(model_files() | {"README.md": b"Edited"})


@pytest.mark.slow
def test_no_text_of_a_row_is_published(registry, hub, tmp_path, monkeypatch):  # noqa: F811
    """The graded held-out rows, the sampled answers and the warning about a row all quote the marker."""
    TinyJob.create(tmp_path)
    turns = [[("system", MARKER), ("user", f"{MARKER} {index}?"), ("assistant", MARKER)] for index in range(8)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    (tmp_path / "rows.jsonl").write_text(jsonl([*rows, rows[0]]))
    spec = {
        "model": {"uri": "base"},
        "dataset": {"uri": "rows.jsonl", "evalFraction": 0.3},
        "lora": {},
        "graders": [{"builtin": "contains"}],
        "generation": {"maxNewTokens": 2},
        "training": {"objective": "grpo", "maxSteps": 1, "batchSize": 2, "reinforcement": {"groupSize": 2}},
        "output": {"uri": "output", "merged": True},
    }
    job, target = TinyJob.write(tmp_path, "marked", spec), f"{registry.new_repository()}:v1"
    job.train()
    monkeypatch.setenv("HF_TOKEN", TOKEN)

    push(job.output, target)
    push(job.output, "hf://owner/tuned")

    kept = files_under(job.output)
    assert {name for name in kept if MARKER.encode() in kept[name]} >= {
        "run.json",
        "predictions.jsonl",
        "samples.jsonl",
    }
    assert registry.files(target) == in_image(files_under(job.output / "merged"))
    manifest = registry.manifest(target)
    blobs = [registry.blob_file(blob["digest"]).read_bytes() for blob in (manifest["config"], *manifest["layers"])]
    sent = [*blobs, *hub.files("owner/tuned").values(), json.dumps([manifest, hub.commits]).encode()]
    adapter = files_under(job.output / "model").values()  # This is what the same run would send without merged/.
    assert not any(MARKER.encode() in content for content in (*sent, *adapter))


@pytest.mark.slow
def test_jobs_train_from_a_published_model_and_adapter_and_keep_their_digest(registry, tmp_path, monkeypatch):
    """The jobs run as a cluster's do, so each has only its own output to keep a download in."""
    first, repository = TinyJob.create(tmp_path, training={"maxSteps": 2}), registry.new_repository()
    base = push(finished_output(tmp_path / "first", files_under(first.base)), f"{repository}:base")
    local = first.variant("local", lora={}, checkpoint={"everySteps": 1})
    pulled = local.variant("pulled", model={"uri": base.uri})
    planned = pulled.planned(owner="uid")
    attempt = planned.model_copy(update={"spec": planned.spec.model_copy(update={"registry_secret": "login"})})
    local.train()
    with pytest.raises(Killed):
        pulled.train(before=kill_at(2), owner="uid")

    other = files_under(first.base) | files_under(save_tiny_model(tmp_path / "other", initializer_range=0.5))
    push(finished_output(tmp_path / "second", other), base.uri, overwrite=True)
    with monkeypatch.context() as logged_out:
        logged_out.setenv("DOCKER_CONFIG", str(tmp_path))
        shutil.move(pulled.output / ".work/models", tmp_path / "moved")
        assert "trainer pods do not get spec.registrySecret" in stages.train_stage(attempt, 0).failure.message
        shutil.rmtree(pulled.output / ".work/models")
        shutil.move(tmp_path / "moved", pulled.output / ".work/models")
        pulled.train(owner="uid")
    assert pulled.curve() == local.curve()
    assert pulled.record()["modelCommit"] == base.digest

    adapter = push(pulled.output, f"{repository}:adapter")
    shutil.rmtree(pulled.output)
    continued = local.variant("continued", model={"uri": f"{repository}@{adapter.digest}"})
    expected = local.variant("expected", model={"uri": str(local.output)})
    continued.train(owner="uid")
    expected.train()
    assert continued.curve() == expected.curve() != local.curve()
    assert continued.record()["parent"]["commit"] == adapter.digest
    (tmp_path / "nodes.json").write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": gpu_nodes("H100")}))
    for command in (["check"], ["plan", "--nodes", tmp_path / "nodes.json"]):
        done = finetune(*command, "-f", continued.manifest)
        assert done.code == 0, done.err


def test_a_job_whose_adapter_could_not_be_published_is_refused_before_training(tmp_path):
    job = TinyJob.create(tmp_path, lora={}, output={"publish": ["hf://owner/tuned"]})

    assert "a path that only the job's pods have" in refusal(job.planned, owner="uid")
