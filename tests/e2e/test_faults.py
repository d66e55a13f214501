"""One job lives through every fault in turn, and ends with the loss curve of a job that met none."""

import signal

import pytest

from support.cluster import OPERATOR_NAMESPACE, RELEASE, wait_for
from support.workspace import ONE_THREAD, Workspace, token_rows

pytestmark = pytest.mark.e2e

JOB = "survivor"
STEPS = 300
SETTINGS = {"training": {"maxSteps": STEPS, "batchSize": 4, "learningRate": 3e-4}, "checkpoint": {"everyMinutes": 0.05}}


@pytest.fixture(scope="module")
def workspace(cluster, tiny_model):
    workspace = Workspace(cluster)
    workspace.add_folder("model", tiny_model)
    workspace.add_rows("rows.jsonl", token_rows(64))
    paced = {"env": [ONE_THREAD, *workspace.slow_down()["env"]]}  # A tiny model would be done before the first fault.
    workspace.submit("reference", **SETTINGS | {"checkpoint": {}})
    workspace.submit(JOB, **SETTINGS, resources={"gpus": 0, "nodes": 2}, pod=paced)
    workspace.wait_phase("reference", "Succeeded")
    yield workspace
    workspace.remove()


def training(workspace, after=None):
    """Waits until the job trains and has a checkpoint: further than in the status `after`, if given."""

    def holds(status):
        steady = status["phase"] == "Running" and "stoppingSince" not in status["attempt"] and "reason" not in status
        return (
            steady and "checkpoint" in status and (not after or status["progress"]["step"] > after["progress"]["step"])
        )

    return workspace.wait(JOB, holds, "training", timeout=400)


def restarted(workspace, before):
    """Waits until a later attempt has resumed from a checkpoint."""

    def holds(status):
        return status["attempt"]["number"] > before["attempt"]["number"] and "resumedFromStep" in status["attempt"]

    workspace.wait(JOB, holds, "a new attempt", timeout=400)
    status = training(workspace)
    assert status["attempt"]["resumedFromStep"] >= before["checkpoint"]["step"]
    return status


def pods(workspace, status):
    found = workspace.list("pods", "-l", f"batch.kubernetes.io/job-name={status['attempt']['name']}")
    return sorted(found, key=lambda pod: pod["metadata"]["name"])


def leader(cluster):
    holder = cluster.get("-n", OPERATOR_NAMESPACE, "lease", RELEASE)["spec"].get("holderIdentity")
    return holder and cluster.get("-n", OPERATOR_NAMESPACE, "pod", holder)


def node_without_operator(cluster):
    operator = wait_for(lambda: leader(cluster), "a leader")
    return next(node for node in cluster.nodes() if node != operator["spec"]["nodeName"])


def event_reasons(workspace):
    return {event["reason"] for event in workspace.list("events", "--field-selector", f"involvedObject.name={JOB}")}


def test_a_deleted_pod_saves_and_costs_no_restart(workspace):
    before = training(workspace)
    workspace.kubectl("delete", "pod", pods(workspace, before)[1]["metadata"]["name"], "--wait=false")
    after = restarted(workspace, before)

    assert after["attempt"]["resumedFromStep"] >= before["progress"]["step"]
    assert (after["restarts"], after["disruptions"]) == (before["restarts"], before["disruptions"] + 1)


def test_a_crash_while_the_operator_is_dead_is_charged_once(cluster, workspace):
    before = training(workspace)
    victim = pods(workspace, before)[1]
    cluster.signal_pod(leader(cluster), signal.SIGKILL)
    cluster.signal_pod(victim, signal.SIGKILL)
    after = restarted(workspace, before)

    assert (after["restarts"], after["attempt"]["number"]) == (before["restarts"] + 1, before["attempt"]["number"] + 1)
    assert (after["failure"]["reason"], after["failure"]["pod"]) == ("Crashed", victim["metadata"]["name"])
    assert len(workspace.list("jobs", "-l", f"finetune.dev/job={JOB}")) == 1


def test_uninstall_failover_and_upgrade_leave_the_attempt_alone(cluster, workspace):
    before = training(workspace)
    cluster.run("helm", "uninstall", RELEASE, "-n", OPERATOR_NAMESPACE)
    with cluster.configured("operator.replicas=2", f"namespaces={{{workspace.namespace}}}"):
        training(workspace, after=workspace.status(JOB))
        first = wait_for(lambda: leader(cluster), "a leader")
        with cluster.pod_frozen(first):
            training(workspace, after=training(workspace, after=workspace.status(JOB)))
            assert leader(cluster)["metadata"]["name"] != first["metadata"]["name"]

    assert training(workspace, after=workspace.status(JOB))["attempt"]["uid"] == before["attempt"]["uid"]


def test_a_drained_node_costs_no_restart(cluster, workspace):
    before, node = training(workspace), node_without_operator(cluster)
    try:
        cluster.kubectl("drain", node, "--delete-emptydir-data", f"--pod-selector=finetune.dev/job={JOB}")
        assert workspace.wait_phase(JOB, "Pending")["reason"] == "NoMatchingNodes"
    finally:
        cluster.kubectl("uncordon", node)

    assert restarted(workspace, before)["restarts"] == before["restarts"]


def test_a_dead_node_is_not_waited_for_and_the_job_resumes_on_fewer(cluster, workspace):
    before, node = training(workspace), node_without_operator(cluster)
    with cluster.node_killed(node):
        assert workspace.wait_phase(JOB, "Pending")["reason"] == "NoMatchingNodes"
        workspace.edit(JOB, resources={"nodes": 1})
        after = restarted(workspace, before)

    assert (after["restarts"], after["plan"]["nodes"]) == (before["restarts"], 1)
    assert "NodeLost" in event_reasons(workspace)


def test_suspend_saves_and_frees_the_pods_and_the_job_resumes_elsewhere(cluster, workspace):
    before, node = training(workspace), node_without_operator(cluster)
    workspace.edit(JOB, suspend=True)
    suspended = workspace.wait_phase(JOB, "Suspended")
    assert suspended["checkpoint"]["step"] == suspended["progress"]["step"] >= before["progress"]["step"]
    assert not [pod for pod in pods(workspace, before) if pod["status"]["phase"] == "Running"]

    others = [other for other in cluster.nodes() if other != node]
    try:
        cluster.kubectl("cordon", *others)
        workspace.edit(JOB, suspend=False, resources={"nodes": 1})
        after = restarted(workspace, suspended)
    finally:
        cluster.kubectl("uncordon", *others)

    assert [pod["spec"]["nodeName"] for pod in pods(workspace, after)] == [node]
    assert after["attempt"]["resumedFromStep"] == suspended["checkpoint"]["step"]


def test_a_frozen_attempt_that_wakes_does_not_disturb_its_successor(cluster, workspace):
    before, node = training(workspace), node_without_operator(cluster)
    (old,) = [pod for pod in pods(workspace, before) if pod["spec"]["nodeName"] == node]
    with cluster.node_frozen(node):
        successor = training(workspace, after=restarted(workspace, before))
    wait_for(lambda: not cluster.get("-n", workspace.namespace, "pod", old["metadata"]["name"]), "the old pod to go")

    after = training(workspace, after=workspace.status(JOB))
    assert (after["attempt"]["uid"], after["restarts"]) == (successor["attempt"]["uid"], before["restarts"])


# Last, because nodes may flicker for a while afterwards, which only an operator that saw the outage excuses.
def test_training_goes_on_through_an_outage_of_the_api_server(cluster, workspace):
    before = training(workspace)
    checkpoints = workspace.path / JOB / "checkpoints"
    with cluster.api_down():
        seen = set()
        wait_for(lambda: seen.update(checkpoints.iterdir()) or len(seen) > 6, "checkpoints during the outage")

    assert training(workspace, after=workspace.status(JOB))["attempt"]["uid"] == before["attempt"]["uid"]


def test_the_job_ends_with_the_reference_loss_curve(workspace):
    workspace.speed_up()
    workspace.wait_phase(JOB, "Succeeded")
    curve, reference = workspace.metrics(JOB), workspace.metrics("reference")

    assert [line["step"] for line in curve] == list(range(1, STEPS + 1))
    assert [line["loss"] for line in curve] == pytest.approx([line["loss"] for line in reference], rel=1e-4)
