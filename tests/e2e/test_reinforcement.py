"""GRPO on a real model through the operator, on two nodes, with its reward function in a ConfigMap."""

import json
import signal

import pytest
from huggingface_hub import snapshot_download

from support import giving_task

pytestmark = pytest.mark.e2e

STEPS = 10


def as_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_a_real_model_learns_its_task_although_a_pod_is_killed(cluster, workspace):
    files = {"allow_patterns": ["*.json", "*.safetensors"], "ignore_patterns": ["*/*"]}
    workspace.add_folder("smollm", snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", **files))
    workspace.add_file("prompts.jsonl", as_jsonl(giving_task.rows(2 * STEPS)))
    workspace.add_file("held-out.jsonl", as_jsonl(giving_task.rows(16, held_out=True)))
    workspace.kubectl("create", "configmap", "graders", f"--from-literal=rewards.py={giving_task.REWARDS}")
    workspace.submit(
        "giver",
        model={"uri": "pvc://work/smollm"},
        dataset={"uri": "pvc://work/prompts.jsonl", "evalUri": "pvc://work/held-out.jsonl"},
        code={"uri": "configmap://graders/rewards.py"},
        training=giving_task.TRAINING | {"maxSteps": STEPS},
        monitoring={"samplesPerStep": 2, "evalEverySteps": STEPS},
        checkpoint={"everySteps": 2},
        resources={"gpus": 0, "nodes": 2},
        **giving_task.SETTINGS,
    )
    workspace.wait("giver", lambda status: "checkpoint" in status, "a checkpoint")
    cluster.signal_pod(workspace.trainer_pods()[-1], signal.SIGKILL)
    status = workspace.wait_phase("giver", "Succeeded")

    progress = status["progress"]
    print(status["message"])
    assert status["restarts"] == 1
    assert 2 <= status["attempt"]["resumedFromStep"] < STEPS
    assert progress["score"]["meanBefore"] < 0.9 < progress["evalMetrics"]["evalScore"]
    assert progress["firstReward"] < progress["reward"] == pytest.approx(float(status["summary"]["reward"]), abs=1e-3)
    samples = [json.loads(line) for line in (workspace.path / "giver/samples.jsonl").read_text().splitlines()]
    assert [line["step"] for line in samples] == [step for step in range(1, STEPS + 1) for _ in range(16)]
    assert sorted(line["line"] for line in samples[::8]) == list(range(1, 2 * STEPS + 1))
    events = workspace.list("events", "--field-selector", "involvedObject.name=giver")
    assert "AnswersTruncated" in {event["reason"] for event in events if event["type"] == "Warning"}
