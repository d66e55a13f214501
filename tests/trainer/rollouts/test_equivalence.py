"""GRPO's loss and gradients, against a plain loop on stock transformers and against TRL's own trainer."""

import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from finetune_api.plan import Sampling
from finetune_trainer.model.quantized_targets import round_weights
from finetune_trainer.training.accumulation import Accumulator
from support.architectures import load_stock
from support.engines import step_was_checked
from support.quantized import WIDE
from support.reinforcement import (
    GROUP_SIZE,
    grpo_job,
    load_weights,
    plain_advantages,
    plain_step,
    record_updates,
    samples_by_step,
)
from support.stock import assert_matches_stock, differences

pytestmark = pytest.mark.slow

LORA = {"lora": {"rank": 4}}
CP = {"runtime": {"contextParallel": 2}}
IN_LOCKSTEP = {"keep_gathered": False, "sampling": Sampling(batch_tokens=100, keep_gathered=False)}


def with_settings(temperature=1, **reinforcement):
    return {
        "training": {"reinforcement": {"groupSize": GROUP_SIZE, **reinforcement}},
        "generation": {"temperature": temperature},
    }


def stock_model(job, sections):
    model = load_stock(job.base)
    if "model" in sections:
        round_weights(model, "nf4", torch.float32)
    return PeftModel.from_pretrained(model, job.output / "model", is_trainable=True) if "lora" in sections else model


@pytest.mark.parametrize(
    ("family", "ranks", "sections", "plan", "kl", "temperature"),
    [
        ("llama", 1, {}, None, 0, 1),
        ("llama", 1, LORA, {"micro_batch_tokens": 64}, 0.5, 0.7),
        ("llama", 2, {}, IN_LOCKSTEP, 0.5, 1),
        ("llama", 2, LORA, None, 0, 1),
        ("llama", 2, CP, None, 0, 1.3),
        ("llama", 2, CP | LORA, None, 0.5, 1),
        ("llama", 1, LORA | {"model": {"quantization": "nf4"}}, None, 0.5, 1),
        ("gemma2", 1, {}, None, 0.5, 0.7),
        ("nemotron_h", 1, {}, None, 0.5, 1),
        ("nemotron_h", 2, LORA, None, 0, 1),
        ("nemotron_h", 2, CP, None, 0.5, 0.7),
        ("nemotron_h", 2, CP, None, 0, 1),
    ],
)
def test_every_step_matches_a_plain_loop(tmp_path, monkeypatch, family, ranks, sections, plan, kl, temperature):
    wide = WIDE if "model" in sections else None
    job = grpo_job(tmp_path, family, wide, **sections, **with_settings(temperature, kl=kl))

    result, progress, updates = job.train(ranks, after=record_updates(monkeypatch), plan=plan)

    assert (result, progress.runtime.sampler) == ("exported", "builtin")
    assert step_was_checked(progress.runtime), progress.runtime.notes
    model, steps = stock_model(job, sections), samples_by_step(job)
    assert len(steps) == len(updates) == 2
    assert {line["truncated"] for lines in steps for line in lines} == {True, False}
    for lines, metrics, (weights, gradients) in zip(steps, job.metrics(), updates, strict=True):
        expected = plain_step(model, lines, weights, updates[0][0], kl, temperature)
        assert_matches_stock((metrics["loss"], gradients), expected)
        assert metrics["trainedTokens"] == sum(len(line["answerIds"]) for line in lines)
        assert [line["advantage"] for line in lines[GROUP_SIZE : 2 * GROUP_SIZE]] == [0] * GROUP_SIZE
    if kl:
        assert job.metrics()[0]["kl"] == 0
        without_kl = plain_step(model, lines, weights, updates[0][0], 0, temperature)
        assert differences((metrics["loss"], gradients), without_kl)


@pytest.mark.parametrize(("kl", "temperature", "scales"), [(0, 1, True), (0.5, 0.7, True), (0, 1, False)])
def test_the_advantages_and_the_gradient_are_those_of_trl(tmp_path, monkeypatch, kl, temperature, scales):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    graders = [{"function": "rewards:sometimes", "weight": 0.5}]
    job = grpo_job(tmp_path, graders=graders, **with_settings(temperature, kl=kl, scaleRewards=scales))
    _, _, (_, (weights, gradients)) = job.train(after=record_updates(monkeypatch))
    lines, found = samples_by_step(job)[1], {}
    assert None in [line["reward"] for line in lines]
    functions = {}
    exec((tmp_path / "rewards.py").read_text(), functions)

    settings = GRPOConfig(
        str(tmp_path / "trl"),
        max_steps=1,
        per_device_train_batch_size=len(lines),
        num_generations=GROUP_SIZE,
        reward_weights=[0.5],
        beta=kl,
        temperature=temperature,
        scale_rewards="group" if scales else "none",
        max_grad_norm=0,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    sampled = {"prompt_ids": [own["promptIds"] for own in lines], "completion_ids": [own["answerIds"] for own in lines]}
    trainer = GRPOTrainer(
        model=str(job.base),
        args=settings,
        reward_funcs=functions["sometimes"],
        train_dataset=Dataset.from_list([{"prompt": "unused"}] * 3),
        processing_class=AutoTokenizer.from_pretrained(job.base, pad_token="<|endoftext|>"),
        rollout_func=lambda *_: sampled | {"logprobs": None},
    )
    load_weights(trainer.model, weights)  # Its reference keeps the starting weights.
    trainer.create_optimizer().register_step_pre_hook(
        lambda *_: found.update({name: own.grad.clone() for name, own in trainer.model.named_parameters()})
    )
    trainer.train()

    assert [line["advantage"] for line in lines] == pytest.approx(list(trainer._logs["advantages"]), abs=1e-5)
    assert [line["advantage"] for line in lines] == pytest.approx(plain_advantages(lines, scales))
    assert_matches_stock((0, gradients), (0, found))  # TRL's loss has the value of -A, and not of -A l.


@pytest.mark.parametrize("capacity", [80, 512])
def test_a_prompt_is_computed_once_and_a_tied_group_not_at_all(tmp_path, monkeypatch, capacity):
    packed, backward = [], Accumulator.backward

    def recording(accumulator, batch, scaler):
        if batch.review:
            packed.append(sum(len(pack.tokens) for own in batch.micro_batches for pack in own.packs))
        return backward(accumulator, batch, scaler)

    monkeypatch.setattr(Accumulator, "backward", recording)
    job = grpo_job(tmp_path)

    _, _, tokens = job.train(after=lambda: packed, plan={"micro_batch_tokens": capacity})

    for computed, lines in zip(tokens, samples_by_step(job), strict=True):
        trained = [line for line in lines if line["advantage"]]
        prompts = {tuple(line["promptIds"]) for line in trained}
        assert len(prompts) == 2
        assert computed <= sum(map(len, prompts)) + sum(len(line["answerIds"]) - 1 for line in trained)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_step_of_only_tied_groups_moves_the_weights_as_adamw_does_on_zeros(tmp_path, monkeypatch, ranks):
    rows = [{"prompt": f"What is {number}?", "ties": number in (0, 2)} for number in range(4)]
    training = {"batchSize": 1, "maxSteps": 4, "schedule": "constant", "warmupRatio": 0, "maxGradNorm": 1e6}
    job = grpo_job(tmp_path, rows=rows, training=training)

    _, _, updates = job.train(ranks, after=record_updates(monkeypatch))

    assert [(own["tiedGroups"], own["gradNorm"] > 0) for own in job.metrics()] == [(1, False), (0, True)] * 2
    assert all(0 < own["samplerGap"] < 1e-5 for own in job.metrics())
    model = load_stock(job.base)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0)
    for weights, gradients in updates:
        for name, parameter in model.named_parameters():
            torch.testing.assert_close(weights[name], parameter.detach())
            parameter.grad = gradients[name]
        optimizer.step()
