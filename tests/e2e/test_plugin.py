"""`kubectl finetune` against the real operator."""

import json
import subprocess

import pytest

from finetune_api.labels import SUBMITTER_ANNOTATION
from support.cluster import setting, wait_for
from support.commands import finetune
from support.placement import LABELS

pytestmark = pytest.mark.e2e


@pytest.fixture
def connection(cluster, workspace):
    return "--kubeconfig", cluster.kubeconfig, "-n", workspace.namespace


def write_manifest(workspace, name, **sections):
    spec = {
        "model": {"uri": "pvc://work/model"},
        "dataset": {"uri": "pvc://work/rows.jsonl"},
        "output": {"uri": f"pvc://work/{name}"},
        "training": {"maxSteps": 4, "batchSize": 8},
        "resources": {"gpus": 0},
    }
    job = {"apiVersion": "finetune.dev/v1alpha1", "kind": "FineTuneJob", "metadata": {"name": name}}
    path = workspace.path / f"{name}.json"
    path.write_text(json.dumps(job | {"spec": spec | sections}))
    return path


def test_a_job_is_submitted_resumed_watched_and_read(cluster, workspace, connection, tmp_path):
    manifest = write_manifest(workspace, "tuned", suspend=True)
    assert finetune("submit", "-f", manifest, "--dry-run", *connection).out.endswith("created (dry run)\n")
    as_plugin = cluster.kubectl("finetune", "submit", "-f", manifest, "-n", workspace.namespace)
    assert as_plugin.stdout == "finetunejob.finetune.dev/tuned created\n"
    assert finetune("submit", "-f", manifest, *connection).out.endswith("unchanged\n")
    admin = cluster.kubectl("auth", "whoami", "-o", "jsonpath={.status.userInfo.username}").stdout
    assert workspace.wait_phase("tuned", "Suspended")["submitter"] == admin

    # Someone else may apply the manifest again, but a copy of the job cannot keep the first submitter's name.
    as_editor = "--kubeconfig", workspace.kubeconfig("edit", tmp_path)
    assert finetune("submit", "-f", manifest, *as_editor).out.endswith("unchanged\n")
    workspace.kubectl("apply", "-f", manifest, *as_editor)
    copy = tmp_path / "copy.json"
    copied = {"name": "copy", "annotations": {SUBMITTER_ANNOTATION: admin}}
    copy.write_text(json.dumps(json.loads(manifest.read_text()) | {"metadata": copied}))
    assert "must be your own user name" in workspace.kubectl("apply", "-f", copy, *as_editor, check=False).stderr
    copy.write_text(workspace.kubectl("get", "ftj", "tuned", "-o", "json").stdout)
    created = json.loads(finetune("submit", "-f", copy, "--name=copy", "--dry-run", "-o", "json", *as_editor).out)
    assert created["metadata"]["annotations"][SUBMITTER_ANNOTATION].endswith(":edit")

    assert "It is Suspended" in finetune("logs", "tuned", *connection).err
    assert finetune("suspend", "tuned", *connection).out.endswith("unchanged\n")
    completions = cluster.kubectl("__complete", "finetune", "watch", "-n", workspace.namespace, "tu")
    assert completions.stdout.split()[0] == "tuned"

    assert finetune("resume", "ftj/tuned", *connection).out.endswith("resumed\n")
    watched = finetune("watch", "tuned", *connection)
    assert watched.code == 0
    for shown in ("Event ", "Succeeded  step 4/4  loss ", "pvc://work/tuned/model"):
        assert shown in watched.out
    assert "\x1b" not in watched.out
    assert json.loads((workspace.path / "tuned/run.json").read_text())["submitter"] == admin

    (pod,) = workspace.trainer_pods()
    assert finetune("logs", "tuned", *connection).out == workspace.kubectl("logs", pod["metadata"]["name"]).stdout != ""
    assert "the last rank is 0" in finetune("logs", "tuned", "--rank", 1, *connection).err
    assert "which is final" in finetune("suspend", "tuned", *connection).err

    changed = finetune("submit", "-f", write_manifest(workspace, "tuned", training={"epochs": 2}), *connection)
    assert changed.code == 2
    assert "training" in changed.err
    kept = finetune("submit", "-f", workspace.path / "tuned.json", "--replace", *connection)
    assert (kept.code, "set model.uri to pvc://work/tuned" in kept.err) == (2, True)
    assert workspace.status("tuned")["phase"] == "Succeeded"


def test_the_exit_code_follows_a_job_that_fails(workspace, connection):
    manifest = write_manifest(workspace, "lost", dataset={"uri": "pvc://work/absent.jsonl"})
    result = finetune("submit", "-f", manifest, "--watch", "-o", "json", *connection)
    assert (result.code, json.loads(result.out)["status"]["phase"]) == (2, "Failed")
    assert "error: DatasetNotFound: spec.dataset.uri" in result.err
    assert "absent.jsonl" in finetune("logs", "lost", *connection).out


def test_a_failed_job_is_replaced_only_on_request_and_its_log_is_followed_from_pod_to_pod(workspace, connection):
    manifest = write_manifest(workspace, "again", dataset={"uri": "pvc://work/absent.jsonl"})
    assert finetune("submit", "-f", manifest, "--watch", *connection).code == 2
    assert "has already failed; pass --replace" in finetune("submit", "-f", manifest, *connection).err

    job = json.loads(write_manifest(workspace, "again").read_text())
    manifest.write_text(json.dumps(job | {"metadata": {"name": "again", "labels": {"no spaces": "x"}}}))
    assert finetune("submit", "-f", manifest, "--replace", *connection).code == 2
    manifest.write_text(json.dumps(job))
    assert finetune("submit", "-f", manifest, "--replace", "--dry-run", *connection).out.endswith("(dry run)\n")
    assert workspace.status("again")["reason"] == "DatasetNotFound"

    assert finetune("submit", "-f", manifest, "--replace", *connection).out.endswith("/again replaced\n")
    followed = finetune("logs", "again", "-f", *connection)
    assert (followed.code, workspace.status("again")["phase"]) == (0, "Succeeded")
    assert [json.loads(line)["step"] for line in followed.out.splitlines() if '"step":' in line] == [1, 2, 3, 4]
    assert finetune("logs", "again", "--tail", 1, *connection).out.splitlines() == followed.out.splitlines()[-1:]

    (pod,) = workspace.trainer_pods()
    record = json.loads((workspace.path / "again/run.json").read_text())
    assert record["imageId"] == pod["status"]["containerStatuses"][0]["imageID"]
    assert record["peakMemoryBytes"] > 100 * 2**20  # torch alone takes more


def test_generate_name_makes_a_new_job_each_time_and_other_objects_are_applied(workspace, connection):
    manifest = write_manifest(workspace, "sweep", suspend=True)
    job = json.loads(manifest.read_text()) | {"metadata": {"generateName": "sweep-"}}
    rows = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "rows"}, "data": {"a": "b"}}
    manifest.write_text(f"{json.dumps(rows)}\n---\n{json.dumps(job)}")
    results = [finetune("submit", "-f", manifest, "-o", "json", *connection) for _ in range(2)]
    names = {json.loads(result.out)["metadata"]["name"] for result in results}
    assert [name[:6] for name in names] == ["sweep-"] * 2
    assert json.loads(workspace.kubectl("get", "configmap", "rows", "-o", "json").stdout)["data"] == {"a": "b"}


def test_a_file_of_jobs_is_checked_as_a_whole_and_a_pending_job_is_mended(workspace, connection, tmp_path):
    def submit(*jobs, flags=()):
        (tmp_path / "jobs.yaml").write_text("\n---\n".join(job.read_text() for job in jobs))
        return finetune("submit", "-f", tmp_path / "jobs.yaml", *flags, *connection)

    (tmp_path / "train.csv").write_text("text\na\n")
    second = write_manifest(workspace, "second", model={"uri": "job://first"})
    for path in ("./train.csv", str(tmp_path / "train.csv")):
        refused = submit(second, write_manifest(workspace, "first", dataset={"uri": path}))
        assert (refused.code, "kubectl finetune cp" in refused.err, workspace.list("ftj")) == (2, True, [])

    assert submit(second, write_manifest(workspace, "first", dataset={"uri": "pvc://wrok/rows.jsonl"})).code == 0
    workspace.wait("first", lambda status: status.get("reason") == "ClaimNotFound", "the missing claim")
    workspace.wait("second", lambda status: status.get("reason") == "WaitingForJob", "the wait for the first")
    mended = write_manifest(workspace, "first", suspend=True)
    assert "Or pass --replace" in submit(second, mended).err
    assert submit(second, mended, flags=["--replace"]).out.split()[1::2] == ["unchanged", "replaced"]


def test_a_waiting_job_can_be_suspended_and_its_deletion_ends_the_watch(workspace, connection):
    workspace.submit("waiting", resources={"gpus": 8})
    output = workspace.path / "watch.txt"
    with output.open("w") as file:
        watcher = subprocess.Popen(["finetune", "watch", "waiting", *connection], stdout=file, stderr=file)

    def shown(text):
        assert watcher.poll() is None, output.read_text()
        return text in output.read_text()

    try:
        wait_for(lambda: shown("Pending  Asked for 8 GPUs"), "the reason for waiting")
        assert finetune("suspend", "waiting", *connection).out.endswith("suspended\n")
        wait_for(lambda: shown("\nSuspended  "), "the watch to show the suspension")
        workspace.kubectl("delete", "ftj", "waiting")
        assert watcher.wait(timeout=120) == 1
    finally:
        watcher.kill()
    assert "waiting was deleted" in output.read_text()
    missing = finetune("watch", "waiting", *connection)
    assert (missing.code, missing.err) == (2, 'error: finetunejobs.finetune.dev "waiting" not found\n')


def test_plan_and_nodes_see_the_cluster_and_the_operators_settings(cluster, workspace, connection):
    def plan(**resources):
        manifest = write_manifest(workspace, "planned", resources=resources)
        return finetune("plan", "-f", manifest, "--mount", f"work={workspace.path}", "-o", "json", *connection)

    assert json.loads(plan(gpus=0).out)["image"] == setting("TRAINER_IMAGE")
    with cluster.gpus(cluster.nodes()[0], LABELS["H100"], {"nvidia.com/gpu": 2}):
        pools = json.loads(finetune("nodes", "-o", "json", *connection).out)["pools"]
        assert [(pool["gpu"], pool["free"]) for pool in pools] == [("H100", 2)]
        assert json.loads(plan(gpus=2).out)["attention"] == "flash_attention_3"
        assert plan(gpus=4).code == 2


def test_a_user_who_may_only_list_nodes_still_gets_an_answer(cluster, workspace, tmp_path):
    name = workspace.namespace
    workspace.kubectl("create", "serviceaccount", "reader")
    cluster.kubectl("create", "clusterrole", name, "--verb=list", "--resource=nodes")
    cluster.kubectl("create", "clusterrolebinding", name, f"--clusterrole={name}", f"--serviceaccount={name}:reader")
    config = json.loads(cluster.kubectl("config", "view", "--flatten", "--minify", "-o", "json").stdout)
    config["users"][0]["user"] = {"token": workspace.kubectl("create", "token", "reader").stdout.strip()}
    limited = {"name": "limited", "context": config["contexts"][0]["context"] | {"namespace": name}}
    (tmp_path / "config").write_text(json.dumps(config | {"contexts": [*config["contexts"], limited]}))
    flags = "--kubeconfig", tmp_path / "config", "--context", "limited"
    try:
        wait_for(lambda: finetune("nodes", *flags).code == 0, "the role to take effect", timeout=60)
        assert "warning: you may not list all pods" in finetune("nodes", *flags).err
        refused = finetune("suspend", "job", *flags)
        assert refused.code == 2
        assert f'in the namespace "{name}"' in refused.err
    finally:
        cluster.kubectl("delete", "clusterrole,clusterrolebinding", name)
