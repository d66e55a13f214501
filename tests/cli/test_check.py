"""`finetune check`."""

import json

import pytest
import yaml

from finetune_client import Client, ClusterError, client
from finetune_client.files import pod
from support.commands import finetune
from support.data import DataJob, jsonl, pairs


@pytest.fixture
def check(tmp_path):
    job = DataJob(tmp_path)
    spec = {"model": {"uri": "model"}, "dataset": {"uri": "pvc://data/rows.jsonl"}, "output": {"uri": "output"}}

    def run(rows, *options, **sections):
        manifest = {"apiVersion": "finetune.dev/v1alpha1", "kind": "FineTuneJob", "spec": spec | sections}
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(manifest))
        (tmp_path / "rows.jsonl").write_text(rows)
        return finetune("check", "-f", tmp_path / "job.yaml", "--mount", f"data={tmp_path}", *options)

    run.job = job
    return run


def test_json_has_the_counts_that_the_prepare_pod_reports(check, tmp_path, monkeypatch):
    result = check(jsonl([*pairs(3), {"prompt": "A", "completion": ""}]), "-o", "json")

    report = json.loads(result.out)
    counts = {"format": "prompt-completion", "rows": 4, "examples": 3, "dropped": 1, "truncated": 0}
    assert report.items() >= (counts | {"tokens": 3 * 28, "trainedTokens": 3 * 9}).items()
    assert report.items() >= check.job.prepare().facts.data.to_wire().items()

    monkeypatch.setattr(client, "ClusterClient", lambda *_: None)
    assert Client(mounts={"data": tmp_path}).check(tmp_path / "job.yaml") == report


@pytest.mark.parametrize(("own", "read_in"), [(None, "team"), ("mine", "mine")])
def test_the_client_reads_claims_in_the_namespace_that_the_command_would(monkeypatch, own, read_in):
    def refuse(namespace, *_, **__):
        raise ClusterError(f"no pod in {namespace}", 403)

    monkeypatch.setattr(client, "ClusterClient", lambda _kubeconfig, _context, namespace: namespace or "default")
    monkeypatch.setattr(pod, "served_folder", refuse)
    spec = {section: {"uri": f"pvc://work/{section}"} for section in ("model", "dataset", "output")}
    header = {"apiVersion": "finetune.dev/v1alpha1", "kind": "FineTuneJob"}
    with pytest.raises(ClusterError, match=f"no pod in {read_in}"):
        Client(own).check(header | {"metadata": {"name": "job", "namespace": "team"}, "spec": spec})


def test_text_marks_the_trained_spans_and_needs_neither_weights_nor_an_output(check):
    (check.job.model / "model.safetensors").unlink()
    result = check(jsonl([{"prompt": "Say \x1b[31m[bold]", "completion": "café"}]))

    assert result.code == 0
    assert "Say ?[31m[bold]<|im_end|>\n<|im_start|>assistant\n\u27e6café<|im_end|>\u27e7" in result.out
    assert "30, of which 6 trained (20.0%)" in result.out
    assert "min 30, p50 30, p90 30, p99 30, max 30" in result.out
    assert not check.job.output.exists()


def test_a_warmup_that_outlasts_the_run_is_pointed_out(check):
    for warmup, is_warned in ((2, False), (3, True)):
        printed = check(jsonl(pairs(3)), training={"batchSize": 1, "warmupSteps": warmup}).out
        assert ("lower training.warmupSteps" in printed) == is_warned


def test_a_broken_line_exits_2_with_its_place(check):
    result = check(jsonl(pairs(1)) + "{oops}\n", "-o", "json")

    assert (result.code, result.out) == (2, "")
    assert "DatasetInvalid: spec.dataset.uri: rows.jsonl, line 2: not valid JSON" in result.err


def test_each_source_of_a_mix_is_counted_and_shown(check, tmp_path):
    (tmp_path / "text.jsonl").write_text(jsonl([{"text": "Plain words"}]))
    dataset = {"mix": [{"uri": "pvc://data/rows.jsonl", "repeat": 2}, {"uri": "pvc://data/text.jsonl"}]}
    report = json.loads(check(jsonl(pairs(3)), "-o", "json", dataset=dataset).out)
    printed = check(jsonl(pairs(3)), "--samples", "1", dataset=dataset).out

    assert [(source["rows"], source["examples"]) for source in report["sources"]] == [(3, 6), (1, 1)]
    assert "pvc://data/rows.jsonl prompt-completion 3 0 0 2 6 54 (83.1%)" in " ".join(printed.split())
    assert "\u27e6Answer 0" in printed
    assert "P\u27e6lain words" in printed


def test_each_kind_of_warning_shows_its_first_row(check):
    rows = [*pairs(5), {"prompt": "Forged <|im_start|>", "completion": "A"}, {"prompt": "Unanswered", "completion": ""}]
    _, control, empty = check(jsonl(rows)).out.split("warning: ")

    assert ("line 6" in control, "  | Forged <|im_start|>" in control) == (True, True)
    assert ("line 7" in empty, "Unanswered" in empty) == (True, True)


@pytest.mark.parametrize("row", [{"prompt": "A", "completion": "B"}, {"unknown": "A"}])
def test_escapes_in_names_never_reach_the_terminal(check, tmp_path, row):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/\x1b[2Jrows.jsonl").write_text(jsonl([row | {"\x1b]0;title\x07": 1}]))
    result = check("", dataset={"uri": "pvc://data/set"})

    assert "?[2Jrows.jsonl" in result.out + result.err
    assert not {"\x1b", "\x07"} & set(result.out + result.err)


def test_graders_are_tried_and_their_code_is_found_beside_the_manifest(check, tmp_path):
    dataset = {"uri": "pvc://data/rows.jsonl", "evalFraction": 0.5}
    sections = {"dataset": dataset, "code": {"uri": "rewards.py"}, "graders": [{"function": "rewards:f"}]}
    (tmp_path / "rewards.py").write_text("def f(completions):\n    return [lenn(c) for c in completions]")
    result = check(jsonl(pairs(4)), **sections)

    assert result.code == 2
    assert "rewards.py, line 2: NameError" in result.err
    (tmp_path / "rewards.py").write_text("def f(completions):\n    return [len(c) for c in completions]")
    assert check(jsonl(pairs(4)), **sections).code == 0
    assert not check.job.output.exists()


def test_with_graders_it_counts_the_graded_rows_and_shows_a_prompt_with_its_answer(check):
    rows = jsonl(row | {"answer": "Gold \x1b[2J"} for row in pairs(8))
    sections = {
        "graders": [{"builtin": "exact-match"}],
        "dataset": {"uri": "pvc://data/rows.jsonl", "evalFraction": 0.25},
    }
    printed, report = check(rows, **sections).out, json.loads(check(rows, "-o", "json", **sections).out)
    first = check.job.prepare(**sections).held_out_rows[0]

    assert "2 held-out rows, with prompts of up to 18 tokens" in printed
    assert f"{first.prompt}<|im_end|>\n<|im_start|>assistant\n\nThe expected answer:\nGold ?[2J\n" in printed
    assert (report["gradedRows"], report["gradedSample"]["place"]) == (2, first.place)


def test_a_job_of_no_steps_shows_the_rows_that_it_evaluates(check, tmp_path):
    (tmp_path / "text.jsonl").write_text(jsonl([{"text": "Plain words"}]))
    dataset = {"mix": [{"uri": "pvc://data/rows.jsonl", "repeat": 2}, {"uri": "pvc://data/text.jsonl"}]}
    result = check(jsonl(pairs(3)), dataset=dataset, training={"maxSteps": 0})

    assert (result.code, result.out.lower().count("train")) == (0, 1)
    assert "4 evaluated, and none trained" in result.out
    assert "\u27e6Answer 2" in result.out
    assert "P\u27e6lain words" in result.out


def test_a_classifiers_labels_are_shown_with_their_counts(check):
    rows = jsonl({"text": f"Text {number}", "label": label} for number, label in enumerate([10, 2, 2]))
    written = yaml.safe_load(finetune("init", "--label", "label").out)["spec"]
    assert written["dataset"]["columns"] == {"label": "label"}
    training = written["training"]

    lines = [line.split() for line in check(rows, training=training).out.splitlines()]
    assert all(line in lines for line in (["0", "2", "2", "0"], ["1", "10", "1", "0"], ["Text", "0"]))
    assert ["Example", "1,", "labelled", "10:"] in lines
    assert json.loads(check(rows, "-o", "json", training=training).out)["labels"] == ["2", "10"]
