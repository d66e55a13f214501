"""A second run under the same name: --new-output, --replace, and whose result a job's name stands for."""

import io
import json
import logging
import shutil
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import yaml

from finetune_api.assignment import Assignment
from finetune_api.labels import FILE_ACCESS
from finetune_api.manifest import load_manifest
from finetune_api.outcome import Outcome
from finetune_api.progress import Progress
from finetune_client import Job, client, comparison_pod
from finetune_trainer.launch import stages
from finetune_trainer.output.ownership import acquire_output, heartbeating
from finetune_trainer.preparation.prepare import prepare
from support.commands import finetune
from support.fake_cluster import FakeCluster
from support.runs import TinyJob, contents, write_rows

pytestmark = pytest.mark.slow

ON_CLAIM = {"model": {"uri": "pvc://work/base"}, "dataset": {"uri": "pvc://work/rows.jsonl"}}


@pytest.fixture(autouse=True)
def leave_logging_alone(monkeypatch):
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """`job-output` is a run on rows.jsonl, `mended` one on mended.jsonl, and `next-output` goes on from the first."""
    folder = tmp_path_factory.mktemp("second-run")
    job = TinyJob.create(folder, training={"maxSteps": 2})
    job.train()
    write_rows(folder / "mended.jsonl", 14, seed=1)
    job.variant("mended", dataset={"uri": "mended.jsonl"}, output={"uri": "mended"}).train()
    job.variant("next", model={"uri": "job-output"}).train()
    return folder


@pytest.fixture
def folder(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "work"))
    return tmp_path / "work"


def mend(folder):
    shutil.copy(folder / "mended.jsonl", folder / "rows.jsonl")


def unfinish(output):
    record = json.loads((output / "run.json").read_text())
    (output / "run.json").write_text(json.dumps(record | {"export": None, "final": None}))


@pytest.fixture
def run(folder, monkeypatch):
    """Runs the command up to its first step, and gives the name of the output that it chose."""

    def run(*options):
        monkeypatch.setattr(stages, "train_stage", lambda *_, node_rank: Outcome(result="exported"))
        code, printed, error = finetune("run", "-f", "job.yaml", "--new-output", *options)
        assert code == 0, error
        return next(line for line in printed.splitlines() if line.startswith("Model:")).split("/")[-2]

    return run


def test_changed_data_gets_the_next_output_and_the_same_command_finds_it_again(folder, run):
    before, work = contents(folder / "job-output"), sorted((folder / "job-output/.work").glob("*/[!.]*"))
    assert run() == "job-output"

    mend(folder)
    assert (run(), run()) == ("job-output-2", "job-output-2")
    shutil.copytree(folder / "mended", folder / "job-output-2", dirs_exist_ok=True)
    assert run() == "job-output-2"
    assert run("--set", "training.learningRate=0.1", "--set", "output.uri=job-output/") == "job-output-3"
    assert contents(folder / "job-output") == before
    assert set(work) >= set((folder / "job-output/.work").glob("examples/[!.]*"))


def test_a_changed_model_is_another_run(folder, run):
    shutil.copy(folder / "mended/model/model.safetensors", folder / "base/model.safetensors")
    assert run() == "job-output-2"


def test_a_model_that_was_made_for_the_comparison_does_not_stay_in_another_runs_output(folder, run):
    assert run("--set", "model.uri=mended/checkpoints/step-00000002-attempt-1") == "job-output-2"
    assert not [*folder.glob("job-output/.work/parents/[!.]*"), *folder.glob("job-output/base/*")]


@pytest.mark.parametrize("is_finished", [False, True])
def test_a_run_is_found_again_though_the_first_output_is_gone(folder, run, is_finished):
    mend(folder)
    (folder / "mended").rename(folder / "job-output-3")
    if not is_finished:
        unfinish(folder / "job-output-3")
    assert run() == "job-output-3"
    assert finetune("rm", "job-output", "--yes").code == 0
    assert run() == "job-output-3"


def test_a_users_folder_or_file_a_damaged_output_and_a_busy_one_are_not_free(folder, run):
    (folder / "job-output/run.json").write_text("{")
    (folder / "job-output-2/logs").mkdir(parents=True)
    (folder / "job-output-2/logs/notes.txt").touch()
    (folder / "job-output-6").mkdir()
    (folder / "job-output-6/checkpoints").symlink_to(folder / "mended/checkpoints")
    (folder / "job-output-3").touch()
    other = Assignment(name="other", spec=load_manifest(folder / "job.yaml").spec)
    attempt = acquire_output(TinyJob(folder / "job.yaml").output.with_name("job-output-4"), other)
    with heartbeating(attempt, lambda: False, lambda: None):
        assert run() == "job-output-5"


def test_the_root_of_a_claim_has_no_next_output(folder):
    mend(folder)
    options = "--set", "output.uri=pvc://out", "--mount", "out=job-output"
    code, _, error = finetune("run", "-f", "job.yaml", "--new-output", *options)
    assert (code, "use a subfolder of the claim" in error) == (2, True)


@pytest.fixture
def cluster(folder, monkeypatch):
    """Its job `job` has succeeded, in pvc://work/job-output."""
    cluster = FakeCluster(folder)
    monkeypatch.setattr(client, "ClusterClient", lambda *_: cluster)
    job = TinyJob(folder / "job.yaml").variant("job", **ON_CLAIM, output={"uri": "pvc://work/job-output"})
    job.variant("next", model={"uri": "job://job"}, output={"uri": "pvc://work/next-output"})
    assert submit().code == 0
    succeed(cluster, "job")
    return cluster


def submit(*options, file="job.yaml"):
    return finetune("submit", "-f", file, *options)


def test_submit_refuses_a_malformed_slice(cluster):
    code, _, error = submit("--replace", "--set", "dataset.split=train[:0.5%]")

    assert (code, "spec.dataset.split: 'train[:0.5%]' is not a valid slice" in error) == (2, True)


def succeed(cluster, name):
    output = cluster.folder / cluster.output_of(name).removeprefix("pvc://work/")
    cluster.set_status(
        name, "Succeeded", Progress.model_validate(json.loads((output / "run.json").read_text())["final"])
    )


def on_claim(*arguments):
    return finetune(*arguments, "--mount", "work=.")


@pytest.mark.parametrize(
    ("changed", "source", "words"),
    [
        ("rows.jsonl", "mended.jsonl", "on other data"),
        ("base/model.safetensors", "mended/model/model.safetensors", "on another model"),
        ("rows.jsonl", "job.yaml", "DatasetInvalid"),
    ],
)
def test_replace_deletes_nothing_if_a_file_has_changed(cluster, folder, changed, source, words):
    shutil.copy(folder / source, folder / changed)
    code, _, error = submit("--replace")
    assert (code, "job was not replaced" in error, words in error) == (2, True, True), error
    assert (cluster.jobs["job"]["status"]["phase"], cluster.pods) == ("Succeeded", {})


def test_replace_goes_ahead_on_the_same_files_and_on_an_output_that_was_deleted(cluster, folder):
    assert submit("--replace").out.endswith("/job replaced\n")
    succeed(cluster, "job")
    mend(folder)
    assert on_claim("rm", "job://job", "--yes").code == 0
    assert submit("--replace", "--set", "training.maxSteps=3").out.endswith("/job replaced\n")


def test_replace_looks_its_job_up_once(cluster):
    cluster.get_job, cluster.list_jobs = mock.Mock(wraps=cluster.get_job), mock.Mock(wraps=cluster.list_jobs)

    assert submit("--replace", "--dry-run").code == 0
    assert (cluster.pods_made, cluster.get_job.call_count, cluster.list_jobs.call_count) == (1, 1, 0)


def test_a_pipeline_without_the_right_to_make_pods_can_retry_its_job(cluster):
    cluster.may_make_pods = False
    _, printed, error = submit("--replace")
    assert printed.endswith("/job replaced\n")
    assert ("without checking its output" in error, "could not remove" in error) == (True, False)


def test_only_a_failed_job_is_replaced_if_the_comparison_itself_fails(cluster, folder):
    (folder / "rows.jsonl").unlink()
    code, _, error = submit("--replace")
    assert (code, "delete the job first" in error) == (2, True), error
    cluster.jobs["job"]["status"]["phase"] = "Failed"
    assert submit("--replace").out.endswith("/job replaced\n")


def test_the_comparison_has_the_pods_own_labels_and_spares_an_answer_that_is_unread(cluster):
    for name, age in (("unread", 5), ("abandoned", 600)):
        state = {"terminated": {"finishedAt": (datetime.now(UTC) - timedelta(seconds=age)).isoformat()}}
        status = {"phase": "Succeeded", "containerStatuses": [{"state": state}]}
        cluster.pods[name] = {"metadata": {"name": name, "labels": {FILE_ACCESS: "true"}}, "spec": {}, "status": status}
    labels = "pod.labels={team: a, kueue.x-k8s.io/queue-name: gpus}"

    assert submit("--replace", "--set", labels).code == 0
    assert list(cluster.pods) == ["unread"]
    assert cluster.last_pod["metadata"]["labels"].keys() == {"team", FILE_ACCESS, "sidecar.istio.io/inject"}


@pytest.mark.parametrize(
    ("changed", "source"),
    [("rows.jsonl", "mended.jsonl"), ("base/model.safetensors", "mended/model/model.safetensors")],
)
def test_a_job_that_waits_for_gpus_is_made_anew_once_its_files_have_changed(cluster, folder, changed, source):
    options = "--name", "waiting", "--set", "output.uri=pvc://work/fresh"
    assert submit(*options).code == 0
    job = Job(cluster.jobs["waiting"])
    prepare(Assignment(name=job.name, spec=job.spec, owner=job.uid, claims={"work": str(folder)}))
    cluster.set_status("waiting", "Queued")
    assert submit(*options, "--new-output").out.endswith("/waiting unchanged\n")
    assert submit(*options, "--replace", "--dry-run").out.endswith("replaced (dry run)\n")

    shutil.copy(folder / source, folder / changed)
    assert submit(*options, "--new-output").out.endswith("/waiting replaced\n")
    assert cluster.output_of("waiting") == "pvc://work/fresh"


def test_a_waiting_second_stage_is_made_anew_with_its_first(cluster, folder):
    assert submit(file="next.yaml").code == 0
    shutil.rmtree(folder / "next-output")
    cluster.set_status("next", "Queued", parentUri="pvc://work/job-output")
    (folder / "both.yaml").write_text("---\n".join((folder / name).read_text() for name in ("job.yaml", "next.yaml")))
    mend(folder)
    assert submit("--new-output", file="both.yaml").out.split()[1::2] == ["replaced", "replaced"]


def test_an_adapters_base_is_not_deleted_under_a_third_stage(cluster):
    assert submit("--set", "lora.rank=4", file="next.yaml").code == 0
    succeed(cluster, "next")
    third = "--name", "third", "--set", "model.uri=job://next", "--set", "output.uri=pvc://work/third"
    assert submit(*third).code == 0
    assert "third is Pending and reads its model" in on_claim("rm", "pvc://work/job-output", "--yes").err


def test_run_mend_run_again_compare_and_delete_the_first(cluster, folder):
    mend(folder)
    assert submit("--new-output", "--dry-run").out.endswith("replaced (dry run)\n")
    assert cluster.output_of("job") == "pvc://work/job-output"
    assert submit("--new-output").out.endswith("/job replaced\n")
    assert (cluster.output_of("job"), cluster.pods_made) == ("pvc://work/job-output-2", 2)

    cluster.set_status("job", "Running", Progress.model_validate({"progress": {"step": 1, "totalSteps": 2}}))
    assert submit("--new-output").out.endswith("/job unchanged\n")
    assert "is Running and writes to it" in on_claim("rm", "pvc://work/job-output-2/", "--yes").err
    (folder / "mended").rename(folder / "job-output-2")
    assert "is still training another run" in submit("--new-output", "--set", "training.maxSteps=3").err
    succeed(cluster, "job")

    compared = on_claim("report", "pvc://work/job-output", "job")
    assert (compared.code, "These runs differ in their data" in compared.out) == (0, True)
    assert on_claim("rm", "pvc://work/job-output", "--yes").code == 0
    listed = json.loads(on_claim("ls", "pvc://work", "-o", "json").out)["outputs"]
    assert [output["uri"] for output in listed] == ["pvc://work/job-output-2", "pvc://work/next-output"]

    for option in ("--replace", "--replace", "--new-output"):
        assert submit(option).out.endswith("/job replaced\n")
        assert cluster.output_of("job") == "pvc://work/job-output-2"
        succeed(cluster, "job")


def test_an_output_that_another_job_is_about_to_use_is_not_free(cluster, folder):
    assert submit("--name", "other", "--set", "output.uri=pvc://work/job-output-2").code == 0
    mend(folder)
    job = client.Client().submit("job.yaml", new_output=True)
    assert job.spec.output.uri == "pvc://work/job-output-3"


def test_a_second_stage_moves_only_if_its_first_does(cluster, folder):
    assert submit(file="next.yaml").code == 0
    assert "reads its model from it" in on_claim("rm", "pvc://work/job-output", "--yes").err
    succeed(cluster, "next")
    (folder / "both.yaml").write_text("---\n".join((folder / name).read_text() for name in ("next.yaml", "job.yaml")))

    assert submit("--new-output", "--dry-run", "-o", "json", file="both.yaml").out.count("-output-2") == 0
    shutil.copy(folder / "mended/model/model.safetensors", folder / "base/model.safetensors")
    assert submit("--new-output", file="both.yaml").code == 0
    assert [cluster.output_of(name) for name in ("job", "next")] == [
        "pvc://work/job-output-2",
        "pvc://work/next-output-2",
    ]


READERS = [
    ["report", "job"],
    ["report", "job://job"],
    ["cp", "job://job/model", "copy"],
    ["cp", "job://job/logs/../model", "copy"],
    ["chat", "job"],
    ["export", "job", "--to", "copy"],
    ["rm", "job://job", "--yes"],
]


@pytest.mark.parametrize(
    ("phase", "has_trained", "words"),
    [
        ("Failed", False, "has failed with OutputConflict and has not begun to train"),
        ("Preparing", False, "is Preparing and has not begun to train"),
        ("Failed", True, "is the work of another job"),
    ],
)
def test_an_older_runs_result_is_never_handed_out_as_the_jobs(cluster, folder, monkeypatch, phase, has_trained, words):
    progress = Progress.model_validate({"progress": {"step": 2, "totalSteps": 2}}) if has_trained else None
    cluster.set_status("job", phase, progress, reason="OutputConflict")
    for command in READERS:
        monkeypatch.setattr("sys.stdin", SimpleNamespace(isatty=lambda: False, buffer=io.BytesIO(b"Hello")))
        code, printed, error = on_claim(*command)
        assert (code, printed) == (2, ""), command
        assert words in error or command[0] == "rm" or ".." in command[1]
    assert "It is left out" in on_claim("report", "-l", "any").err
    assert "is used in place of its result" in on_claim("check", "-f", "next.yaml").err
    assert (on_claim("report", "pvc://work/job-output").code, (folder / "copy").exists()) == (0, False)


def test_check_does_not_ask_for_the_head_that_an_unfinished_job_has_yet_to_train(cluster, folder):
    cluster.jobs["job"]["status"]["phase"] = "Running"
    (folder / "labelled.jsonl").write_text('{"text": "Hi", "label": "a"}\n{"text": "Bye", "label": "b"}\n')
    settings = ["training={objective: classification, maxSteps: 0}", "dataset={uri: 'pvc://work/labelled.jsonl'}"]
    code, printed, error = on_claim("check", "-f", "next.yaml", *(f"--set={own}" for own in settings))

    assert (code, "2 labels" in printed, "does not exist yet" in error) == (0, True, True), error


def test_a_failed_jobs_own_steps_are_shown_with_its_failure(cluster, folder):
    unfinish(folder / "job-output")
    cluster.jobs["job"]["status"] |= {"phase": "Failed", "reason": "NonFiniteLoss", "message": "the loss is NaN"}
    code, printed, error = on_claim("report", "job")
    assert (code, "has not finished" in printed) == (0, True)
    assert "job has failed with NonFiniteLoss: the loss is NaN" in error


def test_a_later_run_in_the_same_folder_is_not_the_result_of_a_job_that_had_succeeded(cluster, folder):
    cluster.jobs["job"]["status"]["completionTime"] = "2020-01-01T00:00:00Z"
    assert on_claim("cp", "job://job/model", "copy").code == 0

    shutil.copytree(folder / "mended", folder / "job-output", dirs_exist_ok=True)
    for command in (["report", "job"], ["check", "-f", "next.yaml"]):
        assert "that began after it had ended" in on_claim(*command).err


def test_the_base_of_an_adapter_on_another_claim_is_mounted_for_the_comparison(cluster, folder):
    (folder / "adapter").mkdir()
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "base_model_name_or_path": "pvc://models/absent"}
    (folder / "adapter/adapter_config.json").write_text(json.dumps(config))
    shutil.copy(folder / "base/model.safetensors", folder / "adapter/adapter_model.safetensors")
    manifest = yaml.safe_load((folder / "job.yaml").read_text())
    manifest["spec"]["model"]["uri"] = "pvc://work/adapter"
    (folder / "job.yaml").write_text(yaml.safe_dump(manifest))

    with mock.patch.object(comparison_pod, "namespace_rules", wraps=comparison_pod.namespace_rules) as read_rules:
        error = submit("--replace").err
    assert read_rules.call_count == 1
    assert (cluster.pods_made, "ModelNotFound" in error, "pvc://models/absent" in error) == (2, True, True), error
