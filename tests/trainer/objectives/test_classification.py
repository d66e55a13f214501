"""A classifier from its rows to its export, against stock transformers."""

import io
import json

import pytest
import torch
from peft import AutoPeftModelForSequenceClassification
from transformers import AutoTokenizer, pipeline

from finetune_api.verdict import verdict
from finetune_trainer.preparation.records import open_prepared
from finetune_trainer.training.trainer import Trainer
from support.classifiers import loss_and_gradients, stock_at
from support.commands import finetune
from support.data import jsonl
from support.engines import record_steps
from support.labelled import LETTERS, classifier_job, labelled_rows, predictions
from support.ranks import run_ranks
from support.runs import Killed, TinyJob, kill_at
from support.stock import assert_matches_stock

pytestmark = pytest.mark.slow

NAMES = sorted(LETTERS)
HELD_OUT = [*labelled_rows(20, seed=1), {"text": "zzzz", "label": "unseen"}]
LORA = {"rank": 4, "alpha": 8}


def stock_loss(model, folder, rows, multi_label):
    """transformers' own loss on one padded batch."""
    inputs = AutoTokenizer.from_pretrained(folder)([row["text"] for row in rows], padding=True, return_tensors="pt")
    if multi_label:
        return model(
            **inputs, labels=torch.tensor([[float(name in row["label"]) for name in NAMES] for row in rows])
        ).loss
    return model(**inputs, labels=torch.tensor([NAMES.index(row["label"]) for row in rows])).loss


def recorded_steps(assignment):
    return record_steps(Trainer(assignment, open_prepared(assignment)), evaluates=True)


@pytest.mark.parametrize(
    ("family", "multi_label", "ranks", "context", "lora"),
    [("modernbert", True, 2, 1, LORA), ("llama", False, 2, 2, None)],
)
def test_the_held_out_loss_and_a_step_match_a_padded_batch_of_stock(
    tmp_path, family, multi_label, ranks, context, lora
):
    """The second step is compared, since at the first LoRA's A has no gradient. With one held-out row, a rank idles."""
    rows, held_out = labelled_rows(8, 2, multi_label), labelled_rows(1, 1, multi_label)
    sections = {"training": {"epochs": 2, "maxGradNorm": 0}, "runtime": {"contextParallel": context}}
    job = classifier_job(tmp_path, family, rows, held_out, **sections | ({"lora": lora} if lora else {}))
    record = run_ranks(ranks, recorded_steps, job.planned(ranks))[0]

    model, trained = stock_at(job.base, record.weights[1], len(NAMES), lora)
    assert record.eval_losses[1] == pytest.approx(stock_loss(model, job.base, held_out, multi_label).item(), rel=1e-4)
    assert_matches_stock(record.result(2), loss_and_gradients(stock_loss(model, job.base, rows, multi_label), trained))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    sections = {"training": {"epochs": 4}, "output": {"select": "best"}, "monitoring": {"evalEverySteps": 3}}
    job = classifier_job(tmp_path_factory.mktemp("classifier"), "bert", labelled_rows(48), HELD_OUT, **sections)
    job.train(ranks=2)
    return job


def test_stocks_pipeline_gets_the_predictions_and_the_accuracy_of_the_best_step(job):
    stock = pipeline("text-classification", str(job.output / "model"))([row["text"] for row in HELD_OUT], batch_size=8)

    lines, progress = predictions(job.output), job.record()["final"]["progress"]
    assert [(line["file"], line["line"], line["prompt"], line["expected"]) for line in lines] == [
        ("held-out.jsonl", number, row["text"], row["label"]) for number, row in enumerate(HELD_OUT, start=1)
    ]
    assert [line["answer"] for line in lines] == [own["label"] for own in stock]
    assert [line["probability"] for line in lines] == pytest.approx([own["score"] for own in stock], abs=1e-4)
    right = [own["label"] == row["label"] for own, row in zip(stock, HELD_OUT, strict=True)]
    assert [line["score"] for line in lines] == right
    curve = {line["step"]: line["evalAccuracy"] for line in job.metrics() if "evalMacroF1" in line}
    assert progress["evalMetrics"]["evalAccuracy"] == sum(right) / len(right) == max(curve.values()) > 0.7
    assert progress["exportedStep"] == max(curve, key=curve.get) < 24
    before = sum(line["before"] == line["expected"] for line in lines) / len(lines)
    assert job.record()["evalMetricsBefore"]["evalAccuracy"] == before


def test_the_report_has_each_label_and_compares_a_new_head_with_guessing(job):
    page = (job.output / "report.html").read_text()

    assert "Always answering the most common label gets" in page
    assert all(part in page for part in ("Confusion table", "unseen", "&lt;i&gt;repair&lt;/i&gt;", "macro F1"))
    assert not any(part in page for part in ("<i>repair", "Invented", "Rows that got better", "grader&#39;s mean"))


def test_evaluate_gives_the_accuracy_of_the_run(job, tmp_path, forked_ranks):
    data = job.manifest.parent / "held-out.jsonl"
    code, printed, error = finetune("evaluate", job.output, "--data", data, "--to", tmp_path / "new", "-o", "json")

    assert code == 0, error
    progress = job.record()["final"]["progress"]
    assert json.loads(printed) == pytest.approx(progress["evalMetrics"] | {"evalLoss": progress["evalLoss"]}, rel=1e-4)
    assert [line["answer"] for line in predictions(tmp_path / "new")] == [
        line["answer"] for line in predictions(job.output)
    ]


def test_evaluate_does_not_take_numbers_for_the_ids_that_the_run_has_sorted(job, tmp_path):
    (tmp_path / "ids.jsonl").write_text(jsonl([{"text": "bbbb", "label": 0}, {"text": "rrrr", "label": 1}]))
    code, _, error = finetune("evaluate", job.output, "--data", tmp_path / "ids.jsonl", "--to", tmp_path / "new")

    assert (code, "may number in another order" in error) == (2, True), error


def chat(monkeypatch, typed, *arguments):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed.encode()), encoding="utf-8"))
    return finetune("chat", *arguments)


def test_chat_prints_the_label_and_its_probability(job, monkeypatch):
    line = predictions(job.output)[0]
    label, probability = chat(monkeypatch, line["prompt"], job.output).out.split("\t")

    assert (label, float(probability)) == (line["answer"], pytest.approx(line["probability"], abs=1e-3))
    assert "takes neither --system nor --prompt" in chat(monkeypatch, "Hi", job.output, "--system", "Judge.").err
    assert "the model takes 512" in chat(monkeypatch, "x" * 600, job.output).err


def test_a_killed_run_with_several_labels_resumes_onto_its_curve(tmp_path, monkeypatch):
    rows, held_out = labelled_rows(24, multi_label=True), labelled_rows(9, 1, multi_label=True)
    sections = {"training": {"epochs": 2}, "lora": LORA, "checkpoint": {"everySteps": 2}}
    whole = classifier_job(tmp_path, "llama", rows, held_out, **sections)
    killed = whole.variant("killed")
    whole.train()
    with pytest.raises(Killed):
        killed.train(before=kill_at(6))
    _, progress, _ = killed.train()

    assert progress.resumed_from_step in (2, 4)
    assert killed.curve() == whole.curve()
    lines = predictions(killed.output)
    assert lines == predictions(whole.output)
    model = AutoPeftModelForSequenceClassification.from_pretrained(killed.output / "model", num_labels=len(NAMES))
    tokenizer = AutoTokenizer.from_pretrained(killed.output / "model")
    for line, row in zip(lines, held_out, strict=True):
        scores = model(**tokenizer(row["text"], return_tensors="pt")).logits[0]
        assert line["answer"] == [name for name, score in zip(NAMES, scores, strict=True) if score > 0]
        assert (line["expected"], line["score"]) == (sorted(row["label"]), line["answer"] == sorted(row["label"]))
    line = max(lines, key=lambda line: len(line["answer"]))
    printed = chat(monkeypatch, line["prompt"], killed.output).out.splitlines()
    assert sorted(own.partition("\t")[0] for own in printed) == line["answer"]
    no_steps = whole.variant("again", model={"uri": "job-output"}, training={"epochs": None, "maxSteps": 0})
    assert json.loads(finetune("check", "-f", no_steps.manifest, "-o", "json").out)["labels"] == NAMES


def test_a_reward_model_has_predictions_and_answers_chat_with_their_scores(tmp_path, monkeypatch):
    job = TinyJob.create(tmp_path, training={"objective": "reward", "maxSteps": 6}, dataset={"evalFraction": 0.4})
    pairs = [{"prompt": f"Question {number}", "chosen": "yes", "rejected": "no way"} for number in range(20)]
    (tmp_path / "rows.jsonl").write_text(jsonl(pairs))
    _, progress, _ = job.train()

    lines = predictions(job.output)
    assert [(line["prompt"], line["answer"]) for line in lines] == [
        (pairs[own["line"] - 1]["prompt"], "chosen") for own in lines
    ]
    assert verdict(progress.progress, None).startswith(
        "The chosen answer has the higher score in 100.0% of the held-out pairs (8 of 8). "
        "Choosing at random gets 50.0%."
    )
    prompt, rewards = lines[0]["prompt"], lines[0]["rewards"]
    messages = json.dumps([{"role": "user", "content": prompt}, {"role": "assistant", "content": "no way"}])
    scores = chat(monkeypatch, "yes", job.output, "--prompt", prompt).out, chat(monkeypatch, messages, job.output).out
    assert list(map(float, scores)) == pytest.approx(rewards, abs=1e-3)
    plain, ended = (float(chat(monkeypatch, text, job.output).out) for text in ("yes", "yes<|im_end|>"))
    assert plain == ended
