"""`finetune check`."""

import json

import pytest
import yaml

from support.commands import finetune
from support.data import DataJob, jsonl, pairs


@pytest.fixture
def check(tmp_path):
    job = DataJob(tmp_path)
    spec = {"model": {"uri": "model"}, "dataset": {"uri": "pvc://data/rows.jsonl"}, "output": {"uri": "output"}}
    manifest = {"apiVersion": "finetune.dev/v1alpha1", "kind": "FineTuneJob", "spec": spec}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(manifest))

    def run(rows, *options):
        (tmp_path / "rows.jsonl").write_text(rows)
        return finetune("check", "-f", tmp_path / "job.yaml", "--mount", f"data={tmp_path}", *options)

    run.job = job
    return run


def test_json_has_the_counts_that_the_prepare_pod_reports(check):
    result = check(jsonl([*pairs(3), {"prompt": "A", "completion": ""}]), "-o", "json")

    report = json.loads(result.out)
    counts = {"format": "prompt-completion", "rows": 4, "examples": 3, "dropped": 1, "truncated": 0}
    assert report.items() >= (counts | {"tokens": 3 * 28, "trainedTokens": 3 * 9}).items()
    assert report.items() >= check.job.prepare().facts.data.to_wire().items()


def test_text_marks_the_trained_spans_and_needs_neither_weights_nor_an_output(check):
    (check.job.model / "model.safetensors").unlink()
    result = check(jsonl([{"prompt": "Say \x1b[31m[bold]", "completion": "café"}]))

    assert result.code == 0
    assert "Say ?[31m[bold]<|im_end|>\n<|im_start|>assistant\n\u27e6café<|im_end|>\u27e7" in result.out
    assert "30, of which 6 trained (20.0%)" in result.out
    assert "min 30, p50 30, p90 30, p99 30, max 30" in result.out
    assert not check.job.output.exists()


def test_a_broken_line_exits_2_with_its_place(check):
    result = check(jsonl(pairs(1)) + "{oops}\n", "-o", "json")

    assert (result.code, result.out) == (2, "")
    assert "DatasetInvalid: spec.dataset.uri: rows.jsonl, line 2: not valid JSON" in result.err
