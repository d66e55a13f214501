"""A classifier that is judged by its answers, in its own job and then on new rows."""

import hashlib
import json
import shutil

import pytest

from finetune_client import Client
from support.commands import finetune
from support.tickets import REQUESTS, as_csv, tickets

pytestmark = pytest.mark.e2e

REWARDS = f"""
def is_a_label(completions, **columns):
    return [float(completion in {list(REQUESTS)}) for completion in completions]
"""


def checked_score(folder):
    """Returns the lines of predictions.jsonl and their mean score, after grading each of them again."""
    lines = [json.loads(line) for line in (folder / "predictions.jsonl").read_text().splitlines()]
    for line in lines:
        assert line["score"] == (line["answer"].strip() == line["expected"]) + 0.5 * (line["answer"] in REQUESTS)
    return lines, sum(line["score"] for line in lines) / len(lines)


def test_a_classifier_reports_its_score_and_is_evaluated_on_new_rows(workspace, tiny_model, tmp_path):
    from support.tokenizers import save_tiny_tokenizer

    rows = [(text, label) for text, label in tickets() if label in REQUESTS]
    held_out, new = rows[0::10], rows[3::10]
    workspace.add_folder("chat-model", save_tiny_tokenizer(shutil.copytree(tiny_model, tmp_path / "chat-model")))
    workspace.add_file("train.csv", as_csv(row for row in rows if row not in held_out + new))
    workspace.add_file("held-out.csv", as_csv(held_out))
    (tmp_path / "new.csv").write_text(as_csv(new))
    workspace.kubectl("create", "configmap", "graders", f"--from-literal=rewards.py={REWARDS}")
    columns = {"prompt": "text", "completion": "category"}
    workspace.submit(
        "intents",
        model={"uri": "pvc://work/chat-model"},
        dataset={"uri": "pvc://work/train.csv", "evalUri": "pvc://work/held-out.csv", "columns": columns},
        training={"maxSteps": 60, "batchSize": 8, "learningRate": 1e-2},
        graders=[{"builtin": "exact-match"}, {"function": "rewards:is_a_label", "weight": 0.5}],
        code={"uri": "configmap://graders/rewards.py"},
        generation={"maxNewTokens": 16},
    )
    progress = workspace.wait_phase("intents", "Succeeded")["progress"]

    lines, score = checked_score(workspace.path / "intents")
    assert [line["expected"] for line in lines] == [label for _, label in held_out]
    assert progress["evalMetrics"]["evalScore"] == pytest.approx(score)
    assert progress["evalMetricsBefore"]["evalScore"] == 0 < score

    client = Client(kubeconfig=workspace.kubeconfig("edit", tmp_path))
    digest = hashlib.sha256(as_csv(new).encode()).hexdigest()
    assert client.cp(tmp_path / "new.csv", "pvc://work/") == {"pvc://work/new.csv": digest}
    manifest = client.get("intents").body
    assert client.check(
        manifest, {"dataset.uri": "pvc://work/new.csv", "graders": None, "code": None, "generation": None}
    )["examples"] == len(new)
    evaluation = client.evaluate("intents", data="pvc://work/new.csv", to="pvc://work/on-new-rows", timeout=600)
    command = "kubectl", "finetune", "evaluate", "job://intents", "-n", workspace.namespace, "-o", "json"
    command += "--data", "pvc://work/new.csv", "--to", "pvc://work/by-command"
    metrics = json.loads(workspace.cluster.run(*command).stdout)
    assert evaluation.metrics == pytest.approx(metrics)

    lines, score = checked_score(workspace.path / "on-new-rows")
    assert [line["expected"] for line in lines] == [label for _, label in new]
    assert metrics["evalScore"] == pytest.approx(score)
    assert score > 0
    assert not {"model", "checkpoints"} & {entry.name for entry in (workspace.path / "on-new-rows").iterdir()}

    # The view role may create no pod, so this verdict is from the status.
    editor, viewer = f"system:serviceaccount:{workspace.namespace}:edit", workspace.kubeconfig("view", tmp_path)
    trained, evaluated = Client(kubeconfig=viewer).report("intents", evaluation.name)
    assert ("submitter" in trained, evaluated["submitter"]) == (False, editor)
    assert f" of {len(held_out)} right, against 0 before." in trained["verdict"]
    assert trained["verdict"] in finetune("ls", "--kubeconfig", viewer).out
    columns = workspace.kubectl("get", "ftj", "-o", "wide", "--kubeconfig", viewer).stdout
    assert (editor in columns, trained["verdict"] in columns) == (True, True)

    client.delete(evaluation.name)
    assert json.loads((workspace.path / "on-new-rows/run.json").read_text())["submitter"] == editor
    first, second = client.report("intents", "pvc://work/on-new-rows", html=tmp_path / "page.html")
    assert (first["verdict"], second["submitter"]) == (trained["verdict"], editor)
    assert editor in (tmp_path / "page.html").read_text()
