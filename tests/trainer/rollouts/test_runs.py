"""Whole GRPO jobs: what they report, how they resume, and the faults that stop them."""

import json
import statistics
from itertools import pairwise

import pytest
from peft import PeftModel
from transformers import AutoTokenizer

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.base.mailbox import Mailbox, RankChannel
from finetune_trainer.generation.sampler import Sampler
from finetune_trainer.generation.training_model import BuiltinSampler
from finetune_trainer.launch.watchdog import Watchdog
from finetune_trainer.model.reference_weights import ReferenceWeights
from support.architectures import load_stock
from support.commands import finetune
from support.data import jsonl
from support.images import save_picture, save_vision_model
from support.reinforcement import (
    GROUP_SIZE,
    grpo_job,
    plain_step,
    prompt_rows,
    record_updates,
    samples_by_step,
)
from support.runs import Killed, kill_at
from support.stock import assert_matches_stock

pytestmark = pytest.mark.slow

KL = {"reinforcement": {"groupSize": GROUP_SIZE, "kl": 0.5}}


def sampled_ids(job):
    return [[(line["promptIds"], line["answerIds"]) for line in lines] for lines in samples_by_step(job)]


def test_a_step_reports_its_samples_and_held_out_prompts_give_the_score(tmp_path):
    graders = ("by_ids", {"function": "rewards:length", "weight": 0.1})
    job = grpo_job(tmp_path, graders=graders, dataset={"evalUri": "held-out.jsonl"}, output={"select": "best"})
    (tmp_path / "held-out.jsonl").write_text(jsonl(prompt_rows(4, first=20)))

    _, progress, _ = job.train()

    tokenizer = AutoTokenizer.from_pretrained(job.base)
    for metrics, lines in zip(job.metrics(), samples_by_step(job), strict=True):
        ids = [line["answerIds"] for line in lines]
        expected = {
            "reward": statistics.fmean(line["reward"] for line in lines),
            "graderLength": statistics.fmean(map(len, ids)),
            "answerLength": statistics.fmean(map(len, ids)),
            "truncatedAnswers": statistics.fmean(line["truncated"] for line in lines),
        }
        assert {name: metrics[name] for name in expected} == pytest.approx(expected)
        assert metrics["reward"] == pytest.approx(metrics["graderByIds"] + 0.1 * metrics["graderLength"])
        assert 5 < metrics["entropy"] < 6.3  # A uniform choice among 512 tokens has 6.24.
        assert "evalScore" in metrics
        assert "evalLoss" not in metrics
    first = samples_by_step(job)[0][0]
    chat = [{"role": "user", "content": first["prompt"]}]
    assert first["promptIds"] == tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert any(tokenizer.encode(line["answer"]) != line["answerIds"] for line in lines if line["truncated"])
    steps = progress.progress
    assert [steps.first_reward, steps.reward] == [metrics["reward"] for metrics in job.metrics()]
    assert steps.score.mean == max(metrics["evalScore"] for metrics in job.metrics())
    assert len((job.output / "predictions.jsonl").read_text().splitlines()) == 4
    report = (job.output / "report.html").read_text()
    assert "The mean reward went from" in report
    assert report.index("<h2>Reward</h2>") < report.index("<h2>Held-out score</h2>") < report.index("Sampled answers")
    assert [group["step"] for group in job.record()["samples"]] == [1, 2]


def test_every_layout_samples_the_same_answers(tmp_path):
    job = grpo_job(tmp_path)
    others = [job.variant("two"), job.variant("split", runtime={"contextParallel": 2})]

    job.train()
    for other in others:
        other.train(2)

    assert [sampled_ids(other) for other in others] == [sampled_ids(job)] * 2


def test_a_prompt_that_a_step_holds_twice_gets_other_answers(tmp_path):
    job = grpo_job(tmp_path, rows=prompt_rows(1) * 2, training={"maxSteps": 1})

    job.train()

    assert len({tuple(answer) for _, answer in sampled_ids(job)[0]}) == 2 * GROUP_SIZE


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_or_interrupted_run_skips_and_repeats_no_prompt(tmp_path, ranks):
    training = {"maxSteps": 5, "shuffle": True} | KL
    whole = grpo_job(tmp_path, training=training, checkpoint={"everySteps": 2})
    job = whole.variant("resumed")
    whole.train(ranks)

    def interrupt(phase, step, channel):
        if (phase, step) == ("generating", 2):
            channel.request_stop()

    assert job.train(ranks, before=interrupt)[0] == "interrupted"
    with pytest.raises(Killed):
        job.train(ranks, before=kill_at(4, "grading"))
    with (job.output / "samples.jsonl").open("a") as file:
        file.write('{"formatVersion":1,"step":4,"fi')
    job.train(ranks)

    assert job.curve() == whole.curve()
    assert samples_by_step(job) == samples_by_step(whole)
    assert sorted(line["line"] for lines in samples_by_step(job)[:3] for line in lines[::GROUP_SIZE]) == [*range(1, 8)]
    assert not (job.output / "replaced").exists()


def test_a_long_step_that_shows_progress_is_not_taken_for_a_stall(tmp_path):
    activities = []
    _, _, begun = grpo_job(tmp_path).train(before=lambda *own: activities.append(own[:2]), after=lambda: activities)
    mailbox = Mailbox(tmp_path)
    channel, watchdog = RankChannel(mailbox, 0), Watchdog(mailbox, grace_seconds=120)

    for (before, _), (activity, step) in pairwise(begun):
        channel.begin(activity, step)
        for _ in range(60 if before == "grading" else 0):
            mailbox.report_alive()
            watchdog.tick(60)

    assert ("grading", 2) in begun
    assert watchdog.failure is None


def test_a_users_file_named_samples_is_kept(tmp_path):
    job = grpo_job(tmp_path, monitoring={"samplesPerStep": 1})
    job.output.mkdir()
    (job.output / "samples.jsonl").write_text('{"mine": 1}')

    job.train()

    assert [file.read_text() for file in job.output.glob("replaced/*/samples.jsonl")] == ['{"mine": 1}']
    assert list(map(len, samples_by_step(job))) == [GROUP_SIZE] * 2


def test_the_kl_term_is_against_the_adapter_that_the_run_starts_from(tmp_path, monkeypatch):
    first = grpo_job(tmp_path, lora={"rank": 4}, training={"learningRate": 3e-2})
    first.train()
    job = first.variant("second", model={"uri": "job-output/model"}, training=KL)

    _, _, (_, (weights, gradients)) = job.train(after=record_updates(monkeypatch))

    model = PeftModel.from_pretrained(load_stock(first.base), first.output / "model", is_trainable=True)
    start = {name: model.get_parameter(name).detach().clone() for name in weights}
    expected = plain_step(model, samples_by_step(job)[1], weights, start, kl=0.5)
    assert_matches_stock((job.metrics()[1]["loss"], gradients), expected)


def wrong_temperature(monkeypatch):
    sample = Sampler.sample
    monkeypatch.setattr(Sampler, "sample", lambda self, requests, _, *rest: sample(self, requests, 0.7, *rest))


def stale_weights(monkeypatch):
    sample = BuiltinSampler.sample

    def with_first_weights(sampler, *arguments, **options):
        if not hasattr(sampler, "first"):
            sampler.first = ReferenceWeights(sampler._build.checkpoint_model)
        with sampler.first.in_use():
            return sample(sampler, *arguments, **options)

    monkeypatch.setattr(BuiltinSampler, "sample", with_first_weights)


def stale_version(monkeypatch):
    sample = BuiltinSampler.sample
    monkeypatch.setattr(BuiltinSampler, "sample", lambda *arguments, **_: sample(*arguments[:3], 0))


@pytest.mark.parametrize(
    ("plant", "precision", "grader", "step", "cause"),
    [
        (wrong_temperature, "fp32", "by_ids", 1, r"those of temperature 0\.(69|7|71), and not 1"),
        (wrong_temperature, "bf16", "constant", 1, r"those of temperature 0\.(69|7|71), and not 1"),
        (stale_weights, "fp32", "by_ids", 2, "it has stale or other weights"),
        (stale_weights, "bf16", "by_ids", 2, "it has stale or other weights"),
        (stale_version, "fp32", "by_ids", 2, "those of step 0 and not of step 1"),
    ],
)
def test_a_sampler_that_is_not_the_model_stops_the_job(tmp_path, monkeypatch, precision, plant, grader, step, cause):
    job = grpo_job(tmp_path, graders=[grader], runtime={"precision": precision}, training={"warmupRatio": 0})
    with monkeypatch.context() as planted:
        plant(planted)
        with pytest.raises(JobError, match=f"At step {step} the builtin sampler.*{cause}") as failure:
            job.train()

    assert (failure.value.reason, len(job.metrics())) == (Reason.SAMPLER_MISMATCH, step - 1)
    sound = job.variant("sound")
    sound.train()
    job.train()
    assert job.curve() == sound.curve()


def test_answers_that_cross_the_switch_of_long_rope_raise_no_false_alarm(tmp_path):
    rows = [{"prompt": "1" * length, "ties": False} for length in (1, 18, 19, 20, 21, 40)]
    job = grpo_job(tmp_path, "phi3", rows=rows, generation={"maxNewTokens": 12})

    job.train()

    lengths = [(len(prompt), len(prompt) + len(answer)) for step in sampled_ids(job) for prompt, answer in step]
    assert any(prompt <= 32 < whole - 1 for prompt, whole in lengths)
    assert all(metrics["samplerGap"] < 1e-5 for metrics in job.metrics())


def test_prompts_and_answers_of_one_token_are_trained_and_exported(tmp_path):
    template = "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' }}{% endfor %}"
    rows = [{"prompt": str(digit), "ties": False} for digit in range(6)]
    job = grpo_job(tmp_path, rows=rows, model={"chatTemplate": template}, generation={"maxNewTokens": 1}, training=KL)

    assert job.train()[0] == "exported"

    assert {(len(prompt), len(answer)) for step in sampled_ids(job) for prompt, answer in step} == {(1, 1)}
    assert job.metrics()[0]["gradNorm"] > 0


def test_ties_and_truncated_answers_are_warned_of_once(tmp_path):
    job = grpo_job(tmp_path, graders=["constant"], training={"maxSteps": 6}, generation={"maxNewTokens": 1})

    result, progress, _ = job.train()

    tied, truncated = progress.progress.warnings
    assert (result, tied.reason, truncated.reason) == ("exported", "GroupsTied", "AnswersTruncated")
    assert tied.message.startswith("In steps 1 to 5 all answers to a prompt got the same reward (0.1 on average)")
    assert "Raise generation.maxNewTokens" in truncated.message
    assert {line["advantage"] for lines in samples_by_step(job) for line in lines} == {0}
    assert "nothing was learned" in (job.output / "report.html").read_text()


def test_a_grader_that_fails_in_training_stops_every_rank_after_a_checkpoint(tmp_path):
    job = grpo_job(tmp_path, graders=["late"])
    with (tmp_path / "rewards.py").open("a") as file:
        file.write(
            "def late(completions, prompts, trainer_state, **_):\n"
            "    assert not (trainer_state.global_step and 'is 4' in ''.join(prompts)), 'no judge'\n"
            "    return [len(own) for own in completions]\n"
        )

    with pytest.raises(JobError, match=r"at step 2, graders failed on 4 of 12 .*line 5.*no judge.*from step 1 of 2"):
        job.train(2)


def test_prompts_with_images_are_sampled_and_trained_with_them(tmp_path):
    job = grpo_job(tmp_path, training={"maxSteps": 1, "batchSize": 2}, model={"uri": "vision"})
    save_vision_model(tmp_path / "vision", "qwen3_vl")
    for number in range(2):
        save_picture(tmp_path / f"{number}.png", seed=number)
    rows = [{"prompt": "<image>What is it?", "image": f"{number}.png", "ties": False} for number in range(2)]
    (tmp_path / "rows.jsonl").write_text(jsonl(rows))

    _, progress, _ = job.train()

    assert "the prompts have images" in progress.runtime.notes[-1]
    assert job.metrics()[0]["samplerGap"] < 1e-5
    assert job.metrics()[0]["gradNorm"] > 0


def test_evaluate_takes_new_prompts_without_answers(tmp_path, forked_ranks):
    job = grpo_job(tmp_path, dataset={"columns": {"prompt": "prompt"}}, lora={"rank": 4})
    job.train()
    (tmp_path / "new.jsonl").write_text(jsonl(prompt_rows(3, first=30)))

    options = ("--data", tmp_path / "new.jsonl", "--to", tmp_path / "judged", "--trust-remote-code", "-o", "json")
    result = finetune("evaluate", job.output, *options)

    assert result.code == 0, result.err
    scores = [json.loads(line)["score"] for line in (tmp_path / "judged/predictions.jsonl").read_text().splitlines()]
    assert json.loads(result.out)["evalScore"] == pytest.approx(statistics.fmean(scores))
    assert scores[1] == 0.1
