"""`finetune chat`, `export` and `--set`, and the log that a run keeps."""

import io
import json
import shutil
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from support.architectures import load_stock
from support.commands import finetune
from support.data import jsonl
from support.exports import load_adapter
from support.runs import TinyJob

pytestmark = pytest.mark.slow

ANSWERS = {"Is it red?": "yes <tag>", "Is it blue?": "no"}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """An adapter with a token of its own that has learned two answers by heart, after its system prompt."""
    folder = tmp_path_factory.mktemp("results")
    for name, openings in (("answers", ("", "1. ", "2. ")), ("held-out", ("3. ",))):
        rows = [
            {"prompt": start + prompt, "completion": text} for start in openings for prompt, text in ANSWERS.items()
        ]
        (folder / f"{name}.jsonl").write_text(jsonl(rows))
    dataset = {"uri": "answers.jsonl", "evalUri": "held-out.jsonl", "system": "Be brief."}
    job = TinyJob.create(folder, model={"specialTokens": ["<tag>"]}, dataset=dataset, lora={"rank": 8})
    options = "--set", "training.maxSteps=60", "--set", "spec.training.learningRate=1e-2"
    assert "100.0% of held-out examples match exactly, against 0.0% before" in job.run(*options)
    return job


def chat(monkeypatch, typed, *arguments, terminal=False):
    stdin = io.TextIOWrapper(io.BytesIO(typed), encoding="utf-8")
    stdin.isatty = lambda: terminal
    monkeypatch.setattr("sys.stdin", stdin)
    return finetune("chat", *arguments)


@pytest.mark.parametrize("inside", ["", "model", "checkpoints/step-00000060-attempt-1"])
def test_chat_answers_as_the_model_was_trained(job, monkeypatch, inside):
    assert chat(monkeypatch, b"\xef\xbb\xbfIs it red?\r\n", job.output / inside)[:2] == (0, "yes <tag>\n")


def test_chat_gives_stocks_greedy_answer_and_says_when_it_is_cut_off(job, monkeypatch):
    tokenizer = AutoTokenizer.from_pretrained(job.output / "model")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is it red?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    stock = load_adapter(load_stock(job.base), job.output / "model").generate(**prompt, max_new_tokens=2)

    _, answer, warning = chat(monkeypatch, b"Is it red?", job.output, "--max-tokens", 2)
    assert answer == tokenizer.decode(stock[0, -2:]) + "\n"
    assert "truncated" in warning


def test_on_a_terminal_an_empty_line_starts_a_new_chat(job, monkeypatch):
    typed = b"Is it red?\n\nIs it blue?\n"
    assert chat(monkeypatch, typed, job.output, terminal=True).out == "> yes <tag>\n> > no\n> \n"


@pytest.mark.parametrize(
    ("typed", "complaint"), [(b" \n", "is empty"), (b"caf\xe9", "not UTF-8"), (b"x" * 999, "the model takes 512")]
)
def test_chat_refuses_what_it_cannot_answer(job, monkeypatch, typed, complaint):
    code, _, error = chat(monkeypatch, typed, job.output)
    assert (code, complaint in error) == (2, True)


def test_evaluate_grades_new_rows_with_the_adapter_and_keeps_an_earlier_evaluation(job, tmp_path, monkeypatch):
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    rows = [{"question": "Is it red?", "answer": "yes <tag>"}, {"question": "Is it blue?", "answer": "maybe"}]
    (tmp_path / "new.jsonl").write_text(jsonl(rows))
    arguments = "evaluate", job.output, "--data", tmp_path / "new.jsonl", "--to", tmp_path / "judged"
    ran = subprocess.run(
        [sys.executable, "-m", "finetune_cli", *arguments, "-o", "json"], capture_output=True, text=True
    )

    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout)["evalScore"] == 0.5
    predictions = (tmp_path / "judged/predictions.jsonl").read_text()
    assert [json.loads(line)["answer"] for line in predictions.splitlines()] == list(ANSWERS.values())
    assert f"{tmp_path}/judged/predictions.jsonl" in finetune(*arguments).out

    (tmp_path / "new.jsonl").write_text(jsonl(rows[:1]))
    code, _, error = finetune(*arguments)
    assert (code, "OutputConflict: --to: " in error, "pass --new-output or another --to" in error) == (2, True, True)
    assert (tmp_path / "judged/predictions.jsonl").read_text() == predictions


def test_export_needs_none_of_the_images_variables(job, tmp_path, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS")
    subprocess.run([sys.executable, "-m", "finetune_cli", "export", job.output, "--to", tmp_path], check=True)

    weights = "adapter_model.safetensors"
    assert (tmp_path / weights).read_bytes() == (job.output / "model" / weights).read_bytes()


def test_export_never_overwrites_and_leaves_nothing_when_it_fails(job, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "is not empty" in finetune("export", job.output, "--to", tmp_path).err
    assert (
        "its checkpoints are checkpoints/step-00000060"
        in finetune("export", job.output, "--to", tmp_path / "a", "--step", 7).err
    )
    assert "holds no run.json" in finetune("export", job.base, "--to", tmp_path / "a").err
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]

    copy = shutil.copytree(job.output, tmp_path / "copy")
    shard = next(copy.glob("checkpoints/*/*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    assert "missing or corrupt" in finetune("export", copy, "--to", tmp_path / "a").err
    assert not (tmp_path / "a").exists()


def test_the_output_keeps_the_log(job):
    (part,) = (job.output / "logs").iterdir()
    entries = [json.loads(line) for line in part.read_text().splitlines()]

    assert [entry["step"] for entry in entries if "step" in entry] == list(range(1, 61))
    assert entries[-1]["message"].startswith("The held-out loss fell")
