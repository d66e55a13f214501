"""A job gets nothing that the chart does not allow."""

import pytest

from support.world import World

GRADED = {"graders": [{"function": "rewards:f"}], "dataset": {"uri": "hf://datasets/a/b", "evalFraction": 0.1}}


def host_path(path):
    return {"pod": {"volumes": [{"name": "host", "hostPath": {"path": path}}]}}


@pytest.mark.parametrize(
    ("spec", "value", "closed", "opened"),
    [
        ({"model": {"uri": "hf://a/b", "trustRemoteCode": True}}, "allowRemoteCode", False, True),
        (GRADED | {"code": {"uri": "configmap://graders/rewards.py"}}, "allowGraderCode", False, True),
        (GRADED, "allowGraderCode", False, True),
        ({"pod": {"image": "mine"}}, "allowCustomImages", False, True),
        ({"pod": {"serviceAccountName": "s3"}}, "allowedServiceAccounts", ["other"], ["s3"]),
        (host_path("/mnt/models/a"), "allowedHostPaths", [], ["/mnt/models"]),
        (host_path("/mnt/models-old"), "allowedHostPaths", ["/mnt/models"], ["/mnt"]),
        (host_path("/mnt/models/../other"), "allowedHostPaths", ["/mnt/models"], ["/mnt/"]),
    ],
)
def test_the_chart_decides(spec, value, closed, opened):
    refused = World(settings={"security": {value: closed}}, **spec).settle()
    assert (refused.state, refused.created) == (("Failed", "Forbidden"), [])
    assert value in refused.status.message

    assert World(settings={"security": {value: opened}}, **spec).settle().status.phase == "Preparing"


def test_a_cluster_without_remote_code_allows_only_built_in_graders_unless_it_says_otherwise():
    def phase(spec, **security):
        return World(settings={"security": {"allowRemoteCode": False} | security}, **spec).settle().status.phase

    assert phase(GRADED) == "Failed"
    assert phase(GRADED, allowGraderCode=True) == "Preparing"
    assert phase(GRADED | {"graders": [{"builtin": "math"}]}) == "Preparing"


@pytest.mark.parametrize(
    "pod",
    [
        {"annotations": {"container.apparmor.security.beta.kubernetes.io/trainer": "unconfined"}},
        {"priorityClassName": "system-node-critical"},
        {"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]},
        {"resources": {"limits": {"nvidia.com/gpu": 8}}},
    ],
)
def test_privileges_and_unplanned_gpus_are_refused(pod):
    world = World(pod=pod).settle()

    assert (world.status.phase, world.status.field, world.created) == ("Failed", f"spec.pod.{next(iter(pod))}", [])


def test_an_edit_during_suspension_is_checked_too():
    world = World().running().edit(suspend=True)

    assert world.stop(*world.pods).edit(suspend=False, **host_path("/")).state == ("Failed", "Forbidden")


@pytest.mark.parametrize(
    ("path", "lasts"),
    [("/data/out", True), ("out", False), ("/database", False), ("/data/../out", False), ("/data/scratch/out", False)],
)
def test_a_plain_output_path_must_lie_on_a_lasting_volume(path, lasts):
    pod = {
        "volumes": [{"name": "a", "persistentVolumeClaim": {"claimName": "work"}}, {"name": "b", "emptyDir": {}}],
        "volumeMounts": [{"name": "a", "mountPath": "/data"}, {"name": "b", "mountPath": "/data/scratch"}],
    }
    status = World(output={"uri": path}, pod=pod).settle().status

    assert (status.phase, status.field) == (("Preparing", None) if lasts else ("Failed", "spec.output.uri"))
