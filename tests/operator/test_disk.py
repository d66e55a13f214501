"""Pods request the node's disk that they use."""

import pytest

from finetune_api.assignment import DISK_VARIABLE
from support.placement import LLAMA_8B, gpu_nodes, with_data
from support.world import World, container_of, failure, variables_of

GIB = 2**30
ON_S3 = {"output": {"uri": "s3://bucket/out"}, "lora": {}}
FACTS = with_data(LLAMA_8B, 512)
AT_TMP = {
    "volumes": [{"name": "big", "persistentVolumeClaim": {"claimName": "work"}}],
    "volumeMounts": [{"name": "big", "mountPath": "/tmp"}],
}


def disk_of(child):
    return container_of(child)["resources"]["requests"].get("ephemeral-storage")


@pytest.mark.parametrize(
    ("spec", "scratch_bytes", "expected"),
    [
        (ON_S3, 30 * GIB, ["4Gi", "31Gi"]),
        (ON_S3, None, ["4Gi", "16Gi"]),  # A job that was prepared before an upgrade may lack the size.
        ({"model": {"uri": "hf://a/b", "cacheUri": "s3://bucket/cache"}}, None, ["4Gi", "16Gi"]),
        ({}, 0, [None, None]),
        (ON_S3 | {"pod": AT_TMP}, 30 * GIB, [None, None]),
        (ON_S3 | {"pod": {"resources": {"requests": {"ephemeral-storage": "9Gi"}}}}, 30 * GIB, ["9Gi", "9Gi"]),
    ],
)
def test_the_prepare_and_trainer_pods_request_what_passes_through_tmp(spec, scratch_bytes, expected):
    prepare, _, job = World(**spec).prepared(FACTS.model_copy(update={"scratch_bytes": scratch_bytes})).created

    assert [disk_of(prepare), disk_of(job)] == expected


def test_a_prepare_pod_that_needs_more_disk_is_replaced_once_and_for_free():
    world = World(maxRestarts=0, **ON_S3).settle()
    assert variables_of(world.child)[DISK_VARIABLE] == str(4 * GIB)
    world.exit(world.child, failure("DiskFull", disk_bytes=140 * GIB))

    assert (world.settle().state, disk_of(world.child)) == (("Preparing", None), "141Gi")
    assert not [event for event in world.events if event.warning]

    world.exit(world.child, failure("DiskFull", disk_bytes=150 * GIB))
    assert world.settle().state == ("Failed", "DiskFull")


def test_nodes_whose_disk_is_too_small_are_named_and_passed_over():
    world = World(nodes=gpu_nodes("H100", allocatable={"ephemeral-storage": "10Gi"}), **ON_S3).prepared(FACTS)
    assert world.state == ("Pending", "NoMatchingNodes")
    assert "1 with less than the 16.0 GiB of disk" in world.status.message

    world.put(gpu_nodes("A100", allocatable={"ephemeral-storage": "100Gi"})[0])
    assert world.settle().status.plan.gpu == "A100"
