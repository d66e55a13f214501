"""The operator, the trainer images and the CLI may be of different versions."""

import json
import os
import subprocess
import sys

import pytest

from finetune_api.assignment import ASSIGNMENT_VARIABLE, RECOMPUTE_VARIABLE, Assignment
from finetune_api.outcome import Outcome
from finetune_trainer import __main__ as trainer
from support.cluster import REPO, unavailable
from support.placement import LLAMA_8B, job_spec, with_data
from support.world import World, variables_of

READ_AND_WRITE = "from finetune_api.assignment import Assignment; print(Assignment.from_environment().to_variable())"


@pytest.fixture(scope="module")
def released_api(tmp_path_factory):
    """Passes an assignment through the released finetune_api, and returns the finished process."""
    folder = tmp_path_factory.mktemp("released")
    unpacked = subprocess.run([REPO / "hack/release.sh", folder], capture_output=True, text=True)
    if unpacked.returncode:
        unavailable(unpacked.stderr)

    def run(assignment):
        environment = os.environ | {"PYTHONPATH": str(folder / "crds"), ASSIGNMENT_VARIABLE: json.dumps(assignment)}
        return subprocess.run([sys.executable, "-c", READ_AND_WRITE], env=environment, capture_output=True, text=True)

    return run


def assignment_in(pod):
    (text,) = [entry["value"] for entry in pod["spec"]["containers"][0]["env"] if entry["name"] == ASSIGNMENT_VARIABLE]
    return json.loads(text)


def test_pods_get_only_what_differs_from_the_defaults():
    uris = {"dataset": {"uri": "pvc://work/rows"}, "output": {"uri": "pvc://work/out"}}
    with_every_default = job_spec(lora={}, training={"seed": 1}, **uris).to_wire()
    sent = assignment_in(World(**with_every_default).running().pods[0])

    assert sent["spec"] == {
        "model": {"uri": "hf://a/b"},
        "dataset": {"uri": "pvc://work/rows"},
        "output": {"uri": "pvc://work/out"},
        "lora": {},
        "training": {"seed": 1},
    }
    assert (sent["plan"]["processesPerNode"], "keepGathered" in sent["plan"]) == (1, False)


@pytest.mark.parametrize("spec", [{"resources": {"gpus": 0}}, {"lora": {}}, {"lora": {}, "resources": {"gpus": 16}}])
def test_the_released_version_and_this_one_read_each_others_assignments(released_api, spec):
    sent = assignment_in(World(**spec).running().pods[0])
    echo = released_api(sent)

    assert echo.returncode == 0, echo.stderr
    assert Assignment.model_validate_json(echo.stdout) == Assignment.model_validate(sent)


def test_partial_recomputation_reaches_a_new_image_and_is_full_recomputation_in_the_released_one(
    released_api, monkeypatch
):
    world = World(lora={}).prepared(with_data(LLAMA_8B, 32_768))
    variables = variables_of(world.child)
    for name in (ASSIGNMENT_VARIABLE, RECOMPUTE_VARIABLE):
        monkeypatch.setenv(name, variables[name])

    assert 0 < Assignment.from_environment().plan.recomputed_percent == world.status.plan.recomputed_percent
    echo = released_api(json.loads(variables[ASSIGNMENT_VARIABLE]))
    assert echo.returncode == 0, echo.stderr
    assert json.loads(echo.stdout)["plan"]["activationCheckpointing"]


TOO_NEW = [
    ({"spec": {"training": {"unheardOf": 1}}}, "spec.training.unheardOf", "does not know spec.training.unheardOf;"),
    ({"spec": {"resources": {"gpus": "all"}}}, "spec.resources.gpus", "the value of spec.resources.gpus;"),
    ({"unheardOf": 1}, "spec.pod.image", "does not know unheardOf;"),
]


def too_new(change):
    return {"name": "job"} | change | {"spec": job_spec().model_dump(exclude_defaults=True) | change.get("spec", {})}


@pytest.mark.parametrize(("change", "field", "words"), TOO_NEW)
def test_an_image_names_what_it_does_not_know_and_is_not_retried(change, field, words, tmp_path, monkeypatch):
    monkeypatch.setenv(ASSIGNMENT_VARIABLE, json.dumps(too_new(change)))
    monkeypatch.setattr(sys, "argv", ["finetune_trainer", "prepare"])
    monkeypatch.setattr(trainer, "TERMINATION_LOG", tmp_path / "outcome")
    monkeypatch.setattr(trainer, "configure_logs", lambda: None)
    code = trainer.main()
    world = World().settle()
    world.exit(world.child, Outcome.model_validate_json((tmp_path / "outcome").read_bytes()), code=code)

    assert (code, *world.settle().state, world.status.field) == (1, "Failed", "InvalidSpec", field)
    assert words in world.status.message


@pytest.mark.parametrize(("change", "field", "words"), TOO_NEW)
def test_the_traceback_of_a_released_image_gives_the_same_verdict(released_api, change, field, words):
    world = World().settle()
    world.exit(world.child, released_api(too_new(change)).stderr[-2048:])

    assert (*world.settle().state, world.status.field) == ("Failed", "InvalidSpec", field)
    assert words in world.status.message


def test_an_unknown_reason_from_a_pod_keeps_its_message_and_its_checkpoint():
    world = World(maxRestarts=0).running()
    failure = {"reason": "Overheated", "message": "open a window", "field": "spec.resources", "degrees": 99}
    progress = {"checkpoint": {"step": 7, "path": "c"}}
    world.exit(world.pods[0], json.dumps({"result": "failed", "failure": failure, "progress": progress}))
    status = world.settle().status

    assert (status.reason, status.field, status.checkpoint.step) == ("Crashed", "spec.resources", 7)
    assert "Overheated: open a window" in status.message


def test_a_job_that_a_newer_operator_failed_keeps_its_reason_and_still_expires():
    world = World(ttlSecondsAfterFinished=5).running()
    cause = {"reason": "Overheated", "message": "open a window"}
    world.job["status"] |= cause | {"phase": "Failed", "completionTime": world.now.isoformat(), "failure": cause}
    world.job["status"]["degrees"] = 99
    world.put(world.job)
    world.restart_operator()

    assert world.wait(5).cleanup.job_expired
    assert (world.job["status"]["reason"], world.job["status"]["failure"]) == ("Overheated", cause)


def test_a_job_with_an_unreadable_part_in_its_status_is_still_followed_to_its_end():
    world = World().running()
    world.job["status"]["plan"]["attention"] = "flash_attention_9"
    world.put(world.job)
    world.restart_operator()
    world.exit(world.pods[0], Outcome(result="exported"), code=0)

    assert world.settle().status.phase == "Succeeded"
