"""From apply to the end: phases, waiting, suspension, deadline and TTL."""

import pytest

from finetune_api.outcome import Outcome
from finetune_api.progress import CheckpointReport, Progress, RuntimeReport, RunWarning, StepProgress
from finetune_operator.decisions.decide import decide
from support.placement import gpu_nodes
from support.world import FACTS, TWO_NODES, World, failure

EXPORTED = Outcome(result="exported", progress=Progress(progress=StepProgress(step=9, total_steps=9, loss=0.5)))


def conditions(world):
    return {condition.type: (condition.status, condition.reason) for condition in world.status.conditions}


def test_a_job_passes_through_each_phase_and_tells_its_story():
    world = World(resources=TWO_NODES).settle()
    assert world.state == ("Preparing", None)
    assert world.prepared().state == ("Queued", None)
    assert world.running().state == ("Running", None)
    world.exit(world.pods[0], EXPORTED, code=0)

    assert world.settle().state == ("Succeeded", None)
    assert [event.reason for event in world.events] == ["Preparing", "Prepared", "Planned", "Running", "Succeeded"]
    assert (conditions(world)["Succeeded"][0], conditions(world)["Failed"][0]) == ("True", "False")
    assert (world.status.model_uri, world.status.facts) == ("pvc://work/out/model", FACTS)
    assert world.status.summary.to_wire() == {"gpus": "16xH100", "step": "9/9", "loss": "0.5"}


@pytest.mark.parametrize("hangs", [False, True])
def test_success_waits_a_while_for_the_first_pods_final_figures(hangs):
    world = World(resources=TWO_NODES).running()
    world.exit(world.pods[1], Outcome(result="exported"), code=0)
    assert world.wait(5).status.phase == "Running"

    if not hangs:
        world.exit(world.pods[0], EXPORTED, code=0)
    status = world.wait(65 if hangs else 0).status
    assert (status.phase, status.summary.step) == ("Succeeded", None if hangs else "9/9")


def test_a_finished_output_needs_no_trainer():
    world = World().settle()
    world.exit(world.child, EXPORTED, code=0)

    assert world.settle().state == ("Succeeded", None)
    assert not world.all("Job")


@pytest.mark.parametrize("outcome", [EXPORTED, failure("NonFiniteLoss")])
def test_a_final_phase_outlives_its_children_and_any_edit(outcome):
    world = World().running()
    world.exit(world.pods[0], outcome)
    state, created = world.settle().state, len(world.created)
    assert world.wait(3600).all("Job"), "kept for its logs"

    for child in world.all("Job") + world.all("Pod"):
        world.remove(child)
    world.restart_operator()
    world.edit(suspend=True).edit(suspend=False, maxRestarts=9)

    assert (world.state, len(world.created), world.status.observed_generation) == (state, created, 3)


def test_a_pod_that_lingers_after_success_is_removed():
    world = World(resources=TWO_NODES).running()
    world.exit(world.pods[0], EXPORTED, code=0)

    assert world.wait(30).all("Job")
    assert not world.wait(60).all("Job")


def test_a_job_waits_for_a_node_and_is_woken_by_one():
    world = World(nodes=[], resources={"vendor": "amd"}).settle()
    assert (world.status.phase, conditions(world)["Planned"]) == ("Pending", ("False", "NoMatchingNodes"))
    assert not world.created

    world.woken.clear()
    world.put(gpu_nodes("MI300X")[0])
    assert world.woken == [world.job["metadata"]["uid"]]
    assert world.prepared().status.plan.resource_name == "amd.com/gpu"


def test_a_claim_in_pod_volumes_is_waited_for_too():
    world = World(pod={"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "late"}}]}).settle()
    assert (*world.state, world.status.field) == ("Pending", "ClaimNotFound", "spec.pod.volumes")

    world.add_claim("late")
    assert world.settle().status.phase == "Preparing"


def test_a_single_node_claim_on_two_nodes_is_refused_before_any_pod():
    world = World(claim=False, resources=TWO_NODES)
    world.add_claim("work", "ReadWriteOnce")

    assert world.settle().state == ("Failed", "StorageNotShared")
    assert "work" in world.status.message
    assert not world.created


def test_an_unbound_claim_pins_prepare_and_its_volume_then_decides_the_pool():
    zone = "topology.kubernetes.io/zone"
    world = World(claim=False, nodes=gpu_nodes("H100", labels={zone: "a"}) + gpu_nodes("MI300X", labels={zone: "b"}))
    world.add_claim("work", "ReadWriteOnce", volume=None)
    prepare = world.settle().child["spec"]
    assert prepare["affinity"]["nodeAffinity"]
    assert not prepare["containers"][0]["resources"]["limits"]

    shared = World(claim=False)
    shared.add_claim("work", "ReadWriteMany", volume=None)
    assert not shared.settle().child["spec"]["affinity"]

    for name, gpu in (("a", "H100"), ("b", "MI300X")):
        terms = [{"matchExpressions": [{"key": zone, "operator": "In", "values": [name]}]}]
        affinity = {"nodeAffinity": {"required": {"nodeSelectorTerms": terms}}}
        world = World(nodes=gpu_nodes("H100", labels={zone: "a"}) + gpu_nodes("MI300X", labels={zone: "b"}))
        world.put({"kind": "PersistentVolume", "metadata": {"name": "volume"}, "spec": affinity})
        assert world.prepared().status.plan.gpu == gpu


def test_progress_fills_the_columns_and_a_fallback_becomes_an_event():
    world = World().running()
    world.progress = Progress(
        runtime=RuntimeReport(attention="sdpa", notes=["flash_attention_3 is not installed."]),
        progress=StepProgress(step=3, total_steps=50, loss=1.234567, tokens_per_second=1999.6, seconds_left=3900),
    )
    columns = world.settle().settle().status.summary

    assert (columns.step, columns.loss, columns.time_left, columns.tokens_per_second) == (
        "3/50",
        "1.235",
        "1h05m",
        "2000",
    )
    assert [(e.reason, e.message) for e in world.events if e.warning] == [("Fallback", world.progress.runtime.notes[0])]


def test_what_a_server_cannot_take_is_a_warning_and_part_of_the_success_message():
    note = "vLLM cannot load this adapter. Set output.merged to true, and serve merged/."
    world = World().running()
    progress = Progress(runtime=RuntimeReport(attention="sdpa", serving_note=note))
    world.exit(world.pods[0], Outcome(result="exported", progress=progress), code=0)

    assert world.settle().state == ("Succeeded", None)
    assert world.status.message.endswith(note)
    assert [(event.reason, event.message) for event in world.events if event.warning] == [("ServingLimit", note)]


def test_suspend_waits_for_the_save_and_resume_plans_afresh():
    world = World(resources=TWO_NODES).running().edit(suspend=True)
    assert world.state == ("Running", "Suspended")
    assert not world.all("Job")
    assert not world.killed_early

    saved = Outcome(result="interrupted", progress=Progress(checkpoint=CheckpointReport(step=7, path="checkpoints/7")))
    assert world.stop(*world.pods, outcome=saved).state == ("Suspended", None)
    assert world.status.checkpoint.step == 7

    status = world.edit(suspend=False, resources={"gpus": 4}).status
    assert (status.attempt.number, status.plan.ranks, status.restarts, status.disruptions) == (2, 4, 0, 0)


def test_a_job_created_suspended_starts_nothing_and_its_deadline_does_not_run():
    world = World(suspend=True, activeDeadlineSeconds=60).wait(600)
    assert (world.status.phase, world.created) == ("Suspended", [])

    assert world.edit(suspend=False).running().wait(59).status.phase == "Running"
    assert world.wait(1).state == ("Failed", "DeadlineExceeded")
    assert not world.all("Job")


def test_the_ttl_counts_from_the_end():
    world = World(ttlSecondsAfterFinished=100).running().wait(500)
    world.exit(world.pods[0], EXPORTED, code=0)

    assert not world.wait(99).cleanup.job_expired
    assert world.wait(1).cleanup.job_expired


@pytest.mark.parametrize("stage", ["prepare", "train"])
def test_an_operator_killed_between_create_and_status_write_picks_the_attempt_up(stage):
    world = World(suspend=stage == "prepare")
    if stage == "train":
        world.running().edit(suspend=True).stop(*world.pods)
    world.job["spec"]["suspend"] = False
    world.put(world.job)
    decision = decide(world.observe())
    child = world.put(decision.create[-1])
    created = len(world.created)

    world.restart_operator()
    status = world.settle().status

    assert (status.attempt.uid, status.plan, len(world.created)) == (
        child["metadata"]["uid"],
        decision.status.plan,
        created,
    )


def test_a_spec_that_the_schema_let_through_fails_with_its_field():
    world = World(dataset={"uri": "pvc://Not_A_Name/rows"}).settle()

    assert (*world.state, world.status.field) == ("Failed", "InvalidSpec", "spec.dataset.uri")


def test_defaults_from_a_newer_crd_do_not_fail_a_running_job():
    assert World().running().edit(checkpoint={"addedLater": True}).state == ("Running", None)


def test_each_warning_about_sampled_answers_is_posted_once_and_stays():
    tied, truncated = (RunWarning(reason=reason, message="Do this.") for reason in ("GroupsTied", "AnswersTruncated"))

    def at(step, *warnings):
        steps = StepProgress(step=step, total_steps=9, reward=0.123456, warnings=list(warnings) or None)
        return Progress(progress=steps)

    world = World().running()
    world.progress = at(5, tied)
    assert world.settle().status.summary.reward == "0.1235"
    world.restart_operator()
    world.progress = None
    world.stop(*world.pods)
    world.wait(600)
    world.running()
    world.progress = at(3)  # The checkpoint is older than the warning.
    assert (world.settle().status.progress.step, world.status.progress.warnings) == (3, [tied])
    world.progress = at(5, tied)
    world.settle().exit(world.pods[0], Outcome(result="exported", progress=at(9, tied, truncated)), code=0)

    assert world.settle().state == ("Succeeded", None)
    assert world.status.message.startswith("The mean reward was 0.1235 in step 9.")
    assert [event.reason for event in world.events if event.message == "Do this."] == ["GroupsTied", "AnswersTruncated"]
