"""A job whose grader function has a bug keeps its training if the user does what the error says."""

import json
import re

import pytest
import yaml

from finetune_api.errors import JobError
from support.runs import TinyJob

pytestmark = pytest.mark.slow

SOURCE = """
def f(completions, trainer_state):
    return [sum(map(ord, text[0]["content"] if isinstance(text, list) else text)) / ({}) for text in completions]
"""


def failing_job(folder, step, **sections):
    """Returns a job of three steps that has failed at `step`, and its message. The code is then mended."""
    job = TinyJob.create(folder, dataset={"evalFraction": 0.2}, training={"maxSteps": 3}, **sections)
    graded = {"graders": [{"function": "rewards:f"}], "code": {"uri": "rewards.py"}, "generation": {"maxNewTokens": 4}}
    job = TinyJob.write(folder, "job", yaml.safe_load(job.manifest.read_text())["spec"] | graded)
    (folder / "rewards.py").write_text(SOURCE.format(f"trainer_state.global_step != {step}"))
    with pytest.raises(JobError, match="ZeroDivisionError") as raised:
        job.train()
    (folder / "rewards.py").write_text(SOURCE.format("1"))
    return job, raised.value.message


def test_before_step_1_the_mended_job_runs_in_the_same_output(tmp_path):
    job, message = failing_job(tmp_path, 0)

    assert message.endswith("Fix the cause and run the job again.")
    assert job.train()[0] == "exported"


@pytest.mark.parametrize(("step", "lora"), [(2, {"lora": {"rank": 4}}), (3, {})], ids=["lora", "full, last step"])
def test_the_mended_job_starts_from_the_weights_on_which_the_grader_failed(tmp_path, step, lora):
    job, message = failing_job(tmp_path, step, **lora)
    uri, steps = re.search(r"set model.uri to (\S+) and training.maxSteps to (\d+)", message).groups()
    mended = job.variant("mended", model={"uri": uri}, training={"maxSteps": int(steps)})
    unbroken = job.variant("unbroken")

    assert (mended.train()[0], unbroken.train()[0], int(steps)) == ("exported", "exported", 3 - step)
    expected = unbroken.metrics()[step - 1]
    assert mended.record()["evalLossBefore"] == pytest.approx(expected["evalLoss"], rel=1e-5)
    assert mended.record()["evalMetricsBefore"]["evalScore"] == expected["evalScore"]
    lines = [
        [json.loads(line)["line"] for line in (own.output / "predictions.jsonl").read_bytes().splitlines()]
        for own in (mended, unbroken)
    ]
    assert lines[0] == lines[1]
