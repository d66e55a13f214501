"""GPUs that a DRA driver publishes in ResourceSlices."""

import pytest

from finetune_operator.placement.pools import NodeConstraints
from support.dra import A100, allocated_claim, amd_gpu, nvidia_gpu, resource_slice
from support.kueue import QUEUE_LABEL, flavor, queue
from support.placement import gpu_nodes, node
from support.world import World, container_of, pod_of, variables_of

H100 = nvidia_gpu()


def world_with(*objects, nodes=None, **spec):
    world = World(nodes=nodes or [node("a"), node("b")], **spec)
    for body in objects:
        world.put(body)
    return world


def pools(world):
    return [(pool.kind.gpu.name, pool.gpus) for pool in world.cache.fleet.pools if pool.kind.gpu]


@pytest.mark.parametrize(
    ("driver", "device", "expected"),
    [
        ("gpu.nvidia.com", H100, ("H100", "sm_90", "cuda12", "gpu.nvidia.com")),
        (
            "gpu.nvidia.com",
            nvidia_gpu("NVIDIA B200", "10.0.0", "179Gi"),
            ("B200", "sm_100", "cuda13", "gpu.nvidia.com"),
        ),
        ("gpu.nvidia.com", nvidia_gpu(memory="9984Mi", kind="mig"), ("H100", "sm_90", "cuda12", "mig.nvidia.com")),
        ("gpu.nvidia.com", nvidia_gpu('NVIDIA "Z9"', "8.6.0"), ('NVIDIA "Z9"', "sm_86", "cuda12", "gpu.nvidia.com")),
        ("gpu.amd.com", amd_gpu(), ("MI300X", "gfx942", "rocm", "gpu.amd.com")),
        ("gpu.amd.com", amd_gpu("", "64Gi", deviceID="0x740f"), ("MI210", "gfx90a", "rocm", "gpu.amd.com")),
    ],
)
def test_a_slice_is_a_pool_with_its_own_image_and_class(driver, device, expected):
    plan = world_with(resource_slice("a", [device] * 2, driver=driver)).prepared().status.plan

    assert (
        plan.gpu,
        plan.architecture,
        plan.image.rpartition("-")[2],
        plan.pod.gpu_claim.device_class_name,
    ) == expected


def test_the_pods_claim_their_gpus_through_a_template():
    world = world_with(resource_slice("a", [H100] * 8), resources={"gpus": 6}).prepared()
    prepare, _, template, job = world.created
    (request,) = template["spec"]["spec"]["devices"]["requests"]

    assert (request["exactly"]["count"], request["exactly"]["deviceClassName"]) == (6, "gpu.nvidia.com")
    assert 'productName == "NVIDIA H100 80GB HBM3"' in request["exactly"]["selectors"][0]["cel"]["expression"]
    assert pod_of(job)["spec"]["resourceClaims"] == [
        {"name": "gpus", "resourceClaimTemplateName": template["metadata"]["name"]}
    ]
    assert (container_of(job)["resources"]["claims"], container_of(job)["resources"]["limits"]) == (
        [{"name": "gpus"}],
        {},
    )
    assert "NVIDIA_VISIBLE_DEVICES" not in variables_of(job)
    assert "resourceClaims" not in prepare["spec"]


@pytest.mark.parametrize(("claim", "gpu"), [({}, "A100"), ({"adminAccess": True}, "H100")])
def test_gpus_that_a_claim_holds_are_not_free(claim, gpu):
    held = allocated_claim("tenant", "a", range(6), **claim)
    objects = held, resource_slice("a", [H100] * 8), resource_slice("b", [A100] * 8)

    assert world_with(*objects, resources={"gpus": 4}).prepared().status.plan.gpu == gpu
    released = world_with(*objects, resources={"gpus": 4})
    released.remove(held)
    assert released.prepared().status.plan.gpu == "H100"


def test_only_usable_devices_of_the_newest_generation_count():
    tainted = H100 | {"taints": [{"key": "unhealthy", "effect": "NoSchedule"}]}
    old = resource_slice("a", [H100] * 8, name="old")
    new = resource_slice("a", [H100, H100, A100, tainted, nvidia_gpu(kind="vfio")], generation=2)
    world = world_with(old, new, resource_slice("b", [H100], driver="other.example.com"))
    assert pools(world) == [("A100", 1), ("H100", 2)]

    world.remove(old)
    world.remove(new)
    assert pools(world) == []


def test_gpus_that_a_device_plugin_offers_too_are_counted_once():
    world = world_with(resource_slice("h100-0", [H100] * 8), nodes=gpu_nodes("H100"))

    assert (pools(world), world.prepared().status.plan.resource_name) == ([("H100", 8)], "nvidia.com/gpu")


def test_a_waiting_job_starts_when_a_slice_appears_and_an_old_driver_is_named():
    world = world_with(resource_slice("a", [nvidia_gpu(driver="470.1.0")])).settle()
    assert "driver 470 is too old" in world.status.message

    world.woken.clear()
    world.put(resource_slice("b", [H100]))
    assert world.woken
    assert 'semver("525.0.0")' in world.prepared().status.plan.pod.gpu_claim.selector


def test_a_queue_with_quota_under_a_name_of_its_own_limits_the_claim():
    objects = resource_slice("a", [H100] * 8), flavor("any"), *queue({"any": 2}, resource="example.com/whole-gpus")
    options = {"labels": {QUEUE_LABEL: "team"}}

    assert world_with(*objects, resources={"gpus": 2}, **options).prepared().status.plan.ranks == 2
    assert "flavor any is 2" in world_with(*objects, resources={"gpus": 4}, **options).settle().status.message


def test_a_claim_that_cannot_be_prepared_is_named_and_its_node_is_then_avoided():
    world = world_with(resource_slice("a", [H100]), resource_slice("b", [H100])).prepared()
    (pod,) = world.add_pods()
    pod["spec"]["nodeName"] = "a"
    pod["status"] = {"resourceClaimStatuses": [{"name": "gpus", "resourceClaimName": "job-gpus-x"}]}
    world.container(pod, waiting={"reason": "ContainerCreating"})
    for _ in range(2):
        world.warn(pod, "FailedPrepareDynamicResources", "driver is not registered")
        assert world.wait(299).state == ("Queued", "DeviceNotPrepared")
    assert "on node a cannot prepare job-gpus-x: driver is not registered" in world.status.message

    status = world.wait(2).stop(pod).status
    assert (status.attempt.number, status.avoided_nodes, status.restarts) == (2, ["a"], 0)


def test_a_quota_on_devices_is_named_until_the_claim_exists():
    world = world_with(resource_slice("a", [H100])).prepared()
    (pod,) = world.add_pods()
    world.warn(pod, "FailedResourceClaimCreation", "PodResourceClaim gpus: exceeded quota: team")
    assert world.wait(86_400).settle().state == ("Queued", "AdmissionRefused")
    assert "exceeded quota: team" in world.status.message

    pod["spec"]["nodeName"] = "a"
    pod["status"] = {"resourceClaimStatuses": [{"name": "gpus", "resourceClaimName": "job-gpus-x"}]}
    world.container(pod, waiting={"reason": "ContainerCreating"})
    assert world.settle().state == ("Queued", None)


def partitionable(node_name):
    """Two H100s. Each is listed whole, and then as the first, the middle and the last two of its four parts."""

    def counters(parts):
        return {f"part-{part}": {"value": "1"} for part in parts}

    half = nvidia_gpu(memory="40Gi", kind="mig")
    devices = [
        device | {"consumesCounters": [{"counterSet": gpu, "counters": counters(parts)}]}
        for gpu in "xy"
        for device, parts in ((H100, range(4)), (half, (0, 1)), (half, (1, 2)), (half, (2, 3)))
    ]
    shared = resource_slice(node_name, [], name="counters")
    shared["spec"]["sharedCounters"] = [{"name": gpu, "counters": counters(range(4))} for gpu in "xy"]
    return resource_slice(node_name, devices), shared


@pytest.mark.parametrize(
    ("held", "whole", "halves"), [([], 2, 4), ([0], 1, 2), ([1], 1, 3), ([2], 1, 2), ([1, 5], 0, 2), ([0, 4], 0, 0)]
)
def test_a_gpu_and_its_partitions_are_counted_once(held, whole, halves):
    fleet = world_with(allocated_claim("tenant", "a", held), *partitionable("a")).cache.fleet
    counts = {}
    for pool in (pool for pool in fleet.pools if pool.kind.gpu):
        free = pool.free_gpus(pool.select(NodeConstraints()))
        counts[pool.kind.gpu.sharing] = pool.gpus, sum(gpus * nodes for gpus, nodes in free.items())

    assert counts == {None: (2, whole), "MIG slice": (4, halves)}


def test_gpus_of_which_a_partition_is_claimed_lose_to_free_ones():
    world = world_with(*partitionable("a"), resource_slice("b", [A100] * 2), resources={"gpus": 2})
    world.put(allocated_claim("tenant", "a", [1, 5]))

    assert world.prepared().status.plan.gpu == "A100"
