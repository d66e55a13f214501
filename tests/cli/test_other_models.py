"""The commands on a job with a teacher or a reward model, and a teacher's part in the identity of a run."""

import json
import logging
import shutil

import pytest
import yaml

from finetune_api.progress import Progress
from finetune_client import client
from finetune_trainer.launch.stages import prepare_stage
from support.commands import finetune
from support.fake_cluster import FakeCluster
from support.models import save_tiny_model
from support.placement import gpu_nodes
from support.reward_models import save_reward_model
from support.runs import TinyJob
from support.tokenizers import CHATML, save_tiny_tokenizer

pytestmark = pytest.mark.slow

DISTILLATION = {"objective": "distillation"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """`job-output` holds an adapter and its merged model, and `student-output` has learned from that adapter."""
    folder = tmp_path_factory.mktemp("teacher")
    training = {"maxSteps": 2, "learningRate": 0.05}
    job = TinyJob.create(folder, training=training, lora={}, output={"merged": True}, dataset={"evalFraction": 0.3})
    job.train()
    job.variant("student", teacher={"uri": "job-output"}, training=DISTILLATION).train()
    return folder


@pytest.fixture
def folder(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "work"))
    return tmp_path / "work"


@pytest.fixture
def cluster(folder, monkeypatch):
    """Its job `job` has succeeded, and student.yaml names that as its teacher."""
    cluster = FakeCluster(folder)
    monkeypatch.setattr(client, "ClusterClient", lambda *_: cluster)
    on_claim = {"model": {"uri": "pvc://work/base"}, "dataset": {"uri": "pvc://work/rows.jsonl"}}
    for name, teacher in (("job", {}), ("student", {"teacher": {"uri": "job://job"}})):
        TinyJob(folder / f"{name}.yaml").variant(
            name, **on_claim, **teacher, output={"uri": f"pvc://work/{name}-output"}
        )
    submit_and_succeed(cluster, "job")
    return cluster


def submit_and_succeed(cluster, name):
    assert finetune("submit", "-f", f"{name}.yaml").code == 0
    final = json.loads((cluster.folder / f"{name}-output/run.json").read_text())["final"]
    cluster.set_status(name, "Succeeded", Progress.model_validate(final))


@pytest.mark.parametrize("teacher", ["merged", "checkpoints/*"])
def test_an_adapter_teaches_as_its_merged_model_does_also_in_a_job_of_no_steps(folder, teacher):
    student, (teacher,) = TinyJob(folder / "student.yaml"), folder.glob(f"job-output/{teacher}")
    evaluation = student.variant("evaluation", teacher={"uri": str(teacher)}, training={"maxSteps": 0})
    evaluation.train()
    assert student.record()["evalLossBefore"] > 0.01
    assert evaluation.record()["evalLossBefore"] == pytest.approx(student.record()["evalLossBefore"], rel=1e-4)


def test_a_run_accepts_its_teacher_at_another_address_and_refuses_another(folder):
    def outcome(teacher):
        return prepare_stage(TinyJob(folder / "student.yaml").variant("student", teacher={"uri": teacher}).planned())

    (folder / "job-output").rename(folder / "moved")
    assert outcome("moved").result == "exported"
    assert "with another model in spec.teacher.uri (its adapter differs)" in outcome("base").failure.message


def test_check_compares_the_tokenizers_and_plan_counts_the_teacher(folder):
    options = "-f", "student.yaml", "--set", "teacher.uri=large"
    save_tiny_tokenizer(save_tiny_model(folder / "large", "gemma2"), chat_template="<s>" + CHATML)
    (folder / "nodes.yaml").write_text(yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": gpu_nodes("T4")}))

    assert "warning: the teacher's chat template differs" in finetune("check", *options).out
    for reading in ((), ("--read-data",)):
        planned = finetune("plan", *options, "--nodes", "nodes.yaml", *reading).out
        assert ("of the frozen teacher" in planned, "softcap in the teacher" in planned) == (True, True)
    save_tiny_tokenizer(folder / "large", extra_tokens=["<x>"])
    code, _, error = finetune("check", *options)
    assert (code, "spec.teacher.uri: the tokenizers differ" in error) == (2, True), error


def test_check_refuses_a_graders_model_that_gives_no_score(folder):
    save_reward_model(folder / "rm")
    assert finetune("check", "-f", "job.yaml", "--set", "graders=[{model: rm}]").code == 0
    code, _, error = finetune("check", "-f", "job.yaml", "--set", "graders=[{model: base}]")
    assert (code, "spec.graders[0].model: it is not a" in error) == (2, True), error


def test_check_reads_a_teacher_that_is_a_job(cluster):
    assert finetune("check", "-f", "student.yaml", "--mount", "work=.").code == 0
    cluster.set_status("job", "Running")
    # The running job may add the same token.
    code, _, error = finetune("check", "-f", "student.yaml", "--mount", "work=.", "--set", "model.specialTokens=[<t>]")
    assert (code, "the model that it starts from is used in place" in error) == (0, True), error


def test_replace_deletes_nothing_if_the_teacher_is_another_or_not_there_yet(cluster):
    submit_and_succeed(cluster, "student")
    replace = "submit", "-f", "student.yaml", "--replace"
    assert finetune(*replace, "--dry-run").code == 0
    assert "another model in spec.teacher.uri" in finetune(*replace, "--set", "teacher.uri=pvc://work/base").err
    cluster.set_status("job", "Running")
    assert "another model in spec.teacher.uri" in finetune(*replace).err
    assert cluster.jobs["student"]["status"]["phase"] == "Succeeded"


def test_an_output_that_teaches_an_unfinished_job_is_not_removed(cluster, folder):
    assert finetune("submit", "-f", "student.yaml").code == 0
    code, _, error = finetune("rm", "job://job", "--yes", "--mount", "work=.")
    assert (code, "the job student is Pending and reads its teacher from it" in error) == (2, True), error
    assert (folder / "job-output/model").exists()


def test_a_sweep_gives_each_job_the_reward_model_of_its_own_chain(cluster, folder):
    job = yaml.safe_load((folder / "job.yaml").read_text())
    stages = {"rm": {"training": {"objective": "reward"}}, "graded": {"graders": [{"model": "job://rm"}]}}
    documents = [
        job | {"metadata": {"name": name}, "spec": job["spec"] | own | {"output": {"uri": f"pvc://work/{name}"}}}
        for name, own in stages.items()
    ]
    (folder / "chain.yaml").write_text(yaml.safe_dump_all(documents))
    assert finetune("submit", "-f", "chain.yaml", "--sweep", "training.seed=1,2").code == 0
    assert cluster.jobs["graded-2"]["spec"]["graders"] == [{"model": "job://rm-2"}]
