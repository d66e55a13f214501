"""Whole runs that train some modules in full or freeze some weights: exports, checkpoints, later stages, refusals."""

import json
import math

import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer

from finetune_api.errors import JobError
from finetune_trainer.model import name_patterns
from support.architectures import load_stock, save_tiny_checkpoint
from support.commands import finetune
from support.data import jsonl
from support.exports import logits_of, tensors_in, token_job, train_for_logits
from support.models import save_tiny_model, tiny_model
from support.reinforcement import grpo_job, plain_step, record_updates, samples_by_step
from support.runs import Killed, TinyJob, kill_at
from support.stock import assert_matches_stock, stock_loss

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:(Model has `tie_word_embeddings|Input and output embeddings are no longer)"),
]


def assert_all_exports_give(job, base, trained, vocabulary=None):
    stock = load_stock(base)
    assert (logits_of(stock)[:, :64] - trained[:, :64]).abs().max() > 0.1
    if vocabulary:
        stock.resize_token_embeddings(vocabulary)
    adapted = PeftModel.from_pretrained(stock, job.output / "model")
    torch.testing.assert_close(logits_of(adapted.get_base_model()), trained, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(logits_of(adapted.merge_and_unload()), trained, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(logits_of(load_stock(job.output / "merged")), trained, atol=1e-4, rtol=1e-4)


def assert_checkpoint_exports_alike(job, folder):
    result = finetune("export", job.output, "--to", folder)
    assert result.code == 0, result.err
    torch.testing.assert_close(tensors_in(folder), tensors_in(job.output / "model"), atol=0, rtol=0)


def test_a_trained_embedding_leaves_its_tied_head_behind_and_goes_on_in_a_second_stage(tmp_path):
    base = save_tiny_model(tmp_path / "base")
    lora = {"targetPattern": r".*\.1\..*_proj", "trainModules": ["embed_tokens", "norm"]}
    first = token_job(tmp_path, "first", lora=lora, output={"merged": True})
    trained = train_for_logits(first, ranks=2)

    assert_all_exports_give(first, base, trained)
    assert_checkpoint_exports_alike(first, tmp_path / "exported")
    assert torch.equal(tensors_in(first.output / "merged")["lm_head.weight"], tiny_model().lm_head.weight)
    assert first.record()["facts"]["model"]["trained"]["parameters"] == 512 * 48 + 48

    stage = {"model": {"uri": "first-output"}, "lora": {"trainModules": ["lm_head"]}, "output": {"merged": True}}
    second = token_job(tmp_path, "second", **stage)
    assert_all_exports_give(second, base, train_for_logits(second))
    saved = json.loads((second.output / "model/adapter_config.json").read_text())["modules_to_save"]
    assert saved == ["model.embed_tokens", "model.norm", "lm_head"]
    from_merged = token_job(tmp_path, "third", model={"uri": "first-output/merged"}, training={"maxSteps": 1})
    from_merged.train()
    assert second.metrics()[0]["loss"] == pytest.approx(from_merged.metrics()[0]["loss"], rel=1e-5)


@pytest.mark.parametrize("saved", [["embed_tokens"], ["lm_head"]])
def test_the_table_that_is_not_trained_in_full_still_learns_new_tokens(tmp_path, saved):
    sections = {"lora": {"trainModules": saved}, "output": {"merged": True}, "training": {"learningRate": 1e-2}}
    job = TinyJob.create(tmp_path, model={"specialTokens": [f"<{n}>" for n in range(300)] + ["It is"]}, **sections)
    trained = train_for_logits(job)

    assert trained.size(1) > 512
    assert_all_exports_give(job, job.base, trained, vocabulary=trained.size(1))
    assert_checkpoint_exports_alike(job, tmp_path / "exported")


def test_the_reference_of_the_kl_term_stays_the_starting_model(tmp_path, monkeypatch):
    training = {"reinforcement": {"groupSize": 4, "kl": 0.5}, "learningRate": 3e-2}
    job = grpo_job(tmp_path, lora={"rank": 4, "trainModules": ["lm_head", "norm"]}, training=training)
    _, _, updates = job.train(2, after=record_updates(monkeypatch))

    def as_copies(tensors):
        whole = (name for name in tensors if ".lora_" not in name)
        names = {name: name.replace(".weight", ".modules_to_save.default.weight") for name in whole}
        return {names.get(name, name): tensor for name, tensor in tensors.items()}

    model = PeftModel.from_pretrained(load_stock(job.base), job.output / "model", is_trainable=True)
    weights, gradients = map(as_copies, updates[1])
    expected = plain_step(model, samples_by_step(job)[1], weights, as_copies(updates[0][0]), kl=0.5)
    assert_matches_stock((job.metrics()[1]["loss"], gradients), expected)


@pytest.mark.parametrize(("stored", "precision"), [(torch.bfloat16, "fp32"), (torch.float32, "bf16")])
def test_frozen_weights_are_exported_as_the_base_holds_them(tmp_path, stored, precision):
    tiny_model("mixtral").to(stored).save_pretrained(tmp_path / "base")
    freeze = [r"model\.embed_tokens\..*", r".*\.0\.self_attn\..*", r".*\.experts\.down_proj"]
    sections = {"training": {"freeze": freeze}, "runtime": {"precision": precision}, "checkpoint": {"everySteps": 1}}
    job = token_job(tmp_path, "job", **sections)
    with pytest.raises(Killed):
        job.train(2, before=kill_at(2))
    job.train()

    base, exported = tensors_in(job.base), tensors_in(job.output / "model")
    assert exported.keys() == base.keys()
    for name, tensor in base.items():
        is_same = exported[name].dtype == tensor.dtype and torch.equal(exported[name], tensor)
        assert is_same == any(part in name for part in ("embed_tokens", ".0.self_attn", ".w2.")), name
    checkpoint = tensors_in(job.output / "checkpoints" / job.checkpoints()[-1])
    assert any("lm_head" in name for name in checkpoint)
    assert not any("embed_tokens" in name for name in checkpoint)
    assert_checkpoint_exports_alike(job, tmp_path / "exported")


def test_parameters_that_are_stored_as_one_tensor_are_frozen_together(tmp_path):
    save_tiny_checkpoint("hrm_text", tmp_path / "base")
    half = token_job(tmp_path, "half", training={"freeze": [r".*\.up_proj\..*"]})
    with pytest.raises(JobError, match=r"freeze: .*gate_proj.* as one tensor"):
        half.planned()
    assert "as one tensor" in finetune("check", "-f", half.manifest).err

    job = token_job(tmp_path, "job", training={"freeze": [r".*\.mlp\.(gate|up)_proj\..*"]})
    job.train()

    base, exported = tensors_in(job.base), tensors_in(job.output / "model")
    fused = [name for name in base if "gate_up_proj" in name or "gqkv_proj" in name]
    assert {("gate_up_proj" in name, torch.equal(exported[name], base[name])) for name in fused} == {(1, 1), (0, 0)}
    assert_checkpoint_exports_alike(job, tmp_path / "exported")


def test_dpo_starts_from_its_reference_and_moves_whole_modules_as_peft_scores_them(tmp_path):
    lora = {"targetPattern": r".*\.(q|v)_proj", "trainModules": ["embed_tokens"]}
    training = {"objective": "dpo", "maxSteps": 2, "learningRate": 1e-2}
    sections = {"lora": lora, "training": training, "dataset": {"evalUri": "held-out.jsonl"}}
    job = TinyJob.create(tmp_path, "llama", {"tie_word_embeddings": True}, **sections)
    rows = [{"prompt": f"What is {n}?", "chosen": f" It is {n}.", "rejected": " No idea"} for n in range(5)]
    (tmp_path / "rows.jsonl").write_text(jsonl(rows[1:]))
    (tmp_path / "held-out.jsonl").write_text(jsonl(rows[:1]))
    job.train()

    tokenizer = AutoTokenizer.from_pretrained(job.base)
    asked = [{"role": "user", "content": rows[0]["prompt"]}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True).input_ids

    def margin(model):
        def logprob(answer):
            ids = tokenizer.apply_chat_template([*asked, {"role": "assistant", "content": answer}]).input_ids
            ids = ids[: ids.index(tokenizer.convert_tokens_to_ids("<|im_end|>"), len(prompt)) + 1]
            return -stock_loss(model, [(ids, [-100] * len(prompt) + ids[len(prompt) :])]) * (len(ids) - len(prompt))

        return logprob(rows[0]["chosen"]) - logprob(rows[0]["rejected"])

    gain = margin(PeftModel.from_pretrained(load_stock(job.base), job.output / "model")) - margin(load_stock(job.base))
    assert gain.abs() > 0.1
    assert job.metrics()[0]["loss"] == pytest.approx(math.log(2), rel=1e-5)
    assert job.metrics()[-1]["evalLoss"] == pytest.approx(-torch.sigmoid(0.1 * gain).log().item(), rel=1e-4)


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"lora": {"targetPattern": "(q_proj"}}, "targetPattern: .* is not a regular expression"),
        ({"lora": {"targetPattern": "q_proj"}}, "targetPattern: .* such as model.layers.0.self_attn.q_proj"),
        ({"lora": {"targetPattern": ".*(head|q_proj)"}}, r"targetPattern: it matches lm_head \(Linear\)"),
        ({"lora": {"targetPattern": ".*self_attn.*"}}, "targetPattern: it matches model.layers.0.self_attn "),
        ({"lora": {"targetPattern": ".*(q|down)_proj"}}, "targetPattern: .* set lora.experts"),
        ({"lora": {"targetModules": [".*_proj"]}}, "targetModules: .* set lora.targetPattern"),
        ({"lora": {"trainModules": ["tokens"]}}, "trainModules: .* choose from embed_tokens"),
        ({"lora": {"trainModules": ["layers"]}}, "trainModules: model.layers is only a list"),
        ({"lora": {"trainModules": ["self_attn"]}}, "trainModules: it leaves no layer to adapt"),
        ({"training": {"freeze": ["lm_head.*", "model.norm"]}}, "freeze: 'model.norm' matches no parameter"),
        ({"training": {"freeze": [r"model\..*"]}}, "freeze: it freezes every weight"),
        ({"training": {"freeze": ["lm_head.*"]}, "model": {"specialTokens": ["<a>"]}}, "freeze: .*specialTokens"),
    ],
)
def test_a_choice_that_cannot_be_honoured_fails_in_check_and_in_preparation(tmp_path, sections, words):
    job = TinyJob.create(tmp_path, "mixtral", {"tie_word_embeddings": True}, **sections)
    with pytest.raises(JobError, match=words) as refused:
        job.planned()
    result = finetune("check", "-f", job.manifest)
    assert (result.code, refused.value.message in result.err) == (2, True)


def test_a_frozen_embedding_cannot_learn_the_tokens_that_a_named_template_adds(tmp_path):
    job = TinyJob.create(tmp_path, model={"chatTemplate": "chatml"}, training={"freeze": [".*embed_tokens.*"]})
    assert job.planned().plan
    for file in job.base.glob("tokenizer*.json"):
        file.write_text(file.read_text().replace("<|im_start|>", "<|other|>"))

    with pytest.raises(JobError, match="the chat template adds"):
        job.planned()
    assert "the chat template adds" in finetune("check", "-f", job.manifest).err


def test_a_pattern_that_backtracks_without_end_is_stopped(monkeypatch):
    monkeypatch.setattr(name_patterns, "MAX_SECONDS", 1)
    with pytest.raises(JobError, match="takes more than 1 s"):
        name_patterns.full_matches(["(.*)*x"], ["model.layers.0.post_attention_layernorm.weight"], "spec.a")
