"""Jobs in a Kueue queue: the Job lives through suspensions, and the plan stays within the queue's flavors."""

import pytest

from finetune_api.outcome import Outcome
from finetune_api.progress import CheckpointReport, Progress
from support.kueue import QUEUE_LABEL, flavor, kueue_object, queue
from support.placement import gpu_nodes, reachable
from support.world import TWO_NODES, World, container_of, failure, pod_of

SAVED = Outcome(result="interrupted", progress=Progress(checkpoint=CheckpointReport(step=24, path="c")))
POOLS = {"a100": flavor("a100", {"pool": "a100"}), "h100": flavor("h100", {"pool": "h100"})}
ZONE = "topology.kubernetes.io/zone"
EFA = "vpc.amazonaws.com/efa"


def queued(*objects, nodes=None, labels=None, **spec):
    nodes = nodes or [*gpu_nodes("A100", labels={"pool": "a100"}), *gpu_nodes("H100", labels={"pool": "h100"})]
    world = World(nodes=nodes, labels={QUEUE_LABEL: "team"} if labels is None else labels, **spec)
    for body in objects:
        world.put(body)
    return world


def affinity(world):
    return [entry.to_wire() for entry in world.status.plan.pod.match_expressions]


@pytest.fixture
def world():
    return queued(nodes=gpu_nodes("H100", 2), resources=TWO_NODES, maxRestarts=1).prepared().admit().running().wait(60)


@pytest.mark.parametrize("seen_first", ["suspension", "deletion"])
def test_the_same_job_waits_and_runs_again_after_an_eviction(world, seen_first):
    job = world.status.attempt.uid
    if seen_first == "deletion":
        world.delete(world.pods[0])
        world.settle()
    world.evict().stop(*world.pods, outcome=SAVED)
    assert (*world.wait(3600).state, world.status.checkpoint.step) == ("Queued", "WaitingForQueue", 24)
    assert (world.killed_early, world.status.disruptions) == (set(), 1)

    assert world.admit().running().wait(600).state == ("Running", None)
    assert (world.status.attempt.uid, world.status.restarts, world.status.disruptions) == (job, 0, 1)


def test_an_eviction_and_admission_that_the_operator_missed_cost_nothing(world):
    for pod in world.pods:
        world.remove(pod)
    world.child["status"]["startTime"] = world.now.isoformat()
    world.put(world.child)
    world.restart_operator()

    assert world.settle().state == ("Queued", None)
    assert (world.running().status.attempt.number, world.status.phase) == (1, "Running")


def test_a_crash_after_readmission_is_not_taken_for_the_earlier_eviction(world):
    world.evict().stop(*world.pods).wait(30).admit().running().wait(30)
    world.exit(world.pods[0], failure("Crashed"))
    world.condition(world.child, "FailureTarget", "True")
    world.wait(2).stop(world.pods[1])

    assert (*world.state, world.status.restarts) == ("Restarting", "Crashed", 1)


def test_a_pod_that_someone_deletes_still_costs_a_new_job_and_no_restart(world):
    world.stop(world.pods[0]).condition(world.child, "FailureTarget", "True")
    status = world.settle().stop(world.pods[1]).status

    assert (status.attempt.number, status.restarts, status.disruptions) == (2, 0, 1)


def said(kind, status, message):
    return {"type": kind, "status": status, "reason": "Reason", "message": message}


@pytest.mark.parametrize(
    ("spec", "status", "message"),
    [
        ({}, {"conditions": [said("QuotaReserved", "False", "LocalQueue tema doesn't exist")]}, "tema doesn't exist"),
        (
            {"active": False},
            {"conditions": [said("Evicted", "True", "exceeding the maximum execution time")]},
            "execution time. To continue with a new time limit, suspend and resume the job",
        ),
        ({"active": False}, {}, "deactivated. To continue, set spec.active of the Workload job-x to true"),
        (
            {},
            {
                "conditions": [said("Evicted", "True", "Exceeded the PodsReady timeout")],
                "requeueState": {"requeueAt": "T"},
            },
            "PodsReady timeout. It queues again at T",
        ),
        (
            {},
            {
                "conditions": [said("QuotaReserved", "True", "")],
                "admissionChecks": [{"name": "dws", "state": "Pending"}],
            },
            "admission check dws is Pending",
        ),
    ],
)
def test_the_status_gives_the_workloads_own_reason(spec, status, message):
    world = queued().prepared()
    owner = [{"uid": world.status.attempt.uid, "controller": True}]
    world.woken.clear()
    world.put(kueue_object("Workload", "job-x", spec, namespace="ml", ownerReferences=owner) | {"status": status})

    assert world.woken
    assert message in world.settle().status.message


@pytest.mark.parametrize("name", ["team", "default"])
def test_the_plan_takes_the_pool_that_the_queue_has_quota_for(name):
    labels = {} if name == "default" else None
    world = queued(*POOLS.values(), *queue({"h100": 0, "a100": 8}, name=name), labels=labels).prepared()

    assert world.status.plan.gpu == "A100"


def test_a_flavor_whose_quota_is_taken_yields_to_one_with_quota_left():
    cluster_queue, local_queue = queue({"h100": 8, "a100": 8})
    reserved = [{"name": "h100", "resources": [{"name": "nvidia.com/gpu", "total": "8"}]}]
    world = queued(*POOLS.values(), cluster_queue | {"status": {"flavorsReservation": reserved}}, local_queue)

    assert world.prepared().status.plan.gpu == "A100"


def test_a_job_beyond_the_quota_says_so_and_starts_once_it_can_borrow():
    world = queued(*POOLS.values(), *queue({"h100": 2}), resources={"gpus": 4}).settle()
    assert world.state == ("Pending", "NoMatchingNodes")
    assert "the queue team has no quota for them" in world.status.message
    assert "quota in the flavor h100 is 2" in world.status.message

    world.woken.clear()
    world.put(queue({"h100": 2}, cohortName="all")[0])
    assert world.woken
    assert world.prepared().status.plan.ranks == 4


def test_every_other_flavor_is_ruled_out_by_a_label_key_of_its_own():
    nodes = gpu_nodes("A100", labels={"pool": "a100"}) + gpu_nodes("L4", labels={"small": "yes"})
    nodes += gpu_nodes("H100", labels={"pool": "h100"}) + gpu_nodes("H100", name="spot", labels={"pool": "spot"})
    flavors = [*POOLS.values(), flavor("l4", {"small": "yes"}), flavor("spot", {"pool": "spot"})]
    quota = queue(dict.fromkeys(("a100", "l4", "h100", "spot"), 8))
    world = queued(*flavors, *quota, nodes=nodes, resources={"gpuModels": ["H100"]}).prepared()

    assert {"key": "pool", "operator": "In", "values": ["h100", "spot"]} in affinity(world)
    assert {"key": "small", "operator": "NotIn", "values": ["yes"]} in affinity(world)
    assert reachable(world.status.plan, nodes) == {"h100-0", "spot-0"}


def test_a_flavors_tolerations_open_its_nodes_to_the_job_and_to_its_prepare_pod():
    taint = {"key": "team", "value": "a", "effect": "NoSchedule"}
    world = queued(flavor("own", tolerations=[taint]), *queue({"own": 8}), nodes=gpu_nodes("H100", taints=[taint]))
    prepare, _, job = world.prepared().created

    assert all(taint | {"operator": "Equal"} in pod_of(child)["spec"]["tolerations"] for child in (prepare, job))


def test_a_flavor_with_a_taint_that_the_job_does_not_tolerate_is_not_planned_for():
    reserved = flavor("h100", {"pool": "h100"}, nodeTaints=[{"key": "reserved", "effect": "NoSchedule"}])

    assert queued(POOLS["a100"], reserved, *queue({"h100": 8, "a100": 8})).prepared().status.plan.gpu == "A100"


def two_zones(**options):
    return [raw for zone in "ab" for raw in gpu_nodes("H100", 2, name=zone, labels={ZONE: zone}, **options)]


def test_under_topology_aware_scheduling_the_pods_have_no_affinity_that_kueue_cannot_read():
    objects = flavor("tas", topologyName="racks"), *queue({"tas": 32})
    world = queued(*objects, nodes=two_zones(), resources={"gpus": 2, "nodes": 2}).prepared()
    pod = pod_of(world.child)

    assert pod["spec"]["affinity"].keys() == {"nodeAffinity"}
    assert pod["metadata"]["annotations"]["kueue.x-k8s.io/podset-unconstrained-topology"] == "true"
    assert reachable(world.status.plan, world.all("Node")) == {"a-0", "a-1"}


def test_in_any_other_queue_the_zone_stays_open_until_the_pods_are_scheduled():
    nodes = two_zones() + gpu_nodes("H100", name="alone", labels={ZONE: "c"})
    world = queued(flavor("any"), *queue({"any": 32}), nodes=nodes, resources=TWO_NODES).prepared()
    (term,) = pod_of(world.child)["spec"]["affinity"]["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]

    assert term["topologyKey"] == ZONE
    assert reachable(world.status.plan, nodes) == {"a-0", "a-1", "b-0", "b-1"}


@pytest.mark.parametrize("covered", [(), (EFA, "ephemeral-storage")])
def test_pods_request_only_what_the_queue_covers(covered):
    objects = flavor("any"), *queue({"any": 32}, also=covered)
    spec = {"resources": TWO_NODES, "output": {"uri": "s3://bucket/out"}}
    world = queued(*objects, nodes=two_zones(allocatable={EFA: 4}), **spec).prepared()
    resources = container_of(world.child)["resources"]

    assert (resources["requests"] | resources["limits"]).keys() == {"cpu", "memory", "nvidia.com/gpu", *covered}
    assert world.status.plan.network == ("rdma" if covered else "tcp")
    assert any(f"have the queue team cover {EFA}" in reason for reason in world.status.plan.reasons) != bool(covered)


def test_annotations_for_a_provisioning_request_reach_the_job():
    annotation = {"provreq.kueue.x-k8s.io/maxRunDurationSeconds": "600"}
    world = queued()
    world.job["metadata"]["annotations"] = annotation | {"other": "x"}
    world.put(world.job)

    assert world.prepared().child["metadata"]["annotations"].keys() == {"finetune.dev/plan", *annotation}
