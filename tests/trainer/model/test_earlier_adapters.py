"""Every form of adapter that is taken gives, once merged, the model that PEFT trained."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from upath import UPath

from finetune_trainer.data.sources.adapter_folder import AdapterFolder
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.model.architecture import find_architecture
from finetune_trainer.model.earlier_adapter import EarlierAdapter
from finetune_trainer.model.heads.head import CAUSAL_LM
from finetune_trainer.model.ties import untie_head
from support.adapters import save_adapter, save_adapter_on_files
from support.architectures import load_stock
from support.exports import logits_of, tensors_in
from support.images import save_vision_model
from support.models import save_tiny_model

TABLES = ["embed_tokens", "lm_head"]


def merged(folder):
    """The base with the changes that the trainer reads from the adapter, and whether those untie the head."""
    model = load_stock(folder / "base")
    if size := AdapterFolder(UPath(folder / "adapter")).resized_vocabulary(ModelFolder(UPath(folder / "base"), False)):
        model.resize_token_embeddings(size, mean_resizing=False)
    model.config.save_pretrained(folder / "adapter")
    architecture = find_architecture(folder / "adapter", CAUSAL_LM, trust_remote_code=False)
    adapter = EarlierAdapter.read(folder / "adapter", architecture)
    if adapter.unties_head:
        untie_head(model)
    for name, weight in model.named_parameters():
        weight.data = adapter.applied_to(name, weight.data)
    assert set(adapter.tower_tensors(tensors_in(folder / "base")).values()) == adapter.tower_changes.keys()
    return model, adapter.unties_head


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("vocabulary", [None, 515, 500])
@pytest.mark.parametrize(
    ("settings", "unties"),
    [
        ({}, False),
        ({"modules_to_save": TABLES}, True),
        ({"modules_to_save": ["lm_head"]}, True),
        ({"modules_to_save": ["embed_tokens"]}, True),
        ({"modules_to_save": TABLES, "ensure_weight_tying": True}, False),
        ({"target_modules": ["q_proj", *TABLES]}, True),
        ({"target_modules": ["q_proj", "lm_head"]}, True),
        ({"target_modules": ["q_proj", *TABLES], "ensure_weight_tying": True}, False),
        ({"trainable_token_indices": [3, 499]}, False),
    ],
    ids=str,
)
def test_embeddings_and_heads(tmp_path, settings, unties, vocabulary, tied):
    save_tiny_model(tmp_path / "base", tie_word_embeddings=tied)
    trained = save_adapter(tmp_path, vocabulary, **settings)
    model, unties_head = merged(tmp_path)

    assert unties_head == (unties and tied)
    torch.testing.assert_close(logits_of(model), logits_of(trained), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"use_dora": True, "use_rslora": True}),
        ("mistral", {"use_dora": True, "target_modules": ["q_proj", *TABLES]}),
        ("gpt2", {"use_dora": True, "fan_in_fan_out": True}),
        ("gpt2", {"bias": "all", "fan_in_fan_out": True, "modules_to_save": ["ln_f"]}),
        ("qwen2", {"bias": "lora_only", "rank_pattern": {"v_proj": 7}, "alpha_pattern": {r"0\.mlp\..*": 11}}),
        ("gemma3_text", {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["norm"]}),
        ("mixtral", {}),
        ("mixtral", {"target_parameters": ["gate.weight"], "target_modules": [], "alpha_pattern": {"gate.weight": 9}}),
        ("qwen2_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
    ],
    ids=str,
)
def test_settings_of_lora(tmp_path, family, settings):
    save_tiny_model(tmp_path / "base", family)
    trained = save_adapter(tmp_path, **settings)

    torch.testing.assert_close(logits_of(merged(tmp_path)[0]), logits_of(trained), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("mixtral", ["q_proj", "w1", "w2", "w3", "gate"]),
        ("mixtral", ["1.w3"]),
        ("qwen2_moe", ["gate_proj", "up_proj", "down_proj"]),
        ("gemma3", ["q_proj", "fc1"]),
        ("mistral3", ["q_proj", "linear_1"]),
        ("idefics3", ["v_proj", "proj"]),
    ],
)
def test_the_layers_of_transformers_4(tmp_path, family, targets):
    if family in ("mixtral", "qwen2_moe"):
        save_tiny_model(tmp_path / "base", family)
    else:
        save_vision_model(tmp_path / "base", family)
    expected = save_adapter_on_files(tmp_path, targets)

    torch.testing.assert_close(merged(tmp_path)[0].state_dict(), expected.state_dict())


def test_a_tower_under_the_names_of_the_last_releases_of_transformers_4(tmp_path):
    save_vision_model(tmp_path / "base", "gemma3")
    trained = save_adapter(tmp_path, target_modules=["q_proj"])
    file = shutil.move(tmp_path / "adapter/adapter_model.safetensors", tmp_path)
    renamed = {
        name.replace("tower.encoder", "tower.vision_model.encoder"): own for name, own in load_file(file).items()
    }
    save_file(renamed, tmp_path / "adapter/adapter_model.safetensors")

    assert any(".model.vision_tower.vision_model." in name for name in renamed)
    torch.testing.assert_close(merged(tmp_path)[0].state_dict(), trained.merge_and_unload().state_dict())


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_vl", {"target_modules": ["proj", "qkv", "pos_embed"], "modules_to_save": ["merger"]}),
        ("gemma3", {"target_modules": ["q_proj", "patch_embedding"], "use_dora": True}),
        ("gemma3", {"target_modules": ["q_proj"], "modules_to_save": ["multi_modal_projector", "embeddings"]}),
    ],
)
def test_towers_and_projectors(tmp_path, family, settings):
    save_vision_model(tmp_path / "base", family)
    trained = save_adapter(tmp_path, **settings)

    torch.testing.assert_close(merged(tmp_path)[0].state_dict(), trained.merge_and_unload().state_dict())


def test_stacks_of_experts_as_peft_0_18_adapted_them(tmp_path):
    """Its factors have the two sides of a stack the other way round. Here one stack is square, and hides that."""
    save_tiny_model(tmp_path / "base", "mixtral", intermediate_size=24)
    trained = save_adapter(tmp_path, target_modules=[], target_parameters=["gate_up_proj", "down_proj"])
    file = shutil.move(tmp_path / "adapter/adapter_model.safetensors", tmp_path)
    tensors, swapped = load_file(file), {}
    for down_name in (name for name in tensors if "lora_A" in name):
        up_name = down_name.replace("lora_A", "lora_B")
        swapped[down_name] = tensors[up_name].unflatten(1, (3, 4)).permute(2, 1, 0).flatten(0, 1).contiguous()
        swapped[up_name] = tensors[down_name].unflatten(0, (4, 3)).permute(2, 1, 0).flatten(1).contiguous()
    save_file(swapped, tmp_path / "adapter/adapter_model.safetensors")

    torch.testing.assert_close(logits_of(merged(tmp_path)[0]), logits_of(trained), rtol=1e-4, atol=1e-4)
