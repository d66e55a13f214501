"""One manifest on NVIDIA and on AMD. The nodes only claim to have GPUs, so the pods train on CPU."""

import pytest

from support.cluster import setting
from support.placement import LABELS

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
