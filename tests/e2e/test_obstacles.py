"""What keeps pods from starting is named on the job, and a queue's edits to the Job are left alone."""

import pytest

from support.cluster import setting, wait_for

pytestmark = pytest.mark.e2e


def blocked(workspace, name, reason):
    return workspace.wait(name, lambda status: status.get("reason") == reason, reason, timeout=300)


def quota(workspace, pods):
    metadata = {"name": "quota", "namespace": workspace.namespace}
    workspace.cluster.apply(
        {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": {"hard": {"pods": pods}}}
    )
    wait_for(lambda: workspace.list("quota")[0]["status"].get("hard") == {"pods": pods}, "the quota to hold")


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
        status = blocked(workspace, name, reason)
        assert "absent" in status["message"]
        assert status["field"].startswith("spec.pod")

    workspace.edit("image", activeDeadlineSeconds=1)
    assert workspace.wait_phase("image", "Failed")["reason"] == "DeadlineExceeded"
    workspace.edit("image", ttlSecondsAfterFinished=0)
    wait_for(lambda: not workspace.list("ftj", "--field-selector=metadata.name=image"), "the job to expire")


def test_kueue_admits_evicts_and_admits_again(cluster, workspace):
    """Replays what Kueue does to a Job: it merges a flavor's selector into the template, and owns `suspend`."""
    node = cluster.nodes()[0]
    flavor = {"kubernetes.io/hostname": node}

    def edit_job(status, **spec):
        cluster.patch("-n", workspace.namespace, "job", status["attempt"]["name"], changes={"spec": spec})

    quota(workspace, "0")
    workspace.submit("job", pod={"labels": {"kueue.x-k8s.io/queue-name": "team"}})
    assert "exceeded quota" in blocked(workspace, "job", "AdmissionRefused")["message"]
    quota(workspace, "1")
    first = blocked(workspace, "job", "WaitingForQueue")
    assert (first["phase"], workspace.trainer_pods()) == ("Queued", [])

    edit_job(first, suspend=False, template={"spec": {"nodeSelector": {"flavor": "full"}}})
    blocked(workspace, "job", "Unschedulable")
    edit_job(first, suspend=True)
    second = workspace.wait("job", lambda s: s["attempt"]["number"] == 2 and s.get("reason"), "a second attempt")
    assert (second["phase"], second["reason"]) == ("Queued", "WaitingForQueue")

    quota(workspace, "0")
    edit_job(second, suspend=False, template={"spec": {"nodeSelector": flavor}})
    assert "exceeded quota" in blocked(workspace, "job", "AdmissionRefused")["message"]
    workspace.kubectl("delete", "quota", "quota")

    assert workspace.wait_phase("job", "Succeeded")["restarts"] == 0
    assert [pod["spec"]["nodeName"] for pod in workspace.trainer_pods()] == [node]
    header, row = workspace.kubectl("get", "ftj", "-o", "wide").stdout.splitlines()
    assert {"PHASE", "GPUS", "STEP", "LOSS", "LEFT", "ATTENTION", "TOKENS/S", "RESTARTS"} <= set(header.split())
    assert row.split()[:4] == ["job", "Succeeded", "cpu", "4/4"]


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
