import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from finetune_trainer.preparation.records import open_prepared
from support.exports import tensors_in
from support.models import auto_class, tiny_model
from support.runs import TinyJob
from support.stock import stock_loss
from support.tokenizers import save_tiny_tokenizer

pytestmark = pytest.mark.slow

HELD_OUT = {"dataset": {"evalFraction": 0.2}, "training": {"warmupRatio": 0}}


def load_strictly(folder, family="llama", **options):
    model, report = auto_class(family).from_pretrained(
        str(folder), attn_implementation="eager", output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def assert_is_the_trained_model(model, job):
    """The trainer's last held-out loss is that of the weights it had in memory."""
    held_out = open_prepared(job.planned()).eval
    with torch.no_grad():
        loss = stock_loss(model, [sequence for (sequence,) in held_out])
    assert float(loss) == pytest.approx(job.metrics()[-1]["evalLoss"], rel=1e-5)
    assert float(loss) < job.record()["evalLossBefore"] - 0.02


def with_untrained_chat_tokens(job, tied):
    model = tiny_model(tie_word_embeddings=tied)
    with torch.no_grad():
        model.get_output_embeddings().weight[1:5] = model.get_output_embeddings().weight[1].clone()
    model.save_pretrained(job.base)


@pytest.mark.parametrize("family", ["llama", "mixtral", "nemotron_h", "gpt2"])
def test_a_sharded_model_is_exported_under_the_base_files_own_names(tmp_path, family):
    job = TinyJob.create(tmp_path, family, runtime={"activationCheckpointing": "always"}, **HELD_OUT)
    (job.base / "model.safetensors").unlink()
    tiny_model(family).save_pretrained(job.base, max_shard_size=30_000)
    job.train(ranks=2)
    base = tensors_in(job.base)
    assert {name: tensor.shape for name, tensor in job.weights().items()} == {n: t.shape for n, t in base.items()}
    for file in job.base.iterdir():
        exported = job.output / "model" / file.name
        if file.suffix == ".safetensors":
            assert load_file(exported.path).keys() == load_file(file).keys()
        else:
            assert exported.read_bytes() == file.read_bytes()
    model = load_strictly(job.output / "model", family)
    assert (model.get_output_embeddings().weight is model.get_input_embeddings().weight) == (
        family in ("llama", "gpt2")
    )
    assert_is_the_trained_model(model, job)
    check = job.record()["exportChecks"]["model"]
    assert check["loadedLoss"] == pytest.approx(check["trainedLoss"], rel=1e-5)


@pytest.mark.parametrize("case", ["gpt2", "mixtral", "tied chat tokens", "untied chat tokens"])
def test_the_adapter_and_the_merged_model_are_both_the_trained_model(tmp_path, case):
    family = "llama" if "tokens" in case else case
    rank = 1 if case.startswith("untied") else 4  # Two token rows are more than that rank holds.
    job = TinyJob.create(tmp_path, family, lora={"rank": rank}, output={"merged": True}, **HELD_OUT)
    if "tokens" in case:
        with_untrained_chat_tokens(job, tied=case.startswith("tied"))
    _, progress, _ = job.train(ranks=2)
    not_lora = [name for name in job.weights() if not re.search(r"\.lora_([AB]\.weight|embedding_[AB])$", name)]
    assert [name.rpartition(".")[2] for name in not_lora] == ["trainable_tokens_delta"] * case.startswith("tied")
    assert any("embed_tokens" in name for name in job.weights()) == ("tokens" in case)
    card = (job.output / "model/README.md").read_text()
    assert ("output.merged" in (progress.runtime.serving_note or "")) == ("**Serving:**" in card) == ("tokens" in case)
    assert ("--max-lora-rank 8." in card) == case.startswith("untied")
    adapted = AutoPeftModelForCausalLM.from_pretrained(str(job.output / "model"))
    assert_is_the_trained_model(adapted, job)
    assert_is_the_trained_model(adapted.merge_and_unload(), job)
    assert_is_the_trained_model(load_strictly(job.output / "merged", family), job)
    assert load_file(job.output / "merged/model.safetensors").keys() == load_file(job.base / "model.safetensors").keys()


def test_a_base_model_tuned_on_chats_stops_at_the_end_of_its_turn(tmp_path):
    job = TinyJob.create(tmp_path, model_settings={"eos_token_id": 0}, training={"maxSteps": 60, "learningRate": 1e-2})
    save_tiny_tokenizer(job.base, eos_token="<|endoftext|>")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Ready?", "completion": "yes"}) + "\n")
    job.train()
    folder = str(job.output / "model")
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    chat = [{"role": "user", "content": "Ready?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    answer = model.generate(**prompt, max_new_tokens=30)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == "yes<|im_end|>"
    assert GenerationConfig.from_pretrained(folder).eos_token_id == [2, 0]
    assert not any(b".work" in file.read_bytes() for file in Path(folder).iterdir())


def test_an_encoder_and_its_adapter_load_as_masked_language_models(tmp_path):
    job = TinyJob.create(tmp_path, "esm", training={"objective": "masked-lm"})
    (tmp_path / "rows.jsonl").write_text((json.dumps({"text": "MKTAYIAKQRQISFVKSHFSRQLEERLGLIEVQ"}) + "\n") * 12)
    job.train()
    assert load_strictly(job.output / "model", "esm").config.architectures == ["EsmForMaskedLM"]
    assert not (job.output / "model/generation_config.json").exists()

    job = job.variant("lora", lora={}, output={"merged": True})
    job.train()
    adapted, ids = (
        PeftModel.from_pretrained(load_strictly(job.base, "esm"), str(job.output / "model")),
        torch.arange(5, 25),
    )
    merged = load_strictly(job.output / "merged", "esm")
    torch.testing.assert_close(merged(ids[None]).logits, adapted(input_ids=ids[None]).logits, rtol=1e-4, atol=1e-4)


def test_remote_code_comes_along(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    job = TinyJob.create(tmp_path, model={"trustRemoteCode": True}, **HELD_OUT)
    (job.base / "parent.py").write_text("from transformers import LlamaForCausalLM as Parent\n")
    (job.base / "own.py").write_text("from .parent import Parent\n\n\nclass OwnModel(Parent):\n    pass\n")
    config = json.loads((job.base / "config.json").read_text())
    (job.base / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoModelForCausalLM": "own.OwnModel"}}))
    job.train()
    elsewhere = shutil.copytree(job.output / "model", tmp_path / "elsewhere")
    model = load_strictly(elsewhere, trust_remote_code=True)
    assert type(model).__name__ == "OwnModel"
    assert_is_the_trained_model(model, job)


@pytest.mark.parametrize(
    ("source", "precision", "exported"),
    [
        (torch.bfloat16, "fp32", torch.float32),
        (torch.bfloat16, "bf16", torch.bfloat16),
        (torch.float32, "bf16", torch.float32),
    ],
)
def test_the_export_keeps_the_bases_type_unless_the_run_was_in_fp32(tmp_path, source, precision, exported):
    job = TinyJob.create(tmp_path, lora={}, output={"merged": True}, training={"maxSteps": 2})
    tiny_model().to(source).save_pretrained(job.base)
    job.train(plan={"precision": precision})

    base, merged = tensors_in(job.base), tensors_in(job.output / "merged")
    assert {tensor.dtype for tensor in merged.values()} == {exported}
    assert load_strictly(job.output / "merged").dtype == exported
    assert {name for name in base if not merged[name].equal(base[name].to(exported))} == {
        name for name in base if "_proj" in name
    }
    assert job.record()["exportChecks"]["merged"]["loadedLoss"]


def test_tensors_that_transformers_renames_or_ignores_keep_their_names(tmp_path):
    """As GPT-2 is published: without the prefix of its base model, and with the masks of an older version."""
    job = TinyJob.create(tmp_path, "gpt2", **HELD_OUT)
    stored = {name.removeprefix("transformer."): tensor.clone() for name, tensor in tensors_in(job.base).items()}
    stored["h.0.attn.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.bool).tril()
    save_file(stored, job.base / "model.safetensors", {"format": "pt"})
    job.train()

    assert job.weights().keys() == stored.keys()
    assert job.weights()["h.0.attn.bias"].equal(stored["h.0.attn.bias"])
    assert_is_the_trained_model(load_strictly(job.output / "model", "gpt2"), job)
