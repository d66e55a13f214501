"""No cause restarts a job for ever without progress, and none that will pass ends it for good."""

import pytest

from finetune_api.progress import CheckpointReport, Progress, RuntimeReport, StepProgress
from support.placement import LLAMA_8B, LLAMA_70B, gpu_nodes, reachable, with_data
from support.world import TWO_NODES, World, failure

DISK = "The node was low on resource: ephemeral-storage. Threshold quantity: 2Gi, available: 1Gi."
MEMORY = "The node was low on resource: memory. Container trainer was using 9Gi, which exceeds its request."


def evict(world, message):
    world.pods[0]["status"] |= {"phase": "Failed", "reason": "Evicted", "message": message}
    world.put(world.pods[0])
    return world.settle().stop(*world.pods[1:])


def test_an_eviction_for_a_full_disk_counts_against_max_restarts():
    world = evict(World(resources=TWO_NODES, maxRestarts=1).running(), DISK)
    assert (*world.state, world.status.restarts) == ("Restarting", "DiskPressure", 1)

    assert evict(world.wait(10).running(), DISK).state == ("Failed", "DiskPressure")
    assert "ephemeral-storage" in world.status.message


def test_free_restarts_without_a_checkpoint_end_at_the_limit_and_one_checkpoint_starts_the_count_again():
    world = World(maxRestarts=0).running()
    for attempt in range(1, 100):
        world.progress = Progress(checkpoint=CheckpointReport(step=5, path="c")) if attempt == 10 else None
        if evict(world.settle(), MEMORY).status.phase == "Failed":
            break
        world.wait(40).running()

    assert (attempt, world.status.reason, world.status.restarts) == (30, "Disrupted", 0)
    assert "20 attempts in a row" in world.status.message


@pytest.mark.parametrize(
    ("seconds", "saved", "phase"), [(3600, 7, "Restarting"), (3500, 7, "Failed"), (3600, 0, "Failed")]
)
def test_an_earlier_crash_is_forgiven_after_an_hour_of_training_that_saved(seconds, saved, phase):
    world = World(maxRestarts=1).running()
    world.exit(world.pods[0], failure("Crashed"))
    world.wait(10).running()
    world.progress = Progress(checkpoint=CheckpointReport(step=saved, path="c"))
    world.wait(seconds).settle().exit(world.pods[0], failure("Crashed"))

    assert world.settle().status.phase == phase


def lose_gpus(world, node):
    world.running().pods[-1]["spec"]["nodeName"] = node
    world.exit(world.pods[-1], failure("GpuNotFound"))
    return world.settle().stop(*world.pods[:-1])


def test_a_node_with_a_dead_driver_is_avoided_and_a_third_one_fails_the_job():
    nodes = gpu_nodes("H100", 5)
    world = lose_gpus(World(nodes=nodes, resources=TWO_NODES, maxRestarts=0), "h100-1")
    assert (world.status.attempt.number, world.status.failure.reason) == (2, "GpuNotFound")
    assert reachable(world.status.plan, nodes) == {"h100-0", "h100-2", "h100-3", "h100-4"}

    assert lose_gpus(lose_gpus(world, "h100-2"), "h100-3").state == ("Failed", "GpuNotFound")
    assert "h100-1, h100-2, h100-3" in world.status.message


def test_a_job_that_needs_the_node_with_the_dead_driver_gives_it_time_to_be_repaired():
    world = lose_gpus(World(resources=TWO_NODES, maxRestarts=0), "h100-1")

    assert world.wait(599).state == ("Restarting", "GpuNotFound")
    assert reachable(world.wait(1).status.plan, world.all("Node")) == {"h100-0", "h100-1"}


def test_a_leaner_plan_waits_for_the_cordoned_nodes_that_it_needs():
    spare = gpu_nodes("H100", 3, name="spare", cordoned=True)
    world = World(nodes=gpu_nodes("H100", 3) + spare).prepared(with_data(LLAMA_70B, 2048))
    for _ in range(3):
        if world.status.phase == "Queued":
            world.running().exit(world.pods[0], failure("GpuOutOfMemory"))
            world.settle().stop(*world.pods[1:])
    assert world.state == ("Pending", "NoMatchingNodes")

    for raw in spare:
        raw["spec"]["unschedulable"] = False
        world.put(raw)
    assert world.settle().status.plan.nodes > 3


def test_a_job_whose_large_pool_has_gone_waits_for_it():
    large = gpu_nodes("H100")
    world = World(nodes=large + gpu_nodes("T4"), resources={"gpus": 4}).prepared(with_data(LLAMA_8B, 2048)).running()
    world.remove(large[0])
    assert world.stop(*world.pods).wait(60).state == ("Pending", "DoesNotFit")

    world.woken.clear()
    world.put(gpu_nodes("H100", name="new")[0])
    assert world.woken
    assert world.settle().status.plan.gpu == "H100"


@pytest.mark.parametrize(("asked", "waited"), [(300, 300), (2**50, 3600)])
def test_a_rate_limit_is_waited_out_for_free(asked, waited):
    world = World(maxRestarts=0).settle()
    world.exit(world.child, failure("StorageUnavailable", retry_after_seconds=asked))

    assert world.wait(waited - 1).state == ("Restarting", "StorageUnavailable")
    assert (world.wait(1).status.attempt.number, world.status.restarts) == (2, 0)


def test_the_wording_of_a_failure_does_not_make_its_restart_free():
    world = World(maxRestarts=0).settle()
    world.exit(world.child, failure("StorageUnavailable", message="cannot read 'notes (HTTP 429).jsonl'"))

    assert world.settle().state == ("Failed", "StorageUnavailable")


def test_a_new_operator_knows_from_a_field_that_an_attempt_takes_steps():
    world = World().running()
    world.progress = Progress(progress=StepProgress(step=1, total_steps=9))
    world.settle().job["status"]["message"] = "Another version's words."
    world.progress = None
    world.put(world.job)
    world.restart_operator()

    assert world.settle().status.message == "Training."


def test_a_tracker_that_fails_is_in_the_status_and_has_one_event():
    world = World().running()
    for problems in (None, ["The mlflow tracker is down."], ["The mlflow tracker is down."]):
        world.progress = Progress(runtime=RuntimeReport(attention="sdpa", tracker_problems=problems))
        world.settle()

    assert world.status.runtime.tracker_problems == problems
    assert [event.reason for event in world.events[-3:]] == ["Running", "Verified", "TrackerFailed"]


@pytest.mark.parametrize("field", ["annotations", "labels"])
def test_a_key_of_the_job_controllers_is_refused_before_any_pod(field):
    world = World(pod={field: {"batch.kubernetes.io/job-completion-index": "x"}}).settle()

    assert (*world.state, world.status.field, world.created) == ("Failed", "InvalidSpec", f"spec.pod.{field}", [])


def test_a_job_that_an_administrator_fails_loses_its_pods():
    world = World().running()
    world.job["status"]["phase"] = "Failed"
    world.put(world.job)

    assert (world.settle().all("Job"), world.status.completion_time) == ([], world.now)
