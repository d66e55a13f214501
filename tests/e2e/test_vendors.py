"""One manifest on NVIDIA and on AMD. The nodes only claim to have GPUs, so the pods train on CPU."""

import json

import pytest

from support.cluster import setting
from support.placement import LABELS
from support.workspace import condition, token_rows

pytestmark = pytest.mark.e2e

PLANS = {
    "nvidia": {"gpu": "H100", "architecture": "sm_90", "attention": "flash_attention_3"},
    "amd": {"gpu": "MI300X", "architecture": "gfx942", "attention": "flash_attention_2"},
}


def test_changing_only_the_vendor_moves_a_job_between_h100_and_mi300x(cluster, workspace):
    nodes = dict(zip(PLANS, cluster.nodes(), strict=False))
    images = {vendor: f"{setting('TRAINER_IMAGE')}-{vendor}" for vendor in PLANS}
    with (
        cluster.gpus(nodes["nvidia"], LABELS["H100"], {"nvidia.com/gpu": 8}),
        cluster.gpus(nodes["amd"], LABELS["MI300X"], {"amd.com/gpu": 8}),
        cluster.configured("testing.trainOnCpu=true", *(f"images.{vendor}={images[vendor]}" for vendor in PLANS)),
    ):
        for vendor in PLANS:
            workspace.submit(vendor, resources={"vendor": vendor})
        plans = {vendor: workspace.wait_phase(vendor, "Succeeded")["plan"] for vendor in PLANS}

    pods = {pod["spec"]["nodeName"]: pod for pod in workspace.trainer_pods()}
    for vendor, plan in plans.items():
        resource = f"{vendor}.com/gpu"
        expected = PLANS[vendor] | {"vendor": vendor, "resourceName": resource, "image": images[vendor]}
        assert {key: plan[key] for key in expected} == expected
        (container,) = pods[nodes[vendor]]["spec"]["containers"]
        assert (container["image"], container["resources"]["limits"][resource]) == (images[vendor], "1")


def test_a_job_waits_for_a_gpu_node_and_reports_what_it_read_and_ran(cluster, workspace):
    rows = "".join(json.dumps(row) + "\n" for row in token_rows(12))
    workspace.kubectl("create", "configmap", "rows", f"--from-literal=rows.jsonl={rows}")
    with cluster.configured("testing.trainOnCpu=true", f"images.nvidia={setting('TRAINER_IMAGE')}-nvidia"):
        workspace.submit("job", dataset={"uri": "configmap://rows/rows.jsonl"}, resources={})
        waiting = workspace.wait("job", lambda status: status.get("reason") == "NoMatchingNodes", "a wait for nodes")
        assert (waiting["phase"], condition(waiting, "Planned")["status"]) == ("Pending", "False")
        assert not workspace.trainer_pods()

        with cluster.gpus(cluster.nodes()[0], LABELS["H100"], {"nvidia.com/gpu": 8}):
            status = workspace.wait_phase("job", "Succeeded")

    assert status["facts"]["data"]["rows"] == 12
    # On CPU the planned kernel cannot run, as if it were missing from the image.
    assert (status["plan"]["attention"], status["runtime"]["attention"]) == ("flash_attention_3", "sdpa")
    assert any("flash_attention_3 failed the start-up check" in event["message"] for event in workspace.list("events"))
