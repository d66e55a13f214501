"""A job that runs under the last release's chart and images lives through `helm upgrade` to this tree."""

import json

import pytest

from support.cluster import setting
from support.workspace import ONE_THREAD

pytestmark = pytest.mark.e2e

STEPS = 150
TRAINING = {"maxSteps": STEPS, "batchSize": 4, "learningRate": 3e-4, "warmupRatio": 0}


def test_a_running_job_survives_the_upgrade_and_old_images_are_refused(cluster, workspace):
    old_operator, old_trainer = setting("RELEASED_OPERATOR_IMAGE"), setting("RELEASED_TRAINER_IMAGE")
    try:
        old_images = f"images.operator={old_operator}", f"images.cpu={old_trainer}"
        cluster.install(*old_images, chart=setting("RELEASED_CHART"))
        workspace.submit("old", training=TRAINING, pod={"env": [ONE_THREAD, *workspace.slow_down()["env"]]})
        before = workspace.wait_step("old")
    finally:
        cluster.install()

    # The new operator refuses a new job on the old trainer image, and leaves the running attempt alone.
    workspace.submit("pinned", training=TRAINING, pod={"env": [ONE_THREAD], "image": old_trainer})
    workspace.submit("new", training=TRAINING, pod={"env": [ONE_THREAD]})
    after = workspace.wait_step("old", workspace.status("old")["progress"]["step"])
    assert (after["attempt"]["uid"], after["plan"]["image"]) == (before["attempt"]["uid"], old_trainer)

    # The next attempt gets the new trainer image, which opens the old one's prepared data and checkpoint.
    workspace.kubectl("delete", "pod", "-l", f"batch.kubernetes.io/job-name={after['attempt']['name']}")
    workspace.speed_up()
    done = workspace.wait_phase("old", "Succeeded")
    assert (done["plan"]["image"], done["restarts"]) == (setting("TRAINER_IMAGE"), 0)
    first_start, second_start = json.loads((workspace.path / "old/run.json").read_text())["starts"]
    assert first_start["fromStep"] == 0
    assert after["progress"]["step"] <= second_start["fromStep"] < STEPS

    refused = workspace.wait_phase("pinned", "Failed")
    assert (refused["reason"], refused["field"]) == ("InvalidSpec", "spec.pod.image")
    assert "use trainer images of the operator's version" in refused["message"]

    workspace.wait_phase("new", "Succeeded")
    curve, reference = workspace.metrics("old"), workspace.metrics("new")
    assert [line["step"] for line in curve] == list(range(1, STEPS + 1))
    assert [line["loss"] for line in curve] == pytest.approx([line["loss"] for line in reference], rel=1e-4)
