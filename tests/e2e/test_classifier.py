"""A classifier that is trained through the operator, and then used with stock transformers."""

import json
import os

import pytest

from support.tickets import as_csv, tickets

pytestmark = pytest.mark.e2e


def encoder_and_training(folder):
    """FINETUNE_E2E_ENCODER may name the folder of a published encoder, to train in place of a tiny one."""
    if published := os.environ.get("FINETUNE_E2E_ENCODER"):
        return published, {"epochs": 4, "learningRate": 3e-4}
    from support.models import save_tiny_model
    from support.tokenizers import save_tiny_tokenizer

    tiny = save_tiny_tokenizer(save_tiny_model(folder, "bert"), pad_token="<|endoftext|>", adds_bos=True)
    return tiny, {"maxSteps": 40, "batchSize": 8, "learningRate": 3e-3}


def test_stocks_pipeline_gets_the_accuracy_that_the_job_reports(workspace, tmp_path):
    from transformers import pipeline

    rows = tickets()
    held_out = rows[::5]
    encoder, training = encoder_and_training(tmp_path / "encoder")
    workspace.add_folder("encoder", encoder)
    workspace.add_file("train.csv", as_csv(row for row in rows if row not in held_out))
    workspace.add_file("held-out.csv", as_csv(held_out))
    workspace.submit(
        "intents",
        model={"uri": "pvc://work/encoder"},
        dataset={"uri": "pvc://work/train.csv", "evalUri": "pvc://work/held-out.csv"},
        training={"objective": "classification"} | training,
    )
    status = workspace.wait_phase("intents", "Succeeded")
    print(status["message"])

    classify = pipeline("text-classification", str(workspace.path / "intents/model"), device="cpu")
    labels = [result["label"] for result in classify([text for text, _ in held_out], batch_size=16)]
    accuracy = sum(label == expected for label, (_, expected) in zip(labels, held_out, strict=True)) / len(held_out)
    print(f"Stock's pipeline gets {accuracy:.4f} on {len(held_out)} rows")
    lines = [json.loads(line) for line in (workspace.path / "intents/predictions.jsonl").read_text().splitlines()]
    assert [line["answer"] for line in lines] == labels
    assert status["progress"]["evalMetrics"]["evalAccuracy"] == pytest.approx(accuracy)
    assert accuracy > 0.75
    assert "intents/predictions.jsonl" in status["message"]
