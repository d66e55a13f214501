"""The manual's round of experiments, from its own commands, on a tiny model and as a user with only the edit role."""

import json
import os
import re
import shutil
import signal
import subprocess

import pytest
import yaml

from finetune_api import labels
from finetune_client import Client, ClusterError, JobFailed
from support.cluster import REPO, wait_for
from support.workspace import ONE_THREAD

pytestmark = pytest.mark.e2e

MANUAL = (REPO / "docs/experiments.md").read_text(encoding="utf-8")
INTENTS = {"Where is my parcel?": "delivery", "My brakes squeak.": "repair"}


@pytest.fixture
def kubeconfig(workspace, tmp_path):
    return workspace.kubeconfig("edit", tmp_path)


@pytest.fixture
def shell(kubeconfig, tmp_path):
    def run(commands):
        environment = os.environ | {"KUBECONFIG": str(kubeconfig), "TMPDIR": str(tmp_path)}
        done = subprocess.run(
            ["bash", "-ec", commands], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture
def manifest(workspace, tiny_model, tmp_path):
    """The example, with a tiny model that lies on a claim of its own."""
    from support.tokenizers import save_tiny_tokenizer

    workspace.add_folder("chat-model", save_tiny_tokenizer(shutil.copytree(tiny_model, tmp_path / "chat-model")))
    workspace.add_claim("models")
    rows = [f'"{text} ({number})",{intent}\n' for number in range(160) for text, intent in INTENTS.items()]
    (tmp_path / "tickets.csv").write_text("".join(["text,category\n", *rows]))
    job = yaml.safe_load((REPO / "examples/intents.yaml").read_text())
    pod = {"env": [*workspace.slow_down()["env"], ONE_THREAD]}
    job["spec"] |= {"model": {"uri": "pvc://models/chat-model"}, "resources": {"gpus": 0}, "pod": pod}
    (tmp_path / "intents.yaml").write_text(yaml.safe_dump(job))
    return tmp_path / "intents.yaml"


def file_pods(workspace):
    return workspace.list("pods", "-l", labels.FILE_ACCESS)


@pytest.mark.usefixtures("manifest")
def test_the_round_of_experiments(workspace, shell, tmp_path):
    start, compare, chain, try_out, mend_and_run_again = re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL)

    assert "256 (0 truncated), and 64 held out" in shell(start)
    for name in ("intents-1e-4", "intents-1e-3"):
        workspace.wait(name, lambda status: status.get("progress", {}).get("step"), "a first step")
    assert shell(compare).splitlines()[1].split() == ["training.learningRate", "0.001", "0.0001"]
    stopped = workspace.wait_phase("intents-1e-4", "Succeeded")["progress"]
    assert (stopped["endedBy"], stopped["step"] < stopped["totalSteps"]) == ("stop", True)

    workspace.speed_up()
    assert shell(chain).count("The held-out loss") >= 3
    first, second = (workspace.status(name) for name in ("intents-1e-3", "second"))
    assert second["progress"]["evalLossBefore"] == pytest.approx(first["progress"]["evalLoss"], rel=1e-4)
    assert second["baseClaims"] == ["models"]

    copied, _, answer = shell(try_out).partition("tuned/tokenizer_config.json\n")
    assert ("tuned/adapter_model.safetensors" in copied, answer.strip() != "") == (True, True)
    weights = "adapter_model.safetensors"
    assert (tmp_path / "tuned" / weights).read_bytes() == (workspace.path / "second/model" / weights).read_bytes()

    workspace.kubectl("delete", "pods", "-l", f"{labels.JOB_NAME}=second")
    logs = shell("kubectl finetune logs second")
    assert [json.loads(line)["step"] for line in logs.splitlines() if '"step":' in line] == list(range(1, 17))
    shell("finetune export second --to job://second/again")
    assert (workspace.path / "second/again/adapter_config.json").exists()

    first_output, second_output = (workspace.path / "intents" / name for name in ("intents-1e-3", "intents-1e-3-2"))
    first_data = json.loads((first_output / "run.json").read_text())["dataHash"]
    mend, submit, rest = re.split(r"^(kubectl finetune submit .*\n)", mend_and_run_again, flags=re.MULTILINE)
    shell(mend)
    refusal = shell(f"! {submit.replace('--new-output --watch', '--replace').strip()} 2>&1")
    assert ("was not replaced" in refusal, "on other data" in refusal) == (True, True), refusal
    assert workspace.status("intents-1e-3")["completionTime"] == first["completionTime"]

    assert "intents-1e-3 replaced" in shell(submit)
    assert workspace.status("intents-1e-3")["modelUri"] == "pvc://work/intents/intents-1e-3-2/model"
    assert json.loads((second_output / "run.json").read_text())["dataHash"] != first_data
    compared, _, listed = shell(rest).partition("Deleted ")
    assert ("These runs differ in their data" in compared, "To keep" in compared) == (True, False), compared
    outputs = [line.split()[0] for line in listed.splitlines()[2:]]
    assert outputs == ["pvc://work/intents/intents-1e-3-2", "pvc://work/intents/intents-1e-4"]
    assert all(f" system:serviceaccount:{workspace.namespace}:edit " in line for line in listed.splitlines()[2:])
    assert not first_output.exists()
    assert file_pods(workspace) == []


def test_a_copy_that_is_ended_removes_its_pod_and_leaves_no_file(workspace, kubeconfig, tmp_path):
    with (tmp_path / "large").open("wb") as sparse:
        sparse.truncate(2**34)
    command = ["finetune", "cp", tmp_path / "large", "pvc://work/in/large", "--kubeconfig", kubeconfig]
    with subprocess.Popen(command) as copying:
        try:
            wait_for(lambda: list(workspace.path.glob("in/.*.partial")), "the copy to begin")
        finally:
            copying.send_signal(signal.SIGTERM)

    assert (copying.returncode, file_pods(workspace), list(workspace.path.glob("in/*"))) == (143, [], [])


def test_the_client_raises_for_a_job_that_fails_and_for_the_job_after_it(workspace, kubeconfig, manifest):
    client = Client(kubeconfig=kubeconfig)
    client.submit(manifest, {"model.uri": "job://intents", "output.uri": "pvc://work/next"}, name="next")
    with pytest.raises(TimeoutError, match="next is still Pending"):
        client.wait("next", timeout=0)
    assert client.submit(yaml.safe_load(manifest.read_text())).spec.lora.rank == 16

    for name, reason in (("intents", "DatasetNotFound"), ("next", "ParentFailed")):
        with pytest.raises(JobFailed) as failed:
            client.wait(name)
        assert failed.value.reason == reason
    assert any("tickets.csv" in line for line in client.logs("intents"))
    client.delete("next")
    with pytest.raises(ClusterError, match="not found"):
        client.get("next")
