"""`finetune report`."""

import json

import pytest

from support.commands import finetune
from support.records import job_spec, run_record, step_metrics, write_run


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, rate, loss in (("slow", 1e-5, 1.9), ("fast", 1e-3, 1.2)):
        record = run_record(job_spec(training={"learningRate": rate}), eval_loss_before=2.0)
        write_run(tmp_path / folder, record, [step_metrics(1), step_metrics(2, eval_loss=loss)])
    return tmp_path


def test_two_runs_stand_side_by_side_with_the_settings_that_differ(runs):
    code, printed, _ = finetune("report", "slow", "fast", "--html", "both.html")
    rows = [" ".join(line.split()) for line in printed.splitlines()]
    assert code == 0
    assert {"slow fast", "Held-out loss 2.0000 → 1.9000 2.0000 → 1.2000", "training.learningRate 1e-05 0.001"} <= set(
        rows
    )
    assert "training.seed" not in printed
    assert "slow vs fast" in (runs / "both.html").read_text()


def test_json_is_one_object_even_while_a_line_is_being_written(runs):
    with (runs / "fast/metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 3, "lo')
    _, printed, _ = finetune("report", "pvc://models/fast", "--mount", f"models={runs}", "-o", "json")
    (summary,) = json.loads(printed)["runs"]
    assert (summary["steps"], summary["finished"], summary["evalLoss"]) == (2, False, 1.2)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["absent"], "holds no run.json"),
        (["slow/run.json"], "holds no run.json"),
        (["hf://owner/name"], "not supported"),
        (["slow", "--html", "absent/page.html"], "cannot write"),
        (["slow"] * 9, "at most 8"),
    ],
)
def test_bad_input_exits_2(runs, arguments, complaint):
    code, _, error = finetune("report", *arguments)
    assert (code, complaint in error) == (2, True)


def test_a_damaged_metrics_file_names_its_line(runs):
    with (runs / "fast/metrics.jsonl").open("a") as metrics:
        metrics.write("junk\n")
    code, _, error = finetune("report", "fast")
    assert (code, "line 3 of metrics.jsonl" in error, "pydantic" in error) == (2, True, False)


def test_runs_under_way_are_compared_with_the_steps_of_their_figures(runs):
    history = [step_metrics(1, eval_loss=1.5), step_metrics(2), step_metrics(3)]
    write_run(runs / "fast", run_record(eval_loss_before=2.0), history)
    printed = " ".join(finetune("report", "slow", "fast").out.split())
    for words in ("Evaluated at step 2 1", "It was last evaluated at step 1.", "step 2 of slow, step 1 of fast"):
        assert words in printed


def test_a_start_after_a_suspension_is_no_restart(runs):
    (killed,) = run_record().starts
    suspended = killed.model_copy(update={"seconds": 5.0})
    write_run(runs / "fast", run_record(starts=[suspended, killed, suspended, killed]), [step_metrics(1)])
    printed = " ".join(finetune("report", "fast").out.split())
    assert ("Starts 4" in printed, "Restarts" in printed) == (True, False)
    assert json.loads(finetune("report", "fast", "-o", "json").out)["runs"][0]["restarts"] == 1
