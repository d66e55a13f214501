"""Jobs with graders: their answers are stock's on the export, in every layout and across restarts."""

import json
import shutil

import pytest
import torch
import yaml
from peft import PeftModel
from transformers import AutoTokenizer, GenerationConfig
from transformers.cache_utils import Cache

from finetune_api.errors import JobError
from finetune_api.plan import Sampling
from finetune_api.reasons import Reason
from finetune_trainer.generation.sampler import Sampler
from finetune_trainer.generation.text import AnswerText
from finetune_trainer.grading.graders import Graders
from finetune_trainer.grading.grades import Grade
from finetune_trainer.model.quantized_targets import round_weights
from finetune_trainer.training import held_out_scores
from support.architectures import load_stock
from support.data import jsonl
from support.images import save_picture, save_vision_model, stock_inputs, stock_processor, turn
from support.runs import Killed, TinyJob, kill_at, wait_until, write_rows

pytestmark = pytest.mark.slow

NEW_TOKENS = 14
GRADED = {"graders": [{"builtin": "exact-match"}], "generation": {"maxNewTokens": NEW_TOKENS}}
IN_LOCKSTEP = {"keep_gathered": False, "sampling": Sampling(batch_tokens=100, keep_gathered=False)}
GATHERED_ONCE = {"keep_gathered": False, "sampling": Sampling(batch_tokens=4096, keep_gathered=True)}


def graded_job(folder, family="llama", model_settings=None, training=None, **sections):
    job = TinyJob.create(folder, family, model_settings, dataset={"evalUri": "held-out.jsonl"}, **sections)
    write_rows(folder / "held-out.jsonl", 5, seed=1)
    return with_graders(job.variant("job", training={"maxSteps": 2, "learningRate": 1e-2} | (training or {})))


def with_graders(job):
    return TinyJob.write(job.manifest.parent, "job", yaml.safe_load(job.manifest.read_text())["spec"] | GRADED)


def predictions(job):
    return [json.loads(line) for line in (job.output / "predictions.jsonl").read_bytes().splitlines()]


@pytest.fixture
def generated(monkeypatch):
    """The ids of every row's answer, by step. A rank's copy is returned through `train(after=...)`."""
    by_step, answers = {}, held_out_scores.held_out_answers

    def recording(trainer, generation, peers, step):
        found = answers(trainer, generation, peers, step)
        by_step[step] = [answer.ids for answer in found]
        return found

    monkeypatch.setattr(held_out_scores, "held_out_answers", recording)
    return lambda: by_step


@pytest.fixture
def telling_scores(monkeypatch):
    """Makes the score depend on every token, since a tiny model gets no answer right."""

    def grade(_, completions, **__):
        scores = [sum(completion.ids) / 1000 for completion in completions]
        return [Grade(score=score, scores={"exact-match": score}) for score in scores]

    monkeypatch.setattr(Graders, "grade", grade)


def stock_answers(model, settings_folder, inputs):
    stops = GenerationConfig.from_pretrained(settings_folder).eos_token_id
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": stops}
    return [model.eval().generate(**own, **options)[0, own["input_ids"].size(1) :].tolist() for own in inputs]


def chat_inputs(job):
    tokenizer = AutoTokenizer.from_pretrained(job.base)
    rows = map(json.loads, (job.manifest.parent / "held-out.jsonl").read_text().splitlines())
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    return [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt") for chat in chats]


@pytest.mark.parametrize(
    ("family", "lora", "ranks", "plan"),
    [
        ("llama", True, 2, {"context_parallel": 2, "shard_size": 1}),
        ("gemma2", True, 1, {"activation_checkpointing": True}),
        ("mistral", False, 2, IN_LOCKSTEP | {"context_parallel": 2}),
        ("nemotron_h", True, 1, {}),
        ("nemotron_h", False, 2, GATHERED_ONCE),
        ("mixtral", False, 1, {}),
        ("mixtral", True, 2, IN_LOCKSTEP | {"shard_size": 2}),
        ("mixtral", False, 2, GATHERED_ONCE | {"expert_parallel": 2}),
    ],
    ids=lambda value: "plan" if isinstance(value, dict) else None,
)
def test_greedy_answers_equal_stocks_on_the_base_and_on_the_export(tmp_path, generated, family, lora, ranks, plan):
    adapters = {"lora": {"rank": 4, "experts": family == "mixtral"}} if lora else {}
    job = graded_job(tmp_path, family, monitoring={"evalEverySteps": 2}, **adapters)

    *_, answers = job.train(ranks, after=generated, plan=plan)

    exported, inputs = job.output / "model", chat_inputs(job)
    model = PeftModel.from_pretrained(load_stock(job.base), exported) if lora else load_stock(exported)
    assert answers[0] == stock_answers(load_stock(job.base), job.base, inputs)
    assert answers[2] == stock_answers(model, exported, inputs)
    assert answers[0] != answers[2]


def test_a_model_with_dynamic_rope_answers_each_prompt_as_it_would_alone(tmp_path, generated):
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 10000.0}
    settings = {"max_position_embeddings": 24, "tie_word_embeddings": False, "rope_parameters": rope}
    job = graded_job(tmp_path, model_settings=settings, training={"maxSteps": 0, "maxLength": 128})

    write_rows(tmp_path / "held-out.jsonl", 12, seed=1)

    *_, answers = job.train(after=generated)

    # Stock's dynamic RoPE remembers its longest input, so each prompt gets a model of its own.
    assert answers[0] == [stock_answers(load_stock(job.base), job.base, [own])[0] for own in chat_inputs(job)]


def test_a_4_bit_base_answers_as_stock_does_with_the_same_rounded_weights(tmp_path, generated):
    widths = {"hidden_size": 64, "num_attention_heads": 2}
    job = graded_job(tmp_path, model_settings=widths, lora={"rank": 4}, model={"quantization": "nf4"})

    *_, answers = job.train(2, after=generated, plan=GATHERED_ONCE | {"shard_size": 2})

    base = load_stock(job.base)
    round_weights(base, "nf4", torch.float32, ())
    assert answers[2] == stock_answers(
        PeftModel.from_pretrained(base, job.output / "model"), job.base, chat_inputs(job)
    )


@pytest.mark.parametrize(
    ("model_type", "ranks"), [("qwen3_vl", 2), ("qwen2_5_vl", 1), ("gemma3", 1), ("gemma4", 1), ("idefics3", 1)]
)
def test_answers_about_images_equal_stocks(tmp_path, generated, model_type, ranks):
    save_vision_model(tmp_path / "base", model_type)
    questions = [(None, "What is it?"), ("Which is a cat,", None, "or", None), ("No picture?",), (None, "And this?")]
    rows = []
    for number, parts in enumerate(questions):
        names = [f"{number}-{image}.png" for image in range(parts.count(None))]
        for seed, name in enumerate(names):
            save_picture(tmp_path / name, (24 + 8 * number, 16 + 8 * seed), seed=10 * number + seed)
        rows.append({"messages": [turn("user", *parts), turn("assistant", "cat")], "images": names})
    (tmp_path / "held-out.jsonl").write_text(jsonl(rows))
    (tmp_path / "rows.jsonl").write_text(jsonl(rows).replace("?", "!").replace(',"}', ';"}'))
    spec = {"model": {"uri": "base"}, "dataset": {"uri": "rows.jsonl", "evalUri": "held-out.jsonl"}}
    job = TinyJob.write(tmp_path, "job", spec | GRADED | {"training": {"maxSteps": 1}, "output": {"uri": "output"}})

    *_, answers = job.train(ranks, after=generated)

    exported, processor = job.output / "model", stock_processor(job.base)
    inputs = [stock_inputs(processor, row | {"messages": row["messages"][:1]}, tmp_path, prompt=True) for row in rows]
    assert answers[1] == stock_answers(load_stock(exported), exported, inputs)


@pytest.mark.parametrize("plan", [IN_LOCKSTEP, GATHERED_ONCE], ids=["in lockstep", "gathered once"])
def test_evaluating_does_not_change_the_training_curve(tmp_path, plan):
    job = graded_job(tmp_path, model_settings={"attention_dropout": 0.2}, monitoring={"evalEverySteps": 1})
    (tmp_path / "plain").mkdir()
    plain = TinyJob.create(tmp_path / "plain", model_settings={"attention_dropout": 0.2})
    plain = plain.variant("job", training={"maxSteps": 2, "learningRate": 1e-2})

    job.train(2, plan=plan)
    plain.train(2, plan={"keep_gathered": False})

    assert [(line["loss"], line["gradNorm"]) for line in job.metrics()] == [
        (line["loss"], line["gradNorm"]) for line in plain.metrics()
    ]
    torch.testing.assert_close(job.weights(), plain.weights(), rtol=0, atol=0)


@pytest.mark.usefixtures("telling_scores")
@pytest.mark.parametrize("loses_work", [False, True])
def test_a_killed_run_resumes_with_the_same_scores_and_exports_the_best(tmp_path, generated, loses_work):
    sections = {"output": {"select": "best"}, "checkpoint": {"everySteps": 1}, "monitoring": {"evalEverySteps": 1}}
    job = graded_job(tmp_path, training={"maxSteps": 4}, **sections)
    job.train()
    curve, lines, record = job.curve(), predictions(job), job.record()
    shutil.rmtree(job.output)

    with pytest.raises(Killed):
        job.train(before=kill_at(4, "generating"))
    if loses_work:
        shutil.rmtree(job.output / ".work")
    *_, answers = job.train(after=generated)

    assert job.record()["starts"][-1]["fromStep"] >= 2
    assert (job.curve(), predictions(job)) == (curve, lines)
    assert job.record()["evalMetricsBefore"] == record["evalMetricsBefore"]
    assert (0 in answers) == loses_work
    best = max(curve, key=lambda line: line["evalScore"])
    assert job.record()["final"]["progress"]["exportedStep"] == best["step"] < 4
    assert sum(line["score"] for line in lines) / len(lines) == pytest.approx(best["evalScore"])
    assert [(line["file"], line["line"]) for line in lines] == [("held-out.jsonl", line) for line in range(1, 6)]


@pytest.mark.usefixtures("telling_scores")
def test_a_signal_while_generating_saves_the_step_and_the_next_attempt_evaluates_it(tmp_path):
    job = graded_job(tmp_path)

    def signal_rank_1(phase, step, channel):
        if (phase, step) == ("generating", 2) and torch.distributed.get_rank() == 1:
            channel.request_stop()

    assert job.train(2, before=signal_rank_1, plan=IN_LOCKSTEP)[0] == "interrupted"
    assert "evalScore" not in job.metrics()[-1]
    assert job.train()[0] == "exported"

    assert job.record()["starts"][-1]["fromStep"] == 2
    assert job.metrics()[-1]["evalScore"] > 0


@pytest.mark.parametrize("phase", ["generating", "grading"])
def test_a_signal_to_one_pod_ends_the_work_of_another_that_would_outlast_the_grace_period(tmp_path, monkeypatch, phase):
    job = graded_job(tmp_path, training={"maxSteps": 1})

    def sample_until_interrupted(_, requests, temperature, on_tokens):
        wait_until(lambda: on_tokens([]), "the signal")

    def signal_rank_1(current, step, channel):
        if (current, step) != (phase, 1):
            return
        if torch.distributed.get_rank() == 1:
            channel.request_stop()
        elif phase == "generating":
            monkeypatch.setattr(Sampler, "sample", sample_until_interrupted)
        else:  # This pattern backtracks until the grader's time limit.
            monkeypatch.setattr(AnswerText, "__call__", lambda *_: "a" * 60 + "b")

    spec = yaml.safe_load(job.manifest.read_text())["spec"]
    job = TinyJob.write(tmp_path, "job", spec | {"graders": [{"builtin": "regex", "pattern": "^(?:a+)+$"}]})

    assert job.train(2, before=signal_rank_1)[0] == "interrupted"
    assert len(job.checkpoints()) == 1


def test_logits_that_overflow_fp16_name_the_precision_so_that_the_job_is_retried_in_fp32(tmp_path):
    job = graded_job(tmp_path, runtime={"precision": "fp16"})
    model = load_stock(job.base)
    model.model.layers[0].mlp.up_proj.weight.data *= 1e3
    model.model.layers[0].mlp.down_proj.weight.data *= 1e4
    model.save_pretrained(job.base)

    with pytest.raises(JobError, match="generated answer") as raised:
        job.train()

    assert (raised.value.reason, raised.value.field) == (Reason.NON_FINITE_LOSS, "spec.runtime.precision")


def test_a_grader_that_fails_late_costs_no_step(tmp_path, monkeypatch):
    job, grade = graded_job(tmp_path), Graders.grade

    def down_at_step_2(graders, completions, *, step, **options):
        if step < 2:
            return grade(graders, completions, step=step, **options)
        return [Grade(score=None, scores={}, error="the judge is down") for _ in completions]

    with monkeypatch.context() as patches:
        patches.setattr(Graders, "grade", down_at_step_2)
        with pytest.raises(JobError, match="the judge is down") as raised:
            job.train(2)
    job.train()

    assert raised.value.reason == Reason.GRADER_FAILED
    assert job.record()["starts"][-1]["fromStep"] == 2


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_cache_that_is_wrong_only_at_full_size_fails_the_job(tmp_path, monkeypatch, precision):
    job, update = graded_job(tmp_path, training={"maxSteps": 1}, runtime={"precision": precision}), Cache.update
    job.train()  # Without the fault it passes.
    shutil.rmtree(job.output)

    def forgetful(cache, keys, values, *args, **kwargs):
        keys, values = update(cache, keys, values, *args, **kwargs)
        return keys, values.roll(1, dims=0) if keys.size(2) > 20 else values

    monkeypatch.setattr(Cache, "update", forgetful)
    with pytest.raises(JobError, match="other log-probabilities than training") as raised:
        job.train()

    assert raised.value.reason == Reason.KERNEL_CHECK_FAILED


@pytest.mark.usefixtures("telling_scores")
@pytest.mark.parametrize(("lora", "ranks"), [({}, 2), ({"lora": {"rank": 4}}, 1)], ids=str)
def test_a_job_of_no_steps_scores_a_result_as_its_run_did_and_exports_nothing(tmp_path, lora, ranks):
    trained = graded_job(tmp_path, **lora)
    trained.train()
    spec = {"model": {"uri": "job-output"}, "dataset": {"uri": "held-out.jsonl"}, "output": {"uri": "judged"}}
    job = TinyJob.write(tmp_path, "judge", spec | GRADED | lora | {"training": {"maxSteps": 0}})

    result, report, _ = job.train(ranks)

    assert result == "exported"
    assert [line["answer"] for line in predictions(job)] == [line["answer"] for line in predictions(trained)]
    assert report.progress.eval_metrics["evalScore"] == trained.metrics()[-1]["evalScore"]
    assert report.progress.eval_loss == pytest.approx(trained.metrics()[-1]["evalLoss"], rel=1e-5)
    visible = {path.name for path in job.output.iterdir() if not path.name.startswith(".")}
    assert visible == {"run.json", "metrics.jsonl", "predictions.jsonl", "report.html"}
