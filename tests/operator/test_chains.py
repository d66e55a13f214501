"""Jobs that start from other jobs, jobs that are told to stop, and what a success says."""

import re

import pytest

from finetune_api.assignment import ASSIGNMENT_VARIABLE, Assignment
from finetune_api.outcome import Outcome
from finetune_api.progress import Progress, ScoreReport, StepProgress
from finetune_api.reasons import Reason
from finetune_operator.inputs.records import STOP_ANNOTATION
from finetune_operator.manifests.pod import missing_annotations
from support.world import FACTS, World, failure, pod_of, variables_of


def put_job(world, name, phase=None, model="hf://a/b", namespace="ml"):
    spec = {"model": {"uri": model}, "dataset": {"uri": "pvc://work/rows"}, "output": {"uri": f"pvc://work/{name}/"}}
    metadata = {"namespace": namespace, "name": name, "generation": 1, "uid": f"{namespace}-{name}"}
    status = {"phase": phase} if phase else {}
    return world.put({"kind": "FineTuneJob", "metadata": metadata, "spec": spec, "status": status})


def assignment_of(world):
    return Assignment.from_variable(variables_of(world.child)[ASSIGNMENT_VARIABLE])


def test_a_job_waits_for_its_parent_and_then_no_longer_needs_it():
    world = World(model={"uri": "job://first"})
    put_job(world, "first", "Succeeded", namespace="other")
    assert (world.settle().state, "does not exist" in world.status.message) == (("Pending", "WaitingForJob"), True)
    put_job(world, "first", "Running")
    assert (world.settle().state, world.created) == (("Pending", "WaitingForJob"), [])
    assert not any(event.warning for event in world.events)

    world.woken.clear()
    parent = put_job(world, "first", "Succeeded")
    assert world.job["metadata"]["uid"] in world.woken
    assert assignment_of(world.settle()).spec.model.uri == "pvc://work/first"

    world.remove(parent)
    world.restart_operator()
    assert assignment_of(world.prepared()).spec.model.uri == "pvc://work/first"


@pytest.mark.parametrize(("loss", "state"), [(1.5, ("Preparing", None)), (0.5, ("Failed", "ModelNotFound"))])
def test_a_job_does_not_start_from_another_run_that_has_taken_its_parents_output(loss, state):
    world = World(model={"uri": "job://first"})
    first, later = (put_job(world, name, "Succeeded") for name in ("first", "later"))
    progress = {"step": 4, "totalSteps": 4, "loss": 1.5}
    world.put(
        first | {"status": {"phase": "Succeeded", "progress": progress, "completionTime": "2026-01-01T00:00:00Z"}}
    )
    status = {"phase": "Succeeded", "progress": progress | {"loss": loss}, "startTime": "2026-01-02T00:00:00Z"}
    world.put(later | {"spec": first["spec"], "status": status})
    assert world.settle().state == state


def test_a_job_fails_with_its_parent():
    world = World(model={"uri": "job://first"})
    put_job(world, "first", "Failed")
    assert (world.settle().state, "submit --replace" in world.status.message) == (("Failed", "ParentFailed"), True)


@pytest.mark.parametrize(
    ("links", "state"),
    [
        ({"job": "job"}, ("Failed", "InvalidSpec")),
        ({"job": "a", "a": "b", "b": "job"}, ("Failed", "InvalidSpec")),
        ({"job": "a", "a": "b", "b": "a"}, ("Pending", "WaitingForJob")),
    ],
)
def test_the_jobs_of_a_loop_are_refused(links, state):
    world = World(model={"uri": f"job://{links['job']}"})
    for name in links.keys() - {"job"}:
        put_job(world, name, model=f"job://{links[name]}")
    assert world.settle().state == state


def test_the_status_says_how_far_the_reference_has_got():
    world = World(training={"objective": "dpo"}).running()
    scoring = {"description": "the rows with the teacher", "percent": 30}
    world.progress = Progress(progress=StepProgress(step=0, total_steps=9, scoring=scoring))
    assert world.settle().status.message == "Scoring the rows with the teacher: 30%."
    world.progress = Progress.model_validate({"progress": {"step": 0, "totalSteps": 9, "referencePercent": 40}})
    assert world.settle().status.message == "Scoring the pairs with the reference model: 40%."

    world.progress = Progress(progress=StepProgress(step=1, total_steps=9))
    assert "reference" not in world.settle().status.message


def exported(world, **progress):
    report = Progress(progress=StepProgress(**{"step": 4, "total_steps": 9} | progress))
    world.exit(world.running().pods[0], Outcome(result="exported", progress=report), code=0)
    return world.settle()


def test_a_job_of_no_steps_claims_no_training_and_no_model():
    world = World(training={"maxSteps": 0}, graders=[{"builtin": "exact-match"}])
    data = {"examples": 0, "tokens": 0, "trained_tokens": 0, "eval_examples": 24, "graded_rows": 24}
    world.prepared(FACTS.model_copy(update={"data": FACTS.data.model_copy(update=data)}))
    progress = Progress(progress=StepProgress(step=0, total_steps=0, eval_loss=0.5, eval_loss_before=0.5))
    world.progress = progress
    world.running().settle()
    world.exit(world.pods[0], Outcome(result="exported", progress=progress), code=0)

    assert (world.settle().state, world.status.model_uri) == (("Succeeded", None), None)
    assert world.status.plan.sampling
    said = " ".join(event.message for event in world.events).replace("trainer", "")
    assert "24 held-out examples" in said
    assert "/predictions.jsonl" in said
    assert not re.search("(?i)train|export|tuned|checkpoint|base", said)


def test_a_job_does_not_wait_for_a_parent_that_only_evaluates():
    world = World(model={"uri": "job://first"})
    first = put_job(world, "first", "Running")
    world.put(
        first
        | {"spec": first["spec"] | {"training": {"maxSteps": 0}}, "metadata": first["metadata"] | {"generation": 2}}
    )

    assert (world.settle().state, "only evaluates" in world.status.message) == (("Failed", "ModelNotFound"), True)


def test_a_job_outlives_its_ttl_until_the_next_stage_has_read_it():
    world = World(ttlSecondsAfterFinished=0)
    waiting = put_job(world, "second", model="job://job")
    assert not exported(world).cleanup.job_expired

    world.woken.clear()
    world.put(waiting | {"status": {"parentUri": "pvc://work/out"}})
    assert world.job["metadata"]["uid"] in world.woken
    assert world.settle().cleanup.job_expired


def test_the_claim_of_an_adapters_base_is_mounted_once_the_prepare_pod_names_it():
    world = World()
    world.exit(world.settle().child, failure(Reason.CLAIM_NOT_FOUND, claim="models"))
    assert world.settle().state == ("Pending", "ClaimNotFound")

    world.add_claim("models")
    pod = pod_of(world.prepared().child)["spec"]
    assert {"claimName": "models", "readOnly": True} in [
        volume.get("persistentVolumeClaim") for volume in pod["volumes"]
    ]
    assert assignment_of(world).claims["models"] in [
        mount["mountPath"] for mount in pod["containers"][0]["volumeMounts"]
    ]
    assert world.status.restarts == 0


def test_a_running_job_is_told_to_stop_through_its_pod():
    world = World().running()

    def untold():
        observed = world.observe()
        return missing_annotations(observed.job, observed.pods_of(world.status.attempt)[0])

    assert untold() == {}
    assert world.edit(stop=True).state == ("Running", None)
    assert (untold(), world.status.attempt.number) == ({STOP_ANNOTATION: "true"}, 1)


def test_pods_from_before_an_upgrade_are_replaced_by_ones_that_stop():
    world = World().running()
    del world.pods[0]["metadata"]["annotations"][STOP_ANNOTATION]
    world.put(world.pods[0])
    world.edit(stop=True).stop(*world.pods)

    assert (world.status.attempt.number, world.status.restarts, assignment_of(world).spec.stop) == (2, 0, True)


def test_a_suspended_job_starts_once_more_to_stop():
    world = World().running()
    assert world.edit(suspend=True).stop(*world.pods).state == ("Suspended", None)
    assert assignment_of(world.edit(stop=True)).spec.stop


def test_a_success_opens_with_its_verdict():
    world = exported(World(), eval_loss_before=5.4, eval_loss=0.07, ended_by="stop")

    assert world.state == ("Succeeded", None)
    assert world.status.message.startswith("The held-out loss fell from 5.4 to 0.07. It was stopped at step 4 of 9. ")


def test_a_result_that_is_worse_than_its_base_is_a_warning():
    world = exported(World(), eval_loss_before=11, eval_loss=4596)

    assert world.state == ("Succeeded", "WorseThanBase")
    assert [(event.reason, event.warning) for event in world.events[-2:]] == [
        ("Succeeded", False),
        ("WorseThanBase", True),
    ]
    assert all("worse than its base" in event.message for event in world.events[-2:])


def test_a_job_of_no_steps_shows_its_score_and_names_no_model():
    world = World(training={"maxSteps": 0}, graders=[{"builtin": "exact-match"}])
    score = ScoreReport(rows=24, graded=24, graded_before=24, mean=0.75, mean_before=0.75, right=18, right_before=18)
    world = exported(world, step=0, total_steps=0, score=score)

    assert (world.state, world.status.summary.score, world.status.model_uri) == (("Succeeded", None), "18/24", None)
    assert world.events[-1].message.startswith("18 of 24 right. The report is ")
