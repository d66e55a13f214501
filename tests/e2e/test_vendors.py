"""Jobs for NVIDIA and AMD, DRA and fast networks. The nodes only claim to have GPUs, so the pods train on CPU."""

import json

import pytest

from support.cluster import setting, wait_for
from support.dra import A100, amd_gpu, device_class, nvidia_gpu, resource_slice
from support.placement import LABELS
from support.workspace import ONE_THREAD, condition, new_namespace, token_rows

pytestmark = pytest.mark.e2e

PLANS = {
    "nvidia": {"gpu": "H100", "architecture": "sm_90", "attention": "flash_attention_3"},
    "amd": {"gpu": "MI300X", "architecture": "gfx942", "attention": "flash_attention_2"},
}
EFA = "vpc.amazonaws.com/efa"
TEAM = new_namespace()
SITE = [
    "gpus.networks.site.env[0].name=FI_LOG_LEVEL",
    "gpus.networks.site.env[0].value=warn",
    "defaults.pod.labels.cost-center=ml",
    f"namespaceDefaults.{TEAM}.pod.envFrom[0].secretRef.name=hub",
]
# On a card that is this slow, even the tiny model is clearly faster with two of them.
SLOW_CARD = {"name": "Slow", "architecture": "sm_90", "memoryGiB": 80, "tflops": 0.01}
ELASTIC = ["timing.resize=2", *(f"gpus.catalogue[0].{key}={value}" for key, value in SLOW_CARD.items())]


@pytest.fixture(scope="module", autouse=True)
def images(cluster):
    images = {vendor: f"{setting('TRAINER_IMAGE')}-{vendor}" for vendor in PLANS}
    with cluster.configured(
        "testing.trainOnCpu=true", *SITE, *ELASTIC, *(f"images.{vendor}={images[vendor]}" for vendor in PLANS)
    ):
        yield images


def test_changing_only_the_vendor_moves_a_job_between_h100_and_mi300x(cluster, workspace, images):
    nodes = dict(zip(PLANS, cluster.nodes(), strict=False))
    with (
        cluster.gpus(nodes["nvidia"], LABELS["H100"], {"nvidia.com/gpu": 8}),
        cluster.gpus(nodes["amd"], LABELS["MI300X"], {"amd.com/gpu": 8}),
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
    workspace.submit("job", dataset={"uri": "configmap://rows/rows.jsonl"}, resources={})
    waiting = workspace.wait_reason("job", "NoMatchingNodes")
    assert (waiting["phase"], condition(waiting, "Planned")["status"]) == ("Pending", "False")
    assert not workspace.trainer_pods()

    with cluster.gpus(cluster.nodes()[0], LABELS["H100"], {"nvidia.com/gpu": 8}):
        status = workspace.wait_phase("job", "Succeeded")

    assert status["facts"]["data"]["rows"] == 12
    # On CPU the planned kernel cannot run, as if it were missing from the image.
    assert (status["plan"]["attention"], status["runtime"]["attention"]) == ("flash_attention_3", "sdpa")
    assert any("flash_attention_3 failed the start-up check" in event["message"] for event in workspace.list("events"))


@pytest.mark.parametrize("namespace", [TEAM])
def test_trainers_on_two_nodes_get_the_fast_network_and_all_pods_the_defaults(cluster, workspace):
    workspace.kubectl("create", "secret", "generic", "hub", "--from-literal=HF_TOKEN=none")
    first, second = cluster.nodes()[:2]
    labels, capacity = LABELS["H100"] | {"topology.kubernetes.io/zone": "a"}, {"nvidia.com/gpu": 1, EFA: 4}
    with cluster.gpus(first, labels, capacity), cluster.gpus(second, labels, capacity):
        workspace.submit("job", labels={"team": "risk"}, resources={"gpus": 2}, pod={"env": [ONE_THREAD]})
        status = workspace.wait_phase("job", "Succeeded")

    pods = workspace.list("pods", "-l", "team=risk,cost-center=ml")
    assert sorted(pod["metadata"]["labels"]["finetune.dev/stage"] for pod in pods) == ["prepare", "train", "train"]
    for pod in pods:
        (container,), trains = pod["spec"]["containers"], pod["metadata"]["labels"]["finetune.dev/stage"] == "train"
        assert container["envFrom"] == [{"secretRef": {"name": "hub"}}]
        assert container["resources"].get("limits", {}).get(EFA) == ("4" if trains else None)
        assert ({"name": "FI_LOG_LEVEL", "value": "warn"} in container["env"]) == trains
    assert (status["plan"]["network"], status["plan"]["domain"]) == ("rdma", "topology.kubernetes.io/zone=a")
    assert status["runtime"]["network"]["gigabytesPerSecond"] > 0
    assert 0 < status["gpuHours"] < 0.5

    def warnings():
        events = workspace.list("events", "--field-selector=reason=SlowNetwork,type=Warning")
        return [event for event in events if "fell back to TCP sockets" in event["message"]]

    # On CPU the ranks use gloo, as if NCCL had found no card.
    assert status["runtime"]["network"]["transport"] == "gloo"
    wait_for(warnings, "the warning")


def test_a_job_grows_to_two_nodes_shrinks_for_another_and_ends_on_its_curve(cluster, workspace):
    first, second = cluster.nodes()[:2]
    labels, capacity = LABELS["H100"] | {"nvidia.com/gpu.product": "Slow"}, {"nvidia.com/gpu": 1}
    steps = 200
    same = {"training": {"maxSteps": steps, "batchSize": 32, "learningRate": 3e-4}, "runtime": {"precision": "fp32"}}
    paced = {"env": [ONE_THREAD, *workspace.slow_down(seconds=3)["env"]]}  # The time left must repay a restart.

    def is_on(gpus, attempt):
        return lambda status: status.get("plan", {}).get("nodes") == gpus and status["attempt"]["number"] == attempt

    with cluster.gpus(first, labels, capacity), cluster.gpus(second, labels, capacity):
        workspace.submit("elastic", **same, resources={"gpus": 1, "maxGpus": 2}, pod=paced, maxRestarts=0)
        grown = workspace.wait("elastic", is_on(2, attempt=2), "growing", timeout=300)
        workspace.wait_step("elastic", after=grown["checkpoint"]["step"])
        workspace.submit("fixed", **same, resources={"gpus": 1})
        shrunk = workspace.wait("elastic", is_on(1, attempt=3), "shrinking", timeout=300)
        workspace.speed_up()
        status = workspace.wait_phase("elastic", "Succeeded")
        fixed = workspace.wait_phase("fixed", "Succeeded")

    assert 0 < grown["checkpoint"]["step"] < shrunk["checkpoint"]["step"] == status["attempt"]["resumedFromStep"]
    assert (status["elastic"]["resizes"], status["restarts"], status["disruptions"], fixed["disruptions"]) == (
        2,
        0,
        0,
        0,
    )
    events = workspace.list("events", "--field-selector=reason=Resized,type=Normal")
    assert {event["message"].partition(".")[0] for event in events} == {
        "Growing from 1 to 2 GPUs",
        "Shrinking from 2 to 1 GPU",
    }
    curve, reference = workspace.metrics("elastic"), workspace.metrics("fixed")
    assert [line["step"] for line in curve] == list(range(1, steps + 1))
    assert [line["loss"] for line in curve] == pytest.approx([line["loss"] for line in reference], rel=1e-4)


def test_the_scheduler_gives_each_job_the_devices_of_its_plan_from_resource_slices(cluster, workspace):
    """No driver runs, so the kubelet cannot prepare the claims, and the jobs say so."""
    first, second = cluster.nodes()[:2]
    # A selector must also pass over a device that lacks the attributes which it names.
    bare = {"attributes": {"type": {"string": "vfio"}}}
    slices = [
        resource_slice(first, [bare, A100, A100, nvidia_gpu(), nvidia_gpu(), nvidia_gpu()]),
        resource_slice(second, [amd_gpu()], driver="gpu.amd.com"),
    ]
    with cluster.objects(device_class("gpu.nvidia.com"), device_class("gpu.amd.com"), *slices):
        workspace.submit("nvidia", resources={"gpus": 2, "gpuModels": ["H100"]})
        workspace.submit("amd", resources={"vendor": "amd"})
        messages = [workspace.wait_reason(name, "DeviceNotPrepared")["message"] for name in ("amd", "nvidia")]
        claims = sorted(workspace.list("resourceclaims"), key=lambda claim: claim["metadata"]["name"])
        pools = json.loads(cluster.run("finetune", "nodes", "-o", "json").stdout)["pools"]

    results = [claim["status"]["allocation"]["devices"]["results"] for claim in claims]
    on_amd, on_nvidia = [{(result["pool"], result["device"]) for result in one} for one in results]
    assert (on_amd, len(on_nvidia)) == ({(second, "gpu-0")}, 2)
    assert on_nvidia < {(first, f"gpu-{index}") for index in (3, 4, 5)}
    assert all(claim["metadata"]["name"] in message for claim, message in zip(claims, messages, strict=True))
    assert [(pool["gpu"], pool["free"]) for pool in pools] == [("A100", 2), ("H100", 1), ("MI300X", 0)]
