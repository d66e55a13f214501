"""Tiny random models of real architectures."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

VOCABULARY = 512
CONTEXT = 512

_COMMON = {"vocab_size": VOCABULARY, "initializer_range": 0.1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "max_position_embeddings": CONTEXT,
}
_ALTERNATING = {"head_dim": 16, "sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}

FAMILIES = {
    "llama": _DECODER | {"tie_word_embeddings": True},
    "mistral": _DECODER | {"sliding_window": 11},
    "gemma2": _DECODER | _ALTERNATING | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3_text": _DECODER | _ALTERNATING,
    "mixtral": _DECODER | _EXPERTS,
    "nemotron_h": {name: value for name, value in _DECODER.items() if name != "num_hidden_layers"}
    | {
        "layers_block_type": ["linear_attention", "full_attention", "mlp"],
        "head_dim": 16,
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "n_groups": 2,
        "ssm_state_size": 8,
        "chunk_size": 16,
    },
    "qwen3": _DECODER | {"head_dim": 16},
    "gpt2": {"n_embd": 48, "n_layer": 2, "n_head": 3, "n_positions": CONTEXT}
    | {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "gpt_oss": _DECODER | _ALTERNATING | _EXPERTS,
    "granite": _DECODER | {"logits_scaling": 4.0},
    "cohere": _DECODER | {"logit_scale": 0.25},
    # Its window is stated only in the mask.
    "qwen2_moe": _DECODER
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
    | {"use_sliding_window": True, "sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": _DECODER
    | {
        "original_max_position_embeddings": 32,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 10000.0,
            "short_factor": [1.0] * 8,
            "long_factor": [4.0] * 8,
            "original_max_position_embeddings": 32,
        },
    },
    "llama4_text": _DECODER
    | _EXPERTS
    | {"head_dim": 16, "intermediate_size_mlp": 64, "attention_chunk_size": 12, "no_rope_layer_interval": 2}
    | {"floor_scale": 20},
    "lfm2": _DECODER | {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": _DECODER
    | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "bloom": {"hidden_size": 48, "n_layer": 2, "n_head": 3},
    "esm": {name: value for name, value in _DECODER.items() if name != "num_key_value_heads"}
    | {"position_embedding_type": "rotary", "token_dropout": True, "mask_token_id": 3}
    | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
}


def auto_class(family):
    return AutoModelForMaskedLM if family == "esm" else AutoModelForCausalLM


def tiny_model(family="llama", **overrides):
    config = AutoConfig.for_model(family, **(_COMMON | FAMILIES.get(family, _DECODER) | overrides))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return auto_class(family).from_config(config, attn_implementation="eager", dtype=torch.float32)


def save_tiny_model(directory, family="llama", **overrides):
    """Config and weights, without a tokenizer."""
    tiny_model(family, **overrides).save_pretrained(directory)
    return directory
