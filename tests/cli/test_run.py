"""`finetune run`: its exit codes, and what it does to an output that already holds something."""

import itertools
import logging
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from safetensors.torch import load_file, save_file

from finetune_api.assignment import Assignment, Publication
from finetune_api.manifest import load_manifest
from finetune_api.progress import StepProgress
from finetune_cli import local_gpus
from finetune_operator.placement import LocalGpu
from finetune_trainer.launch import stages
from support.commands import finetune
from support.results import finished_output
from support.runs import Processes, TinyJob, contents, has_ended, wait_until, write_rows
from support.world import failure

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


def test_a_run_survives_sigterm_and_sigkill_and_ends_with_the_uninterrupted_curve(tmp_path):
    reference = TinyJob.create(tmp_path, training={"maxSteps": 150}, checkpoint={"everySteps": 5})
    reference.train()
    job = reference.variant("troubled")

    def start_and_pause_after(step):
        run = processes.fork("run", "-f", job.manifest)
        wait_until(lambda: len(job.metrics()) >= step or run.poll() is not None, f"step {step}")
        (rank,) = psutil.Process(run.pid).children()
        rank.suspend()
        return run, rank

    with Processes(tmp_path) as processes:
        run, rank = start_and_pause_after(3)
        code, _, error = finetune("run", "-f", job.manifest)
        assert (code, "is still training into this output" in error) == (2, True)
        run.send_signal(signal.SIGTERM)
        rank.resume()
        assert processes.finish(run) == 143
        saved = len(job.metrics())
        assert f"after saving step {saved}." in run.log()

        run, rank = start_and_pause_after(saved + 12)
        run.send_signal(signal.SIGKILL)
        wait_until(lambda: has_ended(rank), "the rank to die with its launcher")

        run = processes.fork("run", "-f", job.manifest)
        assert processes.finish(run) == 0
    assert job.curve() == reference.curve()
    assert [start["fromStep"] > saved for start in job.record()["starts"]] == [False, False, True]
    answer = subprocess.check_output([sys.executable, "-c", _GENERATE, job.output / "model"], text=True, cwd=tmp_path)
    assert "assistant\nIt is " in answer
    assert answer.rstrip().endswith("<|im_end|>")


def test_a_run_tries_every_address_and_publishes_again_without_training(job, registry, tmp_path):
    taken, free = (f"{registry.new_repository()}:v1" for _ in range(2))
    assert finetune("push", finished_output(tmp_path / "other"), taken).code == 0
    others, record = registry.files(taken), job.record()
    command = "run", "-f", job.manifest, "--set", f"output.publish=['{taken}', '{free}']"

    code, out, error = finetune(*command)
    assert (code, "PublishConflict" in error, f"{job.output}/model" in out) == (2, True, True)
    assert registry.files(taken) == others
    assert registry.files(free)["models/model.safetensors"] == (job.output / "model/model.safetensors").read_bytes()

    assert finetune(*command, "--set", "output.overwritePublished=true").code == 0
    assert (registry.files(taken), job.record()) == (registry.files(free), record)


def test_a_run_that_may_not_publish_is_refused_before_it_trains(job, registry, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    fresh = job.variant("fresh", output={"publish": [f"{registry.new_repository()}:v1"]})
    code, _, error = finetune("run", "-f", fresh.manifest)
    assert (code, "AccessDenied" in error, fresh.metrics()) == (2, True, [])


def test_a_job_does_not_publish_a_later_run_that_has_taken_its_output(job, registry):
    own = StepProgress.model_validate(job.record()["final"]["progress"])

    def publish(final):
        asked = Publication(uri=f"{registry.new_repository()}:v1", job_ended="2020-01-01T00:00:00Z", final=final)
        return stages.publish_stage(Assignment(name="job", spec=load_manifest(job.manifest).spec, publication=asked))

    assert publish(own.model_copy(update={"loss": own.loss + 1})).failure.reason == "OutputConflict"
    assert publish(own).result == "published"


def test_a_failed_run_exits_1_with_its_cause(tmp_path):
    job = TinyJob.create(tmp_path, training={"learningRate": 1e30, "warmupRatio": 0})
    with Processes(tmp_path) as processes:
        run = processes.fork("run", "-f", job.manifest, "--processes", 2)
        assert processes.finish(run) == 1
    assert "error: NonFiniteLoss: spec.training.learningRate: rank " in run.log()
    assert "Traceback" not in run.log()


@pytest.fixture
def attempts(monkeypatch, forked_ranks):
    """Makes `finetune run` plan for a T4. Each attempt ends in the next of `failures`, or else really trains on CPU."""
    attempts = SimpleNamespace(plans=[], failures=iter(()))
    real_stage = stages.train_stage

    def train_stage(assignment, node_rank):
        attempts.plans.append(assignment.plan)
        if failure := next(attempts.failures, None):
            return failure
        on_cpu = assignment.plan.model_copy(update={"vendor": "cpu", "architecture": "cpu"})
        return real_stage(assignment.model_copy(update={"plan": on_cpu}), node_rank)

    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(stages, "train_stage", train_stage)
    monkeypatch.setattr(local_gpus, "local_gpus", lambda: (LocalGpu("nvidia", "Tesla T4", "sm_75", 15 * 2**30),))
    return attempts


OUT_OF_MEMORY = failure("GpuOutOfMemory")
OVERFLOW = failure("NonFiniteLoss", field="spec.runtime.precision")
LARGE_STEPS = {"tokensPerStep": 100_000, "batchSize": None}


def test_a_run_goes_on_in_fp32_after_an_overflow_and_with_a_leaner_plan_after_an_oom(tmp_path, attempts):
    job = TinyJob.create(tmp_path, training=LARGE_STEPS)
    weights = load_file(job.base / "model.safetensors")
    weights["model.layers.0.mlp.down_proj.weight"] *= 1e9
    save_file(weights, job.base / "model.safetensors")
    attempts.failures = iter((None, OUT_OF_MEMORY))  # The first attempt really trains in fp16, and overflows.
    code, _, error = finetune("run", "-f", job.manifest)

    assert (code, [plan.precision for plan in attempts.plans]) == (0, ["fp16", "fp32", "fp32"]), error
    assert attempts.plans[2].estimated_memory_bytes < attempts.plans[1].estimated_memory_bytes
    assert "fp32: the model overflowed fp16 in an earlier attempt" in job.record()["plan"]["reasons"]
    assert "Starting again with a plan that needs less memory." in error


def test_a_run_that_keeps_running_out_of_gpu_memory_ends_when_no_leaner_plan_is_left(tmp_path, attempts):
    attempts.failures = itertools.repeat(OUT_OF_MEMORY, 50)
    code, _, error = finetune("run", "-f", TinyJob.create(tmp_path, training=LARGE_STEPS).manifest)

    assert (code, error.endswith("No plan needs less memory.\n")) == (1, True)
    assert len({plan.estimated_memory_bytes for plan in attempts.plans}) == len(attempts.plans) > 1


def test_a_run_keeps_the_fp16_that_its_manifest_asks_for(tmp_path, attempts):
    attempts.failures = iter((OVERFLOW,))
    code, _, error = finetune("run", "-f", TinyJob.create(tmp_path, runtime={"precision": "fp16"}).manifest)

    assert (code, len(attempts.plans), "NonFiniteLoss: spec.runtime.precision" in error) == (1, 1, True)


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
        (
            lambda job: [shutil.rmtree(job.output / name) for name in ("model", "checkpoints")],
            "the last checkpoint is gone",
        ),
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
