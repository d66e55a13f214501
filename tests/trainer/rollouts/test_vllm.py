"""The vLLM sampler, against a small server of our own and, if FINETUNE_TEST_VLLM names its program, against vLLM."""

import os
import signal
import tempfile
from pathlib import Path

import psutil
import pytest
import torch
from peft import PeftModel

from finetune_api.errors import JobError
from finetune_api.plan import Plan, Sampling
from finetune_api.reasons import Reason
from finetune_trainer.generation.vllm.sampler import VllmSettings
from support import fake_vllm
from support.architectures import load_stock
from support.reinforcement import grpo_job, plain_step, record_updates, samples_by_step
from support.runs import Processes, has_ended, wait_until
from support.stock import assert_matches_stock

pytestmark = pytest.mark.slow

REAL = os.environ.get("FINETUNE_TEST_VLLM")
LORA = {"lora": {"rank": 4}}
# The first disturbance of so few layers is lost in bf16's rounding, as that of all layers is in SmolLM2.
LORA_IN_BF16 = {"lora": {"rank": 4, "targetModules": ["q_proj"]}, "runtime": {"precision": "bf16"}}
INSISTS = {"runtime": {"sampler": "vllm"}}
# vLLM's attention kernels take no smaller heads. The long prompts fill whole blocks of its prefix cache.
WIDE = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
LONG_ROWS = [{"prompt": "12345 " * 25 + f"and {number}?", "ties": False} for number in range(3)]


def calls(folder):
    by_process = {int(file.name.removeprefix("calls-")): file.read_text().split() for file in folder.glob("calls-*")}
    assert by_process
    assert not any(map(psutil.pid_exists, by_process)), "vLLM has outlived the job"
    return list(by_process.values())


def assert_trains_on_its_samples(job, ranks, monkeypatch, sections):
    result, progress, updates = job.train(ranks, after=record_updates(monkeypatch))

    assert (result, progress.runtime.sampler, progress.runtime.notes) == ("exported", "vllm", [])
    model = load_stock(job.base)
    if "lora" in sections:
        model = PeftModel.from_pretrained(model, job.output / "model", is_trainable=True)
    elif ranks == 1:  # The trial has left no trace in the weights.
        assert all(torch.equal(own, model.get_parameter(name)) for name, own in updates[0][0].items())
    for lines, metrics, (weights, gradients) in zip(samples_by_step(job), job.metrics(), updates, strict=True):
        assert metrics["samplerGap"] < 1e-4
        assert len({tuple(line["answerIds"]) for line in lines}) > len(lines) / 2
        assert_matches_stock((metrics["loss"], gradients), plain_step(model, lines, weights, weights, temperature=0.8))


@pytest.mark.parametrize(("ranks", "sections"), [(1, LORA), (1, {}), (2, {})], ids=["lora", "full", "two ranks"])
def test_it_gets_new_weights_in_every_step_and_sleeps_in_between(tmp_path, monkeypatch, ranks, sections):
    fake_vllm.install(tmp_path, monkeypatch)
    monkeypatch.setattr(VllmSettings, "sleeps", True)
    monkeypatch.setenv("VLLM_API_KEY", "of a judge")
    job = grpo_job(tmp_path, generation={"temperature": 0.8}, **sections)

    assert_trains_on_its_samples(job, ranks, monkeypatch, sections)

    sleep = "/sleep?level=1" if sections else "/sleep?level=2"
    assert [(own.count(sleep), own[-1]) for own in calls(tmp_path)] == [(4, sleep)] * ranks


def test_it_gets_the_overridden_config_and_the_frozen_weights_that_it_discards(tmp_path, monkeypatch):
    fake_vllm.install(tmp_path, monkeypatch)
    monkeypatch.setattr(VllmSettings, "sleeps", True)
    model = {"configOverrides": {"rope_parameters": {"rope_type": "yarn", "factor": 8}}}
    job = grpo_job(tmp_path, model=model, training={"freeze": [r".*\.mlp\..*"]}, **INSISTS)

    assert job.train()[1].runtime.sampler == "vllm"
    assert [metrics["samplerGap"] < 1e-4 for metrics in job.metrics()] == [True, True]


@pytest.mark.skipif(not REAL, reason="FINETUNE_TEST_VLLM does not name vLLM's program")
@pytest.mark.parametrize(("ranks", "sections"), [(1, {"lora": {"rank": 8}}), (2, {})], ids=["lora", "full"])
def test_vllm_itself_gives_the_trainers_log_probabilities_at_every_step(tmp_path, monkeypatch, ranks, sections):
    (tmp_path / "vllm").symlink_to(Path(REAL).absolute())
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    settings = {"generation": {"temperature": 0.8}, "training": {"maxSteps": 3}} | INSISTS | sections
    job = grpo_job(tmp_path / "job", model_settings=WIDE | {"tie_word_embeddings": False}, rows=LONG_ROWS, **settings)

    assert_trains_on_its_samples(job, ranks, monkeypatch, sections)


@pytest.mark.skipif(not REAL, reason="FINETUNE_TEST_VLLM does not name vLLM's program")
def test_with_vllm_itself_a_tied_head_is_either_reloaded_or_noticed_before_step_1(tmp_path, monkeypatch):
    (tmp_path / "vllm").symlink_to(Path(REAL).absolute())
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    result, progress, _ = grpo_job(tmp_path / "job", model_settings=WIDE).train()

    print(progress.runtime.notes)
    assert result == "exported"
    assert progress.runtime.sampler == "vllm" or "stale or other weights" in progress.runtime.notes[0]


@pytest.mark.parametrize(
    ("fault", "sections", "cause"),
    [
        ("keeps its embedding", {}, "it has stale or other weights"),
        ("does not start", {}, "vLLM did not start, and exited with status 1: ValueError: Model architectures"),
        ("raw logprobs", {"generation": {"temperature": 0.5}}, "They are those of temperature 1, and not 0.5"),
        ("ignores weights", LORA, "it has stale or other weights"),
        ("ignores weights", LORA_IN_BF16, "it has stale or other weights"),
        ("keeps its embedding", {"runtime": {"precision": "bf16"}}, "it has stale or other weights"),
    ],
)
def test_auto_takes_the_built_in_sampler_if_vllm_fails_its_trial(tmp_path, monkeypatch, fault, sections, cause):
    job = grpo_job(tmp_path, **sections)
    builtin = job.variant("builtin", runtime={"sampler": "builtin"})
    assert builtin.train()[1].runtime.notes == []
    fake_vllm.install(tmp_path, monkeypatch, fault)

    _, progress, _ = job.train()

    assert progress.runtime.sampler == "builtin"
    assert cause in progress.runtime.notes[0]
    assert job.curve() == builtin.curve()
    assert len(calls(tmp_path)) == 1


@pytest.mark.parametrize("sections", [LORA_IN_BF16, {"runtime": {"precision": "bf16"}}], ids=["lora", "full"])
def test_a_sound_vllm_passes_a_trial_that_grows_beyond_the_rounding_of_bf16(tmp_path, monkeypatch, sections):
    fake_vllm.install(tmp_path, monkeypatch)

    _, progress, _ = grpo_job(tmp_path, **sections).train()

    assert (progress.runtime.sampler, progress.runtime.notes) == ("vllm", [])


def test_auto_takes_the_built_in_sampler_if_vllms_python_is_gone(tmp_path, monkeypatch):
    fake_vllm.install(tmp_path, monkeypatch)
    (tmp_path / "bin/vllm").write_text(f"#!{tmp_path}/python\n")

    _, progress, _ = grpo_job(tmp_path).train()

    assert "vLLM did not start, and exited with status 12" in progress.runtime.notes[0]


def test_a_job_that_insists_on_vllm_fails_without_it(tmp_path):
    with pytest.raises(JobError, match=r"it is not installed.*Set runtime\.sampler to auto") as failure:
        grpo_job(tmp_path, **INSISTS).train()

    assert failure.value.field == "spec.runtime.sampler"


@pytest.mark.parametrize(
    ("fault", "reason", "cause"),
    [
        ("stale from step 2", Reason.SAMPLER_MISMATCH, r"stale or other weights.*Set runtime\.sampler to builtin"),
        ("dies in step 2", Reason.CRASHED, "vLLM was lost during /update_weight_version.*the engine has died"),
        ("runs out of memory in step 2", Reason.GPU_OUT_OF_MEMORY, "GPU driver error 2: out of memory"),
    ],
)
def test_a_later_fault_ends_the_attempt_and_keeps_the_steps_before_it(tmp_path, monkeypatch, fault, reason, cause):
    fake_vllm.install(tmp_path, monkeypatch, fault)
    job = grpo_job(tmp_path)

    with pytest.raises(JobError, match=f"At step 2.*{cause}") as failure:
        job.train()

    assert (failure.value.reason, len(job.checkpoints()), len(calls(tmp_path))) == (reason, 1, 1)
    spec = job.variant("job", runtime={"sampler": "builtin"})
    assert spec.train()[1].resumed_from_step == 1


@pytest.mark.parametrize(("number", "checkpoints"), [(signal.SIGTERM, 1), (signal.SIGKILL, 0)], ids=["term", "kill"])
def test_a_signal_ends_a_hung_vllm_and_leaves_no_copy_of_the_weights(tmp_path, monkeypatch, number, checkpoints):
    fake_vllm.install(tmp_path, monkeypatch, "hangs in step 2")
    job = grpo_job(tmp_path)

    # The path of `tmp_path` is too long for a Unix socket.
    with tempfile.TemporaryDirectory() as scratch, Processes(tmp_path) as processes:
        run = processes.fork("run", "-f", job.manifest, temporary_folder=scratch)
        wait_until((tmp_path / "hanging").exists, "vLLM to hang")
        family = psutil.Process(run.pid).children(recursive=True)
        assert list(Path(scratch).rglob("*.safetensors"))

        run.send_signal(number)

        processes.finish(run)
        wait_until(lambda: all(map(has_ended, family)), "all processes to end")
        assert not list(Path(scratch).rglob("*.safetensors"))
    assert len(job.checkpoints()) == checkpoints


@pytest.mark.parametrize(
    ("vendor", "visible", "expected"),
    [
        ("nvidia", {}, {"CUDA_VISIBLE_DEVICES": "1"}),
        ("nvidia", {"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b"}, {"CUDA_VISIBLE_DEVICES": "GPU-b"}),
        ("amd", {"HIP_VISIBLE_DEVICES": "4,6"}, {"HIP_VISIBLE_DEVICES": "6", "CUDA_VISIBLE_DEVICES": "6"}),
    ],
)
def test_on_a_gpu_it_gets_the_ranks_own_and_the_planned_memory(monkeypatch, vendor, visible, expected):
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, visible.get(name, ""))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: type("Gpu", (), {"total_memory": 80 * 2**30}))
    sampling = Sampling(batch_tokens=1, keep_gathered=True, vllm_bytes=60 * 2**30)
    plan = Plan.model_construct(vendor=vendor, precision="bf16", sampling=sampling)
    settings = VllmSettings("vllm", Path(), False, 24, 512, (), plan, torch.device("cuda", 1))

    assert settings.environment() == expected
    assert " ".join(settings.options()).endswith("-rank 32 --enable-sleep-mode --gpu-memory-utilization 0.750")
