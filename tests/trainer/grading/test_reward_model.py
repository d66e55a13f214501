"""A reward model as a grader: its scores beside stock transformers', what is refused, and its part in a run."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from finetune_api.errors import JobError
from finetune_api.named_models import grader_field
from finetune_trainer.data.reward_input import RewardInput
from finetune_trainer.grading import trial
from finetune_trainer.grading.functions import BadGrader
from finetune_trainer.grading.reward_model import RewardModel
from finetune_trainer.grading.reward_model_setup import reward_model_setups
from finetune_trainer.launch.stages import prepare_stage
from finetune_trainer.training.held_out_scores import HeldOutScores
from support.data import chat, pairs
from support.images import save_picture, save_vision_model
from support.models import save_tiny_model
from support.reinforcement import grpo_job, samples_by_step
from support.reward_models import OWN_TOKENIZER, save_reward_adapter, save_reward_model, stock_score
from support.tokenizers import save_tiny_tokenizer

CHAT = chat("system: Be brief.", "user: What is 2 and 2?", "assistant: 4", "user: And 3?")["messages"]
ANSWERS = [("What is the sum?", "It is 7."), (CHAT, "7"), (CHAT, "")]


def graded_by(uri, **generation):
    return {"graders": [{"model": str(uri)}], "training": {"objective": "grpo"}, "generation": generation}


def loaded(job, uri, **generation):
    prepared = job.prepare(pairs(3), **graded_by(uri, **generation))
    return RewardModel(reward_model_setups(prepared.other_models)[str(uri)].to_wire())


@pytest.mark.parametrize(
    ("family", "config"),
    [("llama", {}), ("llama", {"pad_token_id": 2}), ("gemma2", {"attn_logit_softcapping": 0.05}), ("bert", {})],
)
def test_the_score_is_stocks_on_each_text_alone(job, family, config):
    folder = job.folder / "rm"
    stock = save_reward_model(folder, family, **config)
    expected = [stock_score(stock, folder, *pair) for pair in ANSWERS]
    assert loaded(job, folder)(ANSWERS) == pytest.approx(expected, abs=1e-5)
    assert len(set(expected)) == len(ANSWERS)


def test_an_adapter_from_peft_is_scored_with_its_own_head_and_tokenizer(job):
    folder = job.folder / "rm"
    stock = save_reward_adapter(folder, save_tiny_tokenizer(save_tiny_model(job.folder / "base")))
    expected = [stock_score(stock, folder, *pair) for pair in ANSWERS]
    assert loaded(job, folder)(ANSWERS) == pytest.approx(expected, abs=1e-5)


def test_an_adapter_is_scored_with_the_config_that_it_was_trained_with(job):
    folder, base = job.folder / "rm", job.folder / "base"
    rope = {"rope_type": "yarn", "factor": 32.0, "rope_theta": 500.0, "original_max_position_embeddings": 16}
    patch = {"max_position_embeddings": 512, "rope_parameters": rope}
    stock = save_reward_adapter(folder, save_tiny_tokenizer(save_tiny_model(base, **patch)))
    save_tiny_model(base, max_position_embeddings=16)
    (folder / "config_overrides.json").write_text(json.dumps(patch))

    expected = [stock_score(stock, folder, *pair) for pair in ANSWERS]
    assert loaded(job, folder)(ANSWERS) == pytest.approx(expected, abs=1e-5)


def test_a_model_without_a_template_reads_plain_text_and_refuses_chats(job):
    folder = job.folder / "rm"
    save_reward_model(folder, tokenizer=OWN_TOKENIZER | {"chat_template": None})
    assert RewardInput(folder).ids("What is", " it") == AutoTokenizer.from_pretrained(folder)("What is it").input_ids
    assert "has no chat template" in job.refusal([{"prompt": CHAT}], **graded_by(folder)).message


def test_a_text_beyond_the_context_is_refused_or_fails_and_is_never_truncated(job):
    folder = job.folder / "rm"
    save_reward_model(folder, max_position_embeddings=64)
    assert "no room for an answer of 256" in job.refusal(pairs(3), **graded_by(folder)).message
    with pytest.raises(BadGrader, match="its context is 64"):
        loaded(job, folder, maxNewTokens=8)([("What?", "x" * 64)])


def without_head(folder):
    save_reward_model(folder)
    tensors = load_file(folder / "model.safetensors")
    del tensors["score.weight"]
    save_file(tensors, folder / "model.safetensors")


def adapter_without_head(folder):
    save_reward_adapter(folder, save_tiny_model(folder.with_name("base")), task_type=None)


def adapter_on_a_base_without_head(folder):
    without_head(folder.with_name("base"))
    save_reward_adapter(folder, folder.with_name("base"), task_type=None)


@pytest.mark.parametrize(
    ("save", "words"),
    [
        (lambda folder: save_tiny_tokenizer(save_tiny_model(folder)), "it gives no score"),
        (lambda folder: save_reward_model(folder, num_labels=3), "a classifier with 3 outputs"),
        (without_head, "its files lack score.weight"),
        (adapter_without_head, "it gives no score"),
        (adapter_on_a_base_without_head, "its files lack score.weight"),
        (lambda folder: save_reward_model(folder, tokenizer={"chat_template": "<s>"}), "leaves the answer out"),
    ],
)
def test_a_model_that_gives_no_trained_score_is_refused(job, save, words):
    save(job.folder / "rm")
    error = job.refusal(pairs(3), **graded_by(job.folder / "rm"))
    assert (error.field, words in error.message) == (grader_field(0), True), error


def test_a_reward_models_adapter_is_no_teacher(job):
    save_reward_adapter(job.folder / "rm", save_tiny_model(job.folder / "base"))
    error = job.refusal(pairs(3), teacher={"uri": str(job.folder / "rm")}, training={"objective": "distillation"})
    assert "the adapter of a classifier or a reward model" in error.message


def test_images_are_refused_with_a_reward_model_and_with_a_teacher(job):
    (vision := job.folder / "vision").mkdir()
    save_vision_model(vision, "idefics3")
    save_picture(job.folder / "a.png")
    save_reward_model(job.folder / "rm")
    rows, model = [{"prompt": "What?", "completion": "Noise", "image": "a.png"}], {"uri": str(vision)}
    taught = {"teacher": model, "training": {"objective": "distillation"}}

    for sections in (graded_by(job.folder / "rm"), taught):
        assert "reads only text" in job.refusal(rows, model=model, **sections).message
    assert job.prepare(pairs(3), model=model, **taught).teacher


def test_a_prompt_in_a_template_is_not_wrapped_in_another(job):
    save_reward_model(job.folder / "rm")
    rows = [{"prompt": "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"}]
    assert "already written in a chat template" in job.refusal(rows, **graded_by(job.folder / "rm")).message


@pytest.mark.slow
def test_preparation_tries_a_small_model_on_a_row(job):
    model = save_reward_model(job.folder / "rm")
    torch.nn.init.constant_(model.score.weight, torch.nan)
    model.save_pretrained(job.folder / "rm")
    job.prepare(pairs(3), **graded_by(job.folder / "rm"))
    with pytest.raises(JobError, match="its score is not finite"):
        trial.try_prepared_graders(job.assignment(**graded_by(job.folder / "rm")))


@pytest.mark.slow
def test_it_gives_grpos_rewards_and_the_held_out_scores_and_is_part_of_the_run(tmp_path, monkeypatch):
    stock = save_reward_model(tmp_path / "rm")
    job = grpo_job(tmp_path, graders=[{"model": "rm", "weight": 2}], dataset={"evalFraction": 0.3})
    # As after a restart that finds the stored answers lost, the export grades again when the run's graders have closed.
    monkeypatch.setattr(HeldOutScores, "recall", lambda *_: None)

    job.train()

    predictions = [json.loads(line) for line in (job.output / "predictions.jsonl").read_text().splitlines()]
    for key, lines in (("reward", samples_by_step(job)[-1]), ("score", predictions)):
        expected = [2 * stock_score(stock, tmp_path / "rm", line["prompt"], line["answer"]) for line in lines]
        assert [line[key] for line in lines] == pytest.approx(expected, abs=1e-5)
        assert len(set(expected)) > 1

    moved = shutil.move(tmp_path / "rm", tmp_path / "moved")
    job.manifest.write_text(job.manifest.read_text().replace("model: rm", "model: moved"))
    assert prepare_stage(job.planned()).result == "exported"
    save_tiny_tokenizer(moved, **OWN_TOKENIZER | {"chat_template": "Judge: " + OWN_TOKENIZER["chat_template"]})
    assert "(its tokenizer or chat template differs)" in prepare_stage(job.planned()).failure.message
