"""`finetune run`: its exit codes, and what it does to an output that already holds something."""

import logging
import shutil
import subprocess
import sys

import psutil
import pytest
from safetensors.torch import load_file, save_file

from support.commands import finetune
from support.runs import Processes, TinyJob, contents, wait_until, write_rows

pytestmark = pytest.mark.slow

_GENERATE = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer, model = AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1])
chat = [{"role": "user", "content": "What is 1 and 2?"}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=40)[0]))
"""


@pytest.fixture(autouse=True)
def leave_logging_alone(monkeypatch):
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
    monkeypatch.setenv("FINETUNE_LOG_FORMAT", "text")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    job = TinyJob.create(tmp_path_factory.mktemp("finished"))
    job.train()
    return job


@pytest.fixture
def job(finished, tmp_path):
    """A copy of the finished job, in another place."""
    return TinyJob(shutil.copytree(finished.manifest.parent, tmp_path / "moved") / "job.yaml")


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_run_survives_sigterm_and_sigkill_and_ends_with_the_uninterrupted_curve(tmp_path):
    reference = TinyJob.create(tmp_path, training={"maxSteps": 150}, checkpoint={"everySteps": 5})
    reference.train()
    job = reference.variant("troubled")

    def start_and_pause_after(step):
        run = processes.start(job.command())
        wait_until(lambda: len(job.metrics()) >= step or run.poll() is not None, f"step {step}")
        (rank,) = psutil.Process(run.pid).children()
        rank.suspend()
        return run, rank

    with Processes(tmp_path) as processes:
        run, rank = start_and_pause_after(3)
        code, _, error = finetune("run", "-f", job.manifest)
        assert (code, "is still training into this output" in error) == (2, True)
        run.terminate()
        rank.resume()
        assert processes.finish(run) == 143
        saved = len(job.metrics())
        assert f"after saving step {saved}." in run.log()

        run, rank = start_and_pause_after(saved + 12)
        run.kill()
        wait_until(lambda: has_ended(rank), "the rank to die with its launcher")

        run = processes.start(job.command())
        assert processes.finish(run) == 0
    assert job.curve() == reference.curve()
    assert [start["fromStep"] > saved for start in job.record()["starts"]] == [False, False, True]
    answer = subprocess.check_output([sys.executable, "-c", _GENERATE, job.output / "model"], text=True, cwd=tmp_path)
    assert "assistant\nIt is " in answer
    assert answer.rstrip().endswith("<|im_end|>")


def test_a_failed_run_exits_1_with_its_cause(tmp_path):
    job = TinyJob.create(tmp_path, training={"learningRate": 1e30, "warmupRatio": 0})
    with Processes(tmp_path) as processes:
        run = processes.start(job.command("--processes", "2"))
        assert processes.finish(run) == 1
    assert "error: NonFiniteLoss: spec.training.learningRate: rank " in run.log()
    assert "Traceback" not in run.log()


def test_a_finished_output_is_not_trained_again_even_after_a_move(job):
    before = contents(job.output)
    same_in_other_words = job.variant("job", training={"epochs": 1}, checkpoint={"keep": 5})
    code, printed, _ = finetune("run", "-f", same_in_other_words.manifest)
    assert (code, f"{job.output}/model" in printed) == (0, True)
    assert contents(job.output) == before


def other_weights(job):
    weights = load_file(job.base / "model.safetensors")
    save_file({name: tensor * 2 for name, tensor in weights.items()}, job.base / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda job: write_rows(job.manifest.parent / "rows.jsonl", 14, seed=1), "on other data"),
        (other_weights, "on another model"),
        (lambda job: job.variant("job", training={"learningRate": 1e-3}), "training.learningRate 0.003, not 0.001"),
        (lambda job: job.variant("job", training={"maxSteps": 9}), "training.epochs 1, not unset"),
        (lambda job: job.variant("job", lora={}), "with full fine-tuning"),
        (lambda job: [shutil.rmtree(job.output / name) for name in ("model", "checkpoints")], "has neither model/"),
        (lambda job: (job.output / "run.json").unlink(), "holds model/, but no run.json"),
        (lambda job: (job.output / "run.json").write_text("[]"), "run.json is damaged"),
    ],
)
def test_a_foreign_output_is_refused_and_left_as_it_is(job, change, complaint):
    change(job)
    before = contents(job.output)
    code, _, error = finetune("run", "-f", job.manifest)
    assert code == 2
    assert "OutputConflict: spec.output.uri" in error
    assert complaint in error
    assert contents(job.output) == before


@pytest.mark.parametrize(
    ("sections", "reason"),
    [
        ({"dataset": {"uri": "absent.jsonl"}}, "DatasetNotFound"),
        ({"model": {"uri": "absent"}}, "ModelNotFound"),
        ({"output": {"uri": "rows.jsonl"}}, "OutputNotWritable"),
        ({"output": {"uri": "pvc://unmounted/out"}}, "ClaimNotFound"),
    ],
)
def test_bad_input_exits_2_with_a_reason(job, sections, reason):
    code, _, error = finetune("run", "-f", job.variant("bad", **sections).manifest)
    assert (code, error.startswith(f"error: {reason}")) == (2, True)
