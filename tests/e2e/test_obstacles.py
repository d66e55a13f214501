"""What keeps pods from starting is named on the job, and a queue's edits to the Job are left alone."""

import pytest

from support.cluster import setting, wait_for
from support.kueue import QUEUE_LABEL
from support.workspace import ONE_THREAD

pytestmark = pytest.mark.e2e


def quota(workspace, pods):
    metadata = {"name": "quota", "namespace": workspace.namespace}
    hard = {"pods": pods, "limits.cpu": "64", "limits.memory": "64Gi"}  # A pod without both limits is refused.
    workspace.cluster.apply({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": {"hard": hard}})
    wait_for(lambda: workspace.list("quota")[0]["status"].get("hard") == hard, "the quota to hold")


def test_each_obstacle_has_its_own_reason_and_the_clusters_own_words(workspace):
    secret_volume = {"name": "ca", "secret": {"secretName": "absent"}}
    cases = {
        "image": ("ImagePullFailed", {"image": f"{setting('TRAINER_IMAGE')}-absent"}),
        "variable": ("SecretNotFound", {"envFrom": [{"secretRef": {"name": "absent"}}]}),
        "volume": (
            "SecretNotFound",
            {"volumes": [secret_volume], "volumeMounts": [{"name": "ca", "mountPath": "/ca"}]},
        ),
        "priority": ("AdmissionRefused", {"priorityClassName": "absent"}),
        "mount": ("InvalidSpec", {"volumeMounts": [{"name": "absent", "mountPath": "/data"}]}),
    }
    for name, (_, pod) in cases.items():
        workspace.submit(name, pod=pod)

    for name, (reason, _) in cases.items():
        status = workspace.wait_reason(name, reason)
        assert "absent" in status["message"]
        assert status["field"].startswith("spec.pod")

    workspace.edit("image", activeDeadlineSeconds=1)
    assert workspace.wait_phase("image", "Failed")["reason"] == "DeadlineExceeded"
    workspace.edit("image", ttlSecondsAfterFinished=0)
    wait_for(lambda: not workspace.list("ftj", "--field-selector=metadata.name=image"), "the job to expire")


def test_a_job_is_kept_through_suspension_and_readmission(cluster, workspace):
    """Replays what Kueue does to a Job: it merges a flavor's selector into the template, and owns `suspend`."""
    if cluster.has_kueue():
        pytest.skip("Kueue would undo these edits; test_kueue.py covers this cluster")
    node = cluster.nodes()[0]

    def edit_job(**spec):
        cluster.patch("-n", workspace.namespace, "job", first["attempt"]["name"], changes={"spec": spec})

    quota(workspace, "0")
    pod = {"labels": {QUEUE_LABEL: "team"}, "env": [ONE_THREAD, *workspace.slow_down()["env"]]}
    workspace.submit("job", pod=pod, training={"maxSteps": 60, "batchSize": 4}, maxRestarts=0)
    assert "exceeded quota" in workspace.wait_reason("job", "AdmissionRefused")["message"]
    quota(workspace, "1")
    first = workspace.wait_reason("job", "WaitingForQueue")
    assert (first["phase"], workspace.trainer_pods()) == ("Queued", [])

    quota(workspace, "0")
    edit_job(suspend=False, template={"spec": {"nodeSelector": {"kubernetes.io/hostname": node}}})
    assert "exceeded quota" in workspace.wait_reason("job", "AdmissionRefused")["message"]
    workspace.kubectl("delete", "quota", "quota")
    workspace.wait_step("job")
    edit_job(suspend=True)
    evicted = workspace.wait("job", lambda status: "checkpoint" in status, "the evicted pod's checkpoint")
    assert (evicted["phase"], evicted["reason"]) == ("Queued", "WaitingForQueue")
    workspace.speed_up()
    edit_job(suspend=False)

    done = workspace.wait_phase("job", "Succeeded")
    assert (done["attempt"]["uid"], done["restarts"], done["disruptions"]) == (first["attempt"]["uid"], 0, 1)
    assert done["attempt"]["resumedFromStep"] == evicted["checkpoint"]["step"]
    assert [line["step"] for line in workspace.metrics("job")] == list(range(1, 61))
    assert [pod["spec"]["nodeName"] for pod in workspace.trainer_pods()] == [node]
    header, row = workspace.kubectl("get", "ftj", "-o", "wide").stdout.splitlines()
    assert {"PHASE", "GPUS", "STEP", "LOSS", "LEFT", "ATTENTION", "TOKENS/S", "RESTARTS"} <= set(header.split())
    assert row.split()[:4] == ["job", "Succeeded", "cpu", "60/60"]


def test_a_pod_requests_its_disk_and_an_eviction_for_a_full_one_is_counted(cluster, workspace):
    """The nodes share this machine's disk, which a test must not fill. So it writes the status that a kubelet would."""
    never_starts = {"image": f"{setting('TRAINER_IMAGE')}-absent"}
    workspace.submit("job", output={"uri": "s3://bucket/out"}, pod=never_starts, maxRestarts=0)
    name = workspace.wait_reason("job", "ImagePullFailed")["attempt"]["name"]
    (pod,) = workspace.list("pods")
    assert pod["spec"]["containers"][0]["resources"]["requests"]["ephemeral-storage"] == "4Gi"

    message = "The node was low on resource: ephemeral-storage. Threshold quantity: 100Mi, available: 90Mi. "
    evicted = {"phase": "Failed", "reason": "Evicted", "message": message}
    cluster.patch("-n", workspace.namespace, "pod", name, "--subresource=status", changes={"status": evicted})

    assert workspace.wait_phase("job", "Failed")["reason"] == "DiskPressure"


def test_roles_reach_jobs_and_the_operator_reads_no_secret(cluster, workspace):
    def may(user, *action):
        return workspace.kubectl("auth", "can-i", *action, f"--as={user}", check=False).stdout.strip() == "yes"

    for role in ("view", "edit", "admin"):
        workspace.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}")
    wait_for(
        lambda: may("view", "list", "ftj") and may("edit", "create", "ftj") and may("admin", "delete", "ftj"), "roles"
    )

    assert not may("view", "create", "ftj")
    assert not may("edit", "patch", "ftj", "--subresource=status")
    assert not may("system:serviceaccount:finetune-system:finetune-operator", "get", "secrets")
    assert may("system:serviceaccount:finetune-system:finetune-operator", "create", "jobs")
