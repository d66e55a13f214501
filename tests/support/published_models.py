"""The shapes of published models, as their config.json files give them."""

import json
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

from finetune_api.spec.sources import ModelSpec
from finetune_trainer.data.prepared import TOKEN_RULES
from finetune_trainer.data.sources.model_facts import read_model_facts
from finetune_trainer.model.adaptation import find_adaptation
from finetune_trainer.model.heads.head import CAUSAL_LM
from finetune_trainer.model.trained_facts import facts_as_trained

_LLAMA_3 = {"model_type": "llama", "vocab_size": 128_256, "num_key_value_heads": 8, "max_position_embeddings": 131_072}
_QWEN_3 = {"vocab_size": 151_936, "head_dim": 128, "max_position_embeddings": 40_960}
_GEMMA_3 = {"model_type": "gemma3_text", "head_dim": 256, "tie_word_embeddings": True}
_NEMOTRON_H = {
    "model_type": "nemotron_h",
    "vocab_size": 131_072,
    "num_attention_heads": 32,
    "head_dim": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "chunk_size": 128,
}


def _decoder(layers, hidden, intermediate, heads, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": intermediate}
    return sizes | {"num_attention_heads": heads} | more


CONFIGS = {
    "Llama-3.2-1B": _LLAMA_3 | _decoder(16, 2048, 8192, 32, tie_word_embeddings=True),
    "Llama-3.1-8B": _LLAMA_3 | _decoder(32, 4096, 14_336, 32),
    "Llama-3.1-70B": _LLAMA_3 | _decoder(80, 8192, 28_672, 64),
    "Qwen3-0.6B": _QWEN_3
    | _decoder(28, 1024, 3072, 16, model_type="qwen3", num_key_value_heads=8, tie_word_embeddings=True),
    "Qwen3-4B": _QWEN_3
    | _decoder(36, 2560, 9728, 32, model_type="qwen3", num_key_value_heads=8, tie_word_embeddings=True),
    "Qwen3-30B-A3B": _QWEN_3
    | _decoder(48, 2048, 6144, 32, model_type="qwen3_moe", num_key_value_heads=4)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    "Qwen3-235B-A22B": _QWEN_3
    | _decoder(94, 4096, 12_288, 64, model_type="qwen3_moe", num_key_value_heads=4)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536, "norm_topk_prob": True},
    "Qwen3.5-9B": _decoder(32, 4096, 12_288, 16, model_type="qwen3_5_text", num_key_value_heads=4, head_dim=256)
    | {"vocab_size": 248_320, "linear_num_key_heads": 16, "linear_num_value_heads": 32}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "max_position_embeddings": 262_144},
    "Gemma-3-1B": _GEMMA_3 | _decoder(26, 1152, 6912, 4, num_key_value_heads=1, vocab_size=262_144, sliding_window=512),
    "Gemma-3-4B": {
        "model_type": "gemma3",
        "text_config": _GEMMA_3
        | _decoder(34, 2560, 10_240, 8, num_key_value_heads=4, vocab_size=262_208, sliding_window=1024),
        "vision_config": _decoder(27, 1152, 4304, 16, image_size=896, patch_size=14, vision_use_head=False),
    },
    "gpt-oss-20b": _decoder(24, 2880, 2880, 64, model_type="gpt_oss", num_key_value_heads=8, head_dim=64)
    | {"vocab_size": 201_088, "num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128},
    "Nemotron-H-8B": _NEMOTRON_H
    | {"hidden_size": 4096, "intermediate_size": 21_504, "num_key_value_heads": 8, "mamba_num_heads": 128}
    | {"hybrid_override_pattern": "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"},
    "Nemotron-3-Nano-30B-A3B": _NEMOTRON_H
    | {"hidden_size": 2688, "intermediate_size": 1856, "num_key_value_heads": 2, "mamba_num_heads": 64}
    | {"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856}
    | {"n_shared_experts": 1, "moe_shared_expert_intermediate_size": 3712}
    | {"hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"},
}


def config_of(name, **overrides):
    return AutoConfig.for_model(**(CONFIGS[name] | overrides))


def facts_of(config):
    """Reads a folder that has the config and the header of a weight file, with the names that published files have."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    tensors = model.state_dict()
    if config.get_text_config().tie_word_embeddings:
        del tensors["lm_head.weight"]
    header, end = {}, 0
    for name, tensor in revert_weight_conversion(model, tensors).items():
        start, end = end, end + 2 * tensor.numel()
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        Path(folder, "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
        return read_model_facts(ModelSpec(uri=folder), {})


def as_trained(config, spec):
    """Returns the spec with its LoRA settings resolved, the frozen weights, and the facts that preparation reports."""
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        adaptation = find_adaptation(spec, CAUSAL_LM, Path(folder), has_adapter=False, token_rules=TOKEN_RULES)
    facts = facts_as_trained(facts_of(config), spec, adaptation, trains_rows=False)
    return spec.model_copy(update={"lora": adaptation.lora}), adaptation.frozen, facts


def shortened(name, layers):
    """The same widths with fewer blocks. Of a hybrid's pattern, the part that ends at its first attention is kept."""
    fields = CONFIGS[name]
    if pattern := fields.get("hybrid_override_pattern"):
        end = pattern.index("*") + 2
        return config_of(name, hybrid_override_pattern=pattern[end - layers : end])
    if "text_config" in fields:
        parts = {part: fields[part] | {"num_hidden_layers": layers} for part in ("text_config", "vision_config")}
        return config_of(name, **parts)
    return config_of(name, num_hidden_layers=layers)
