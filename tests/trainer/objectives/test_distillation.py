"""Distillation's loss and gradients against stock transformers and TRL, and whole jobs."""

from dataclasses import replace

import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoTokenizer
from trl import DistillationConfig, DistillationTrainer
from trl.experimental.gkd import GKDTrainer  # noqa: F401 (Forked ranks then need not import it.)

from finetune_api.errors import JobError
from finetune_api.kernels import KERNELS
from finetune_api.reasons import Reason
from finetune_trainer.checks.miniature_check import MiniatureCheck
from finetune_trainer.generation.sampler import Sampler
from finetune_trainer.model.heads import divergence
from finetune_trainer.model.quantized_targets import round_weights
from finetune_trainer.model.teacher import FrozenTeacher
from support.architectures import load_stock
from support.data import jsonl
from support.distillation import BATCH, distillation_job, plain_loss, plain_step, prompts, token_rows, trained_rows
from support.engines import step_was_checked
from support.planted_faults import send_tokens_to_the_wrong_experts
from support.quantized import WIDE, save_quantized
from support.reinforcement import load_weights, record_updates
from support.runs import Killed, TinyJob, kill_at
from support.stock import assert_matches_stock
from support.tokenizers import TOKENS

pytestmark = pytest.mark.slow

LORA = {"lora": {"rank": 4}}
CP = {"runtime": {"contextParallel": 2}}
SHARDED = {"shard_size": 2, "keep_gathered": False, "micro_batch_tokens": 64}
ON_POLICY = {"onPolicy": True}
PADDED = {"vocab_size": 640}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(divergence, "CHUNK_LOGITS", 7 * 2 * 512)


@pytest.fixture(autouse=True)
def frequent_resets(monkeypatch):
    monkeypatch.setattr("finetune_trainer.model.teacher._PASSES_BETWEEN_RESETS", 2)


def assert_steps_match(job, updates, teacher=None, student=None, **settings):
    student, teacher = student or load_stock(job.base), teacher or load_stock(job.base.parent / "teacher")
    assert len(updates) == 2
    for rows, metrics, (weights, gradients) in zip(trained_rows(job), job.metrics(), updates, strict=True):
        expected, agreement = plain_step(student, teacher, rows, weights, **settings)
        assert_matches_stock((metrics["loss"], gradients), expected)
        assert metrics["teacherAgreement"] == pytest.approx(agreement)


@pytest.mark.parametrize(
    ("student", "teacher", "ranks", "sections", "plan", "settings"),
    [
        ("llama", "gemma2", 2, LORA, SHARDED, {"beta": 0.3, "temperature": 2}),
        ("gemma2", "mixtral", 2, {}, SHARDED, {"beta": 1, "temperature": 0.7}),
        ("llama", "nemotron_h", 2, CP | LORA, None, {"beta": 0.8}),
        ("llama", "bloom", 2, {}, SHARDED, {}),
        ("llama", "qwen3", 1, LORA, None, ON_POLICY),
        ("llama", "qwen3", 2, {"generation": {"temperature": 0.7}}, SHARDED, ON_POLICY | {"temperature": 2}),
        ("nemotron_h", "granite", 2, CP, None, ON_POLICY | {"beta": 0.5}),
    ],
)
def test_every_step_matches_a_plain_loop(tmp_path, monkeypatch, student, teacher, ranks, sections, plan, settings):
    job = distillation_job(tmp_path, student, teacher, settings, **sections)

    result, progress, updates = job.train(ranks, after=record_updates(monkeypatch), plan=plan)

    assert result == "exported"
    assert step_was_checked(progress.runtime), progress.runtime.notes
    assert progress.runtime.packing == (teacher != "bloom")
    model = load_stock(job.base)
    model = PeftModel.from_pretrained(model, job.output / "model", is_trainable=True) if "lora" in sections else model
    beta = settings.get("beta", 1 if "onPolicy" in settings else 0)
    assert_steps_match(job, updates, student=model, beta=beta, temperature=settings.get("temperature", 1))


@pytest.mark.parametrize(("sizes", "settings"), [(({}, PADDED), {}), ((PADDED, {}), ON_POLICY)])
def test_heads_that_are_padded_to_different_sizes(tmp_path, monkeypatch, sizes, settings):
    job = distillation_job(tmp_path, settings=settings, sizes=sizes)

    _, _, updates = job.train(after=record_updates(monkeypatch))

    assert_steps_match(job, updates, beta=len(settings))
    assert any(row["input_ids"][-1] >= 512 for rows in trained_rows(job) for row in rows) == bool(settings)


def test_a_teacher_whose_adapter_has_grown_its_embedding(tmp_path):
    sections = {"model": {"specialTokens": ["<t>"]}, "training": {"maxSteps": 6, "learningRate": 0.1}}
    tuning = TinyJob.create(tmp_path, model_settings={"vocab_size": TOKENS}, **sections, **LORA)
    (tmp_path / "rows.jsonl").write_text(jsonl([row | {"completion": "<t>" * 9} for row in prompts(BATCH)]))
    tuning.variant("tuning", output={"merged": True}).train()
    addresses = {"model": {"uri": "../tuning-output/merged"}, "teacher": {"uri": "../tuning-output"}}
    job = distillation_job(tmp_path / "next", settings=ON_POLICY, training={"maxSteps": 1}).variant("job", **addresses)

    job.train()

    assert job.metrics()[0]["loss"] == pytest.approx(0, abs=1e-6)
    assert any(TOKENS in row["input_ids"][:-1] for row in trained_rows(job)[0]), "the new token ends every answer"


def test_a_teacher_runs_without_its_dropout_and_needs_no_kernel_that_has_it(tmp_path, monkeypatch):
    monkeypatch.setitem(KERNELS, "sdpa", replace(KERNELS["sdpa"], dropout=False))
    job = distillation_job(tmp_path, sizes=({}, {"attention_dropout": 0.3}), runtime={"attention": "sdpa"})

    _, _, updates = job.train(after=record_updates(monkeypatch))

    assert_steps_match(job, updates)


def test_a_quantized_teacher_and_a_student_in_nf4(tmp_path, monkeypatch):
    teacher = save_quantized(tmp_path / "teacher", "fp8")
    job = distillation_job(tmp_path, sizes=(WIDE, {}), model={"quantization": "nf4"}, **LORA)

    _, _, updates = job.train(after=record_updates(monkeypatch))

    student = load_stock(job.base)
    round_weights(student, "nf4", torch.float32)
    student = PeftModel.from_pretrained(student, job.output / "model", is_trainable=True)
    assert_steps_match(job, updates, teacher, student)


def test_heads_that_cannot_be_computed_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(MiniatureCheck, "_find_logit_transform", lambda _: None)
    job = distillation_job(tmp_path, "gemma2", "cohere", {"beta": 0.4})

    _, progress, updates = job.train(after=record_updates(monkeypatch))

    assert_steps_match(job, updates, beta=0.4)
    assert sum("whole logits are built" in note for note in progress.runtime.notes) == 2


def test_the_on_policy_loss_and_gradient_are_those_of_trl(tmp_path, monkeypatch):
    job = distillation_job(tmp_path, settings=ON_POLICY)
    _, _, (_, (weights, gradients)) = job.train(after=record_updates(monkeypatch))
    answers, found = {}, {}
    for row in trained_rows(job)[1]:
        length = row["labels"].count(-100)
        answers[tuple(row["input_ids"][:length])] = row["input_ids"][length:]

    class WithOurSamples(DistillationTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            return [answers[tuple(ids)] for ids in prompt_ids]

    settings = DistillationConfig(
        str(tmp_path / "trl"),
        max_steps=1,
        per_device_train_batch_size=BATCH,
        max_grad_norm=0,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    rows = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in prompts(BATCH, first=BATCH)]
    trainer = WithOurSamples(
        model=str(job.base),
        teacher_model=str(tmp_path / "teacher"),
        args=settings,
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(job.base, pad_token="<|endoftext|>"),
    )
    load_weights(trainer.model, weights)
    trainer.create_optimizer().register_step_pre_hook(
        lambda *_: found.update({name: own.grad.clone() for name, own in trainer.model.named_parameters()})
    )

    assert_matches_stock((job.metrics()[1]["loss"], gradients), (trainer.train().training_loss, found))


def test_the_teacher_shares_prefixes_is_sharded_and_frozen_and_does_not_pile_up_its_passes(tmp_path, monkeypatch):
    seen, logit_factors = [], FrozenTeacher.logit_factors

    def recording(teacher, pack):
        factors = logit_factors(teacher, pack)
        weights = list(teacher.build.blocks[0].parameters())
        is_sharded = all(own.to_local().numel() < own.numel() for own in weights)
        seen.append((len(pack.tokens) < sum(pack.document_lengths), is_sharded, any(w.requires_grad for w in weights)))
        assert factors.hidden.shape == (len(pack.targets), 48)
        noted = teacher.build.fsdp_root._get_fsdp_state()._comm_ctx.post_forward_order
        assert len(noted) == len(teacher.build.blocks) + 1
        return factors

    monkeypatch.setattr(FrozenTeacher, "logit_factors", recording)
    job = distillation_job(tmp_path)
    (tmp_path / "rows.jsonl").write_text(jsonl([{"input_ids": [*range(40, 52), last, 7]} for last in range(2 * BATCH)]))

    _, _, found = job.train(2, after=lambda: seen, plan=SHARDED | {"micro_batch_tokens": 128})

    assert found == [(True, True, False)] * 2


@pytest.mark.parametrize("settings", [{}, ON_POLICY])
def test_a_killed_run_resumes_onto_its_curve(tmp_path, settings):
    sections = {"training": {"maxSteps": 4}, "checkpoint": {"everySteps": 1}, "dataset": {"evalUri": "held-out.jsonl"}}
    whole = distillation_job(tmp_path, settings=settings, monitoring={"evalEverySteps": 2}, **sections)
    (tmp_path / "held-out.jsonl").write_text(jsonl(prompts(3, first=20) if settings else token_rows(seed=1)))
    killed = whole.variant("killed")

    _, progress, _ = whole.train()
    with pytest.raises(Killed):
        killed.train(before=kill_at(4))
    killed.train(attempt=2)

    assert killed.curve() == whole.curve()
    assert all(torch.equal(own, whole.weights()[name]) for name, own in killed.weights().items())
    last, report = whole.metrics()[-1], (whole.output / "report.html").read_text()
    assert last["evalLoss"] < progress.progress.eval_loss_before
    assert "Held-out teacher agreement" in report
    if settings:
        assert not {"reward", "tiedGroups", "evalTokenAccuracy", "evalSamplerGapSum"} & last.keys()
        assert ("Sampled answers" in report, "eward" in report) == (True, False)
    else:
        loss, agreement = plain_loss(
            load_stock(whole.output / "model"), load_stock(tmp_path / "teacher"), token_rows(1)
        )
        assert (last["evalLoss"], last["evalTeacherAgreement"]) == pytest.approx((loss.item(), agreement), rel=1e-4)


@pytest.mark.parametrize("settings", [{}, ON_POLICY])
def test_a_job_of_no_steps_measures_the_distance_from_the_teacher(tmp_path, settings):
    job = distillation_job(tmp_path, settings=settings, training={"maxSteps": 0})
    same = job.variant("same", teacher={"uri": "base"})

    (_, other, _), (_, own, _) = job.train(), same.train()

    assert other.progress.eval_loss > 0.1
    assert (own.progress.eval_loss, own.progress.eval_metrics["evalTeacherAgreement"]) == pytest.approx(
        (0, 1), abs=1e-6
    )


def test_graders_score_the_held_out_answers_of_an_on_policy_job_but_not_its_samples(tmp_path):
    job = distillation_job(tmp_path, settings=ON_POLICY, dataset={"evalUri": "held-out.jsonl"})
    job.manifest.write_text(job.manifest.read_text() + "  graders: [{builtin: contains}]\n")
    (tmp_path / "held-out.jsonl").write_text(jsonl([row | {"answer": "a"} for row in prompts(3, first=20)]))

    job.train()

    assert job.metrics()[-1].keys() & {"evalScore", "evalLoss", "reward"} == {"evalScore", "evalLoss"}


@pytest.mark.parametrize(("precision", "beta"), [("fp32", 0), ("bf16", 0), ("bf16", 0.5), ("bf16", 1)])
def test_a_gradient_that_is_a_tenth_too_large_fails_the_start_up_check(tmp_path, monkeypatch, precision, beta):
    call, dtype = divergence.ChunkDivergence.__call__, {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]

    def wrong(self, logits, *arguments):
        losses, gradient = call(self, logits, *arguments)
        return losses, gradient * (1.1 if logits.dtype == dtype else 1)

    job = distillation_job(tmp_path, settings={"beta": beta}, runtime={"precision": precision})
    if precision == "bf16":
        assert step_was_checked(job.variant("sound").train()[1].runtime)
    monkeypatch.setattr(divergence.ChunkDivergence, "__call__", wrong)

    with pytest.raises(JobError, match="the gradient of") as error:
        job.train()

    assert error.value.reason == Reason.KERNEL_CHECK_FAILED


def test_a_fault_that_only_the_teacher_has_fails_its_start_up_check(tmp_path, monkeypatch):
    send_tokens_to_the_wrong_experts(monkeypatch, torch.bfloat16)

    with pytest.raises(JobError, match="In the teacher: The grouped matmul"):
        distillation_job(tmp_path, teacher="mixtral", runtime={"precision": "bf16"}).train()


def test_a_sampler_with_another_temperature_stops_an_on_policy_job(tmp_path, monkeypatch):
    sample = Sampler.sample
    monkeypatch.setattr(Sampler, "sample", lambda self, requests, _, *rest: sample(self, requests, 0.5, *rest))

    with pytest.raises(JobError, match=r"those of temperature 0\.5"):
        distillation_job(tmp_path, settings=ON_POLICY).train()
