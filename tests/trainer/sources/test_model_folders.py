"""Models on a volume: their facts, and what is wrong with broken ones."""

import json
import shutil
import socket

import pytest
from peft import get_peft_model
from torch import nn
from upath import UPath

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.sources import ModelSpec
from finetune_api.spec.training import LoraSpec
from finetune_trainer.data.sources.model_facts import read_model_facts
from finetune_trainer.data.sources.model_files import read_tensors
from finetune_trainer.data.sources.model_identity import model_hash
from finetune_trainer.model.transforms.lora import lora_config
from support.data import pairs, save_model_stub
from support.models import save_tiny_model, tiny_model


def facts_of(folder):
    return read_model_facts(ModelSpec(uri=str(folder)), {})


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "mixtral", "nemotron_h", "bloom"])
def test_facts_from_headers_agree_with_the_loaded_model(tmp_path, family):
    model = tiny_model(family)
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    facts = facts_of(tmp_path)

    buffers = sum(tensor.numel() for name, tensor in model.named_buffers() if name in model.state_dict())
    assert facts.parameters == model.num_parameters() + buffers
    assert (facts.layers, facts.hidden_size, facts.attention_heads) == (model.config.num_hidden_layers, 48, 3)
    assert facts.tied_embeddings == (model.get_input_embeddings().weight is model.get_output_embeddings().weight)
    assert facts.softcap == (family == "gemma2")


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, None),
        ({"sliding_window": 11}, True),
        ({"sliding_window": 11, "use_sliding_window": False}, None),
        ({"sliding_window": 11, "layer_types": ["full_attention"] * 2}, None),
        ({"layer_types": ["sliding_attention", "full_attention"]}, True),
    ],
)
def test_a_sliding_window_counts_only_if_a_layer_uses_it(tmp_path, config, expected):
    path = save_tiny_model(tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))

    assert facts_of(path.parent).sliding_window is expected


def test_block_and_lora_sizes_are_those_of_the_layers(tmp_path):
    facts = facts_of(save_tiny_model(tmp_path))

    layers = tiny_model().model.layers
    assert facts.largest_block_parameters == sum(parameter.numel() for parameter in layers[0].parameters())
    assert facts.lora_width == sum(m.in_features + m.out_features for m in layers.modules() if isinstance(m, nn.Linear))


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "qwen2_moe", "gpt_oss", "nemotron_h", "qwen3_5_text"])
def test_the_lora_width_is_that_of_the_layers_that_get_adapters(tmp_path, family):
    facts = facts_of(save_tiny_model(tmp_path, family))

    model = tiny_model(family)
    adapted = get_peft_model(model, lora_config(model, LoraSpec(rank=1), (), causal=True))
    assert facts.lora_width == adapted.get_nb_trainable_parameters()[0]


def test_esms_context_leaves_out_the_positions_it_skips(tmp_path):
    save_model_stub(tmp_path, model_type="esm", max_position_embeddings=1026, pad_token_id=1)

    assert facts_of(tmp_path).context_length == 1024


def omit_a_shard(model):
    (model / "model.safetensors").rename(model / "one.safetensors")
    index = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))


def cut_short(model):
    (model / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:-9])


@pytest.mark.parametrize(
    ("damage", "reason", "words"),
    [
        (shutil.rmtree, Reason.MODEL_NOT_FOUND, "is not a folder"),
        (omit_a_shard, Reason.MODEL_NOT_FOUND, "missing: two.safetensors"),
        (cut_short, Reason.MODEL_NOT_FOUND, "model.safetensors has"),
        (lambda m: (m / "model.safetensors").write_text("version https://"), Reason.MODEL_NOT_FOUND, "LFS pointer"),
        (lambda m: (m / "config.json").write_text("{"), Reason.MODEL_NOT_FOUND, "config.json is not JSON"),
        (lambda m: (m / "config.json").rename(m / "adapter_config.json"), Reason.MODEL_NOT_FOUND, "names no base"),
        (lambda m: (m / "model.safetensors").rename(m / "pytorch_model.bin"), Reason.MODEL_UNSUPPORTED, "a pickle"),
        (lambda m: (m / "tokenizer.json").write_text("{}"), Reason.MODEL_UNSUPPORTED, "cannot load its tokenizer"),
        (lambda m: save_model_stub(m, vocab_size=100), Reason.MODEL_UNSUPPORTED, "it has 100 embeddings"),
        (lambda m: save_model_stub(m, quantization_config={"bits": 4}), Reason.MODEL_UNSUPPORTED, "quantized"),
        (lambda m: save_model_stub(m, model_type="t5"), Reason.MODEL_UNSUPPORTED, "neither a causal nor a masked"),
    ],
)
def test_a_broken_model_is_refused_with_its_cause(job, damage, reason, words):
    damage(job.model)
    error = job.refusal(pairs(1))

    assert (error.reason, error.field) == (reason, "spec.model.uri")
    assert words in error.message


def test_an_encoder_without_its_objective_is_refused_before_training(job):
    save_model_stub(job.model, model_type="esm")
    error = job.refusal([{"text": "MKV"}])

    assert (error.field, error.message.endswith("use masked-lm")) == ("spec.training.objective", True)


def test_the_model_hash_follows_the_weights_and_not_the_folder(job):
    original = model_hash(job.prepare(pairs(1)).base.files)
    copy = shutil.copytree(job.model, job.folder / "copy")
    assert model_hash(job.prepare(model={"uri": str(copy)}).base.files) == original

    (copy / "model.safetensors").write_bytes((copy / "model.safetensors").read_bytes()[:-4] + bytes(4))
    assert model_hash(job.prepare(model={"uri": str(copy)}).base.files) != original


def test_local_sources_open_no_connection(job, monkeypatch):
    attempts = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: attempts.append(address))
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: attempts.append(address))

    assert len(job.prepare(pairs(2)).train) == 2
    assert attempts == []


PYTHON_TOKENIZER = """
from transformers import PreTrainedTokenizer

class Letters(PreTrainedTokenizer):
    vocab_size = 128
    def get_vocab(self): return {chr(code): code for code in range(128)}
    def _tokenize(self, text): return list(text)
    def _convert_token_to_id(self, token): return ord(token)
    def _convert_id_to_token(self, index): return chr(index)
    def save_vocabulary(self, *args, **kwargs): return ()
"""


def test_a_models_own_tokenizer_code_runs_only_when_trusted(job, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(job.folder / "modules"))
    monkeypatch.syspath_prepend(job.folder / "modules")
    save_model_stub(job.model, model_type="letters", auto_map={"AutoModelForCausalLM": "letters.Model"})
    (job.model / "tokenizer.json").unlink()
    (job.model / "letters.py").write_text(PYTHON_TOKENIZER)
    settings = {
        "tokenizer_class": "Letters",
        "auto_map": {"AutoTokenizer": ["letters.Letters", None]},
        "eos_token": "<e>",
    }
    (job.model / "tokenizer_config.json").write_text(json.dumps(settings))
    rows = [{"prompt": "A", "completion": "Hi"}]

    assert "trustRemoteCode" in job.refusal(rows).message
    labels = job.prepare(rows, model={"trustRemoteCode": True}).train[0][0].labels
    assert labels[labels != -100].tolist() == [ord("H"), ord("i"), 128]


@pytest.mark.parametrize("header", [b"[]", b"1", b'{"weight": {}}', b'{"weight": {"data_offsets": ["a", "b"]}}'])
def test_a_weight_file_with_a_malformed_header_is_named(tmp_path, header):
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(JobError, match="is not a safetensors file"):
        read_tensors(UPath(tmp_path / "model.safetensors"))
