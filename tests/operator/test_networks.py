"""Jobs on several nodes: their network's devices and settings, and the zone and NVLink domain that they stay in."""

import json

import pytest
import yaml

from finetune_api.assignment import ASSIGNMENT_VARIABLE, Assignment
from finetune_api.progress import NetworkReport, Progress, RuntimeReport
from finetune_operator.placement import better_plan, plan_job
from support.cluster import CHART
from support.placement import LLAMA_8B, LLAMA_70B, SMALL, fleet_of, gpu_nodes, gpu_pod, job_spec, reachable, with_data
from support.world import TWO_NODES, World, container_of, pod_of, variables_of

EFA = "vpc.amazonaws.com/efa"
ZONE = "topology.kubernetes.io/zone"
CLIQUE = "nvidia.com/gpu.clique"


def ready_values(*sites):
    files = [yaml.safe_load((CHART / "networks" / f"{site}.yaml").read_text()) for site in sites]
    return {"placement": {"gpus": {"networks": {k: v for file in files for k, v in file["gpus"]["networks"].items()}}}}


def in_zone(zone, nodes, **options):
    return gpu_nodes("H100", nodes, name=zone, labels={ZONE: zone}, **options)


@pytest.mark.parametrize(
    ("offered", "gpus", "asked"),
    [
        ({EFA: 32}, 16, {EFA: "32"}),
        ({EFA: 32}, 4, {EFA: "8"}),
        ({EFA: 1}, 4, {EFA: "1"}),
        ({"rdma/ib": 8}, 16, {"rdma/ib": "8"}),
        ({"rdma/ib": 64}, 16, {"rdma/ib": "1"}),
        ({"rdma/shared_a": 8, "rdma/shared_b": 8}, 16, {"rdma/shared_a": "1", "rdma/shared_b": "1"}),
        ({EFA: 0, "example.com/widget": 4}, 16, {}),
    ],
)
def test_each_pod_asks_for_its_share_of_the_cards_or_for_one_unit_of_a_shared_device(offered, gpus, asked):
    world = World(nodes=gpu_nodes("H100", 2, allocatable=offered), resources={"gpus": gpus, "nodes": 2}).prepared()
    prepare, _, job = world.created

    assert container_of(job)["resources"]["limits"] == asked | {"nvidia.com/gpu": gpus // 2}
    sent = Assignment.from_variable(variables_of(job)[ASSIGNMENT_VARIABLE])
    assert world.status.plan.network == sent.plan.network == ("rdma" if asked else "tcp")
    assert variables_of(job).get("NCCL_NET_PLUGIN") == ("ofi" if EFA in asked else None)
    assert container_of(prepare)["resources"]["limits"] == {}


def test_a_job_on_one_node_leaves_the_network_alone():
    world = World(nodes=gpu_nodes("H100", allocatable={"rdma/ib": 64}), settings=ready_values("coreweave")).prepared()

    assert (world.status.plan.network, container_of(world.child)["resources"]["limits"]) == (
        None,
        {"nvidia.com/gpu": 1},
    )
    assert "NCCL_IB_HCA" not in variables_of(world.child)


@pytest.mark.parametrize(
    ("site", "offered", "limits", "variable"),
    [
        ("eks", {EFA: 32, "hugepages-2Mi": "10Gi"}, {EFA: "32", "hugepages-2Mi": "5120Mi"}, ("NCCL_NET_PLUGIN", "ofi")),
        ("eks", {EFA: 32}, {EFA: "32"}, ("NCCL_NET_PLUGIN", "ofi")),
        ("aks", {"rdma/ib": 8}, {"rdma/ib": "8"}, ("NCCL_IB_PCI_RELAXED_ORDERING", "1")),
        ("coreweave", {"rdma/ib": 64}, {"rdma/ib": "1"}, ("NCCL_IB_HCA", "ibp")),
    ],
)
def test_the_ready_values_give_the_trainers_what_their_site_needs(site, offered, limits, variable):
    nodes = gpu_nodes("H100", 2, allocatable=offered)
    prepare, _, job = World(nodes=nodes, resources=TWO_NODES, settings=ready_values(site)).prepared().created

    assert container_of(job)["resources"]["limits"] == limits | {"nvidia.com/gpu": 8}
    assert variable in variables_of(job).items()
    assert variable[0] not in variables_of(prepare)


def test_gkes_network_is_found_by_label_and_reaches_only_the_trainers():
    nodes = gpu_nodes("H100", 2, name="plain")
    nodes += gpu_nodes("H100", 2, labels={"node.kubernetes.io/instance-type": "a3-ultragpu-8g"})
    own = {"env": [{"name": "NCCL_IB_TC", "value": "1"}], "annotations": {"k8s.v1.cni.cncf.io/networks": "mine"}}
    world = World(nodes=nodes, resources=TWO_NODES, settings=ready_values("gke"), pod=own).prepared()
    prepare, _, job = world.created
    interfaces = json.loads(pod_of(job)["metadata"]["annotations"]["networking.gke.io/interfaces"])

    assert (world.status.plan.network, reachable(world.status.plan, nodes)) == ("rdma", {"h100-0", "h100-1"})
    assert [interface["interfaceName"] for interface in interfaces] == ["eth0", *(f"eth{n}" for n in range(2, 10))]
    assert (variables_of(job)["NCCL_NET"], variables_of(job)["NCCL_IB_TC"]) == ("gIB", "1")
    assert "/usr/local/gib" in [mount["mountPath"] for mount in container_of(job)["volumeMounts"]]
    assert not [text for text in ("gib", "gke.io", "cncf.io") if text in json.dumps(prepare)]


def test_a_job_cannot_mount_the_networks_host_folder_for_itself():
    world = World(pod={"volumeMounts": [{"name": "finetune-network-gib", "mountPath": "/host"}]}).settle()

    assert world.state == ("Failed", "Forbidden")


def test_a_network_may_be_claimed_through_dra():
    network = {"nodeSelector": {ZONE: "a"}, "claims": [{"deviceClassName": "mrdma.google.com", "count": 8}]}
    settings = {"placement": {"gpus": {"networks": {"dra": network}}}}
    *_, template, job = World(nodes=in_zone("a", 2), resources=TWO_NODES, settings=settings).prepared().created

    assert template["spec"]["spec"]["devices"]["requests"][0]["exactly"]["count"] == 8
    assert pod_of(job)["spec"]["resourceClaims"][0]["resourceClaimTemplateName"] == template["metadata"]["name"]


def test_an_attempt_stays_in_one_zone_and_moves_to_another_that_has_room():
    nodes, spec = in_zone("a", 1) + in_zone("b", 2) + in_zone("c", 2), job_spec(resources=TWO_NODES)
    fleet = fleet_of(nodes)
    first = plan_job(spec, SMALL, fleet)
    assert reachable(first, nodes) == {"b-0", "b-1"}

    fleet.expect("first", first, 2)
    assert reachable(plan_job(spec, SMALL, fleet), nodes) == {"c-0", "c-1"}
    assert reachable(better_plan(first, spec, SMALL, fleet), nodes) == {"c-0", "c-1"}
    fleet.put_pod(gpu_pod("tenant", "c-0", 1))
    assert better_plan(first, spec, SMALL, fleet) is None


def test_a_job_larger_than_any_zone_waits_unless_the_chart_lets_it_span_them():
    nodes = in_zone("a", 1) + in_zone("b", 1)
    world = World(nodes=nodes, resources=TWO_NODES).prepared()
    assert world.state == ("Pending", "NoMatchingNodes")
    assert "too few in one zone" in world.status.message

    settings = {"placement": {"gpus": {"domainLabels": []}}}
    assert World(nodes=nodes, resources=TWO_NODES, settings=settings).prepared().status.plan.nodes == 2


def test_in_a_declared_pool_the_scheduler_picks_one_zone():
    pool = {"name": "big", "gpu": "H200", "gpusPerNode": 8, "maxNodes": 4, "labels": {"pool": "big"}}
    settings = {"gpus": {"pools": [pool | {"allocatable": {EFA: 16}}]}}
    plan = plan_job(job_spec(resources=TWO_NODES), SMALL, fleet_of(in_zone("a", 1), settings=settings))

    assert (plan.pod.shared_labels, plan.pod.network_resources) == ([ZONE], {EFA: "16"})


def gb200(clique, nodes):
    labels = {"nvidia.com/gpu.product": "NVIDIA-GB200", CLIQUE: clique}
    return gpu_nodes("B200", nodes, gpus=4, name=clique, labels=labels)


def test_gb200_stays_in_one_nvlink_domain_and_gets_a_compute_domain():
    nodes = gb200("x", 1) + gb200("y", 2)
    world = World(nodes=nodes, resources={"gpus": 8}).prepared()
    *_, domain, job = world.created
    template = domain["spec"]["channel"]["resourceClaimTemplate"]["name"]

    assert (world.status.plan.network, reachable(world.status.plan, nodes)) == ("rdma", {"y-0", "y-1"})
    assert (domain["kind"], domain["spec"]["numNodes"]) == ("ComputeDomain", 0)
    assert pod_of(job)["spec"]["resourceClaims"] == [{"name": "nvlink", "resourceClaimTemplateName": template}]
    assert container_of(job)["resources"]["limits"] == {"nvidia.com/gpu": 4}


def test_nodes_that_are_each_a_clique_of_their_own_still_train_together():
    nodes = [raw for name in "xy" for raw in gpu_nodes("B200", name=name, labels={CLIQUE: name})]

    assert plan_job(job_spec(resources=TWO_NODES), SMALL, fleet_of(nodes)).pod.compute_domain is None


def test_sharding_over_tcp_is_the_last_resort_and_a_warning():
    fast = gpu_nodes("A100", 4, allocatable={"rdma/ib": 8})
    fleet = fleet_of(gpu_nodes("H100", 4), fast)
    fleet.put_pod(gpu_pod("tenant", "a100-0", 8))
    fleet.put_pod(gpu_pod("another", "a100-1", 8))
    plan = plan_job(job_spec(), LLAMA_70B, fleet)
    assert (plan.gpu, plan.network, better_plan(plan, job_spec(), LLAMA_70B, fleet)) == ("A100", "rdma", None)

    world = World(nodes=gpu_nodes("H100", 4)).prepared(with_data(LLAMA_70B, 4096))
    (warning,) = [event for event in world.events if event.warning]
    assert (warning.reason, "gpus.networks" in warning.message) == ("NoFastNetwork", True)


def test_over_tcp_shards_stay_inside_a_node_even_if_that_costs_recomputation():
    def shard_size(**options):
        spec = job_spec(resources={"gpus": 16}, training={"maxLength": 8192})
        return plan_job(spec, LLAMA_8B, fleet_of(gpu_nodes("H100", 4, gpus=4, **options))).shard_size

    assert shard_size() == 4 < shard_size(allocatable={"rdma/ib": 4})


def test_the_trainers_measurement_reaches_the_status_and_its_warnings_become_events():
    world = World(resources=TWO_NODES).running()
    network = NetworkReport(transport="Socket", gigabytes_per_second=1.5, warnings=["Fell back."])
    world.progress = Progress(runtime=RuntimeReport(attention="sdpa", network=network))

    assert world.settle().job["status"]["runtime"]["network"]["gigabytesPerSecond"] == 1.5
    assert [(event.reason, event.message) for event in world.events if event.warning] == [("SlowNetwork", "Fell back.")]
