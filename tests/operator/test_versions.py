"""An image of another version is refused, and pods and statuses from before an upgrade or a rollback are still read."""

import json
import os
import subprocess
import sys

import pytest

from finetune_api import __version__
from finetune_api.assignment import ASSIGNMENT_VARIABLE, Assignment
from finetune_api.outcome import Outcome
from finetune_trainer import __main__ as trainer
from support.cluster import REPO, unavailable
from support.placement import LLAMA_8B, job_spec, with_data
from support.world import World, variables_of

RELEASED_POD = """
import sys
from finetune_trainer import __main__ as trainer
trainer.TERMINATION_LOG = sys.argv.pop()
sys.exit(trainer.main())
"""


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


def test_partial_recomputation_reaches_the_trainer():
    world = World(lora={}).prepared(with_data(LLAMA_8B, 32_768))
    sent = Assignment.from_variable(variables_of(world.child)[ASSIGNMENT_VARIABLE])

    assert 0 < sent.plan.recomputed_percent == world.status.plan.recomputed_percent


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"operatorVersion": "9.0.0", "unheardOf": 1}, f"version {__version__}, but its pod was made by version 9.0.0"),
        ({"operatorVersion": None}, f"version {__version__}, but its pod was made by an earlier version"),
        ({"unheardOf": 1}, f"cannot read unheardOf, so it is a different build of version {__version__}"),
    ],
)
def test_an_image_refuses_the_pod_of_another_version_and_is_not_retried(change, words, tmp_path, monkeypatch):
    world = World().settle()
    sent = {key: value for key, value in (assignment_in(world.child) | change).items() if value is not None}
    monkeypatch.setenv(ASSIGNMENT_VARIABLE, json.dumps(sent))
    monkeypatch.setattr(sys, "argv", ["finetune_trainer", "prepare"])
    monkeypatch.setattr(trainer, "TERMINATION_LOG", tmp_path / "outcome")
    monkeypatch.setattr(trainer, "configure_logs", lambda: None)
    code = trainer.main()
    world.exit(world.child, (tmp_path / "outcome").read_text(), code=code)

    assert (code, *world.settle().state, world.status.field) == (1, "Failed", "InvalidSpec", "spec.pod.image")
    assert words in world.status.message
    assert "change the chart's images values and rebuild any pod.image" in world.status.message


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["prepare", "train"])
def test_an_image_of_the_last_release_refuses_the_pod_and_is_not_retried(stage, tmp_path):
    release = tmp_path / "release"
    unpacked = subprocess.run([REPO / "hack/release.sh", release], capture_output=True, text=True)
    if unpacked.returncode:
        unavailable(unpacked.stderr)
    world = World().settle() if stage == "prepare" else World().running()
    pod = world.child if stage == "prepare" else world.pods[0]
    environment = os.environ | {
        "PYTHONPATH": f"{release / 'crds'}:{release / 'trainer_image'}",
        ASSIGNMENT_VARIABLE: json.dumps(assignment_in(pod)),
    }
    command = [sys.executable, "-c", RELEASED_POD, stage, tmp_path / "outcome"]
    code = subprocess.run(command, env=environment, check=False).returncode
    world.exit(pod, (tmp_path / "outcome").read_text(), code=code)

    assert (code, *world.settle().state, world.status.field) == (1, "Failed", "InvalidSpec", "spec.pod.image")
    assert "the trainer image is older than the operator" in world.status.message
    assert "use trainer images of the operator's version" in world.status.message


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
