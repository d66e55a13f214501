"""Builds a miniature: a tiny model of the same architecture, with windows that a short document exceeds.

Config fields are recognised by name, since most models in transformers use the same names. Attention head sizes are not
changed.
"""

import re
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch

from finetune_trainer.base.comparison import CheckFailed, stock_code
from finetune_trainer.model.architecture import Architecture
from finetune_trainer.model.dropout import RANDOMNESS

ConfigFields = dict[str, Any]

EXPERT_COUNT = r"(?<!shared_)(?<!null_)(?<!top_k_)experts$|zero_expert_num"
EXPERTS_PER_TOKEN = r"experts_per_tok|moe_(k|top_?k)$|top_k_experts"

_HEADS, _EXPERTS, _WIDTH = 2, 4, 32
_HIDDEN = ("hidden_size", "d_model", "n_embd", "emb_dim", "embed_dim", "dim")
_QUERY_HEADS = ("num_attention_heads", "decoder_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads")
_DEPTH = ("num_hidden_layers", "decoder_layers", "n_layer", "n_layers", "num_layers", "num_blocks", "layers")
_LIKE_HIDDEN = re.compile(r"hidden_size|embedding_(size|dim)|embed_(proj_)?dim|lru_width")
_KEY_HEADS = re.compile(r"key_value_heads|kv_(n_)?heads|query_groups|linear_num_key_heads")
_LIMITS = (
    (r"intermediate|ffn_(dim|hidden)|[dn]_inner|^dff$|dim_ff|feed_forward_size|(?<!dt)_rank$|lowrank", _WIDTH),
    (r"^hidden_dim$", _WIDTH),
    (EXPERT_COUNT, _EXPERTS),
    (rf"{EXPERTS_PER_TOKEN}|^n_groups?$|^o_groups$|expert_group$|^index_kpool$", 2),
    (r"topk_group|^index_compression$", 1),
    (r"(d_state|state_size)$", 16),
    (r"^linear_(\w+_)?head_dim$", 16),
    (r"heads$|^n_head$", _HEADS),
    (r"^chunk_size$|mamba_chunk_size", 8),
)
_THRESHOLD = re.compile(
    r"window(_size|_len)?$|^local_attention$|attention_chunk_size|floor(_scale)?$|rel_extent"
    r"|^index(er)?_(topk|budget|block_size|num_local|num_sink|pool_size)"
)
_TOWER_OUTPUT = re.compile(r"(out|text|decoder)\w*_(size|dim)$")


@dataclass(frozen=True)
class MiniatureScale:
    vocabulary: int
    threshold: int
    """The upper limit for sliding windows, attention chunks and similar lengths."""
    rope_length: int
    """The sequence length at which length-dependent RoPE switches to its long form."""


def miniature(architecture: Architecture, scale: MiniatureScale) -> Architecture:
    """Returns a miniature with few layers that still has every kind of module in the real model.

    Raises CheckFailed if transformers cannot build one.
    """
    with stock_code():
        kinds = _module_kinds(architecture)
    failure = CheckFailed("shrinking its config loses some of its layers")
    real = architecture.config.to_dict()
    towers = architecture.tower_configs
    for depth, fits_towers in product((2, 4, 8, 16, None), (False, True) if towers else (False,)):
        # Tower configs are not shrunk, because towers are never built in memory and each has its own rules for a valid
        # config. Some configs require a tower's output to be as wide as the language model, so that is tried second.
        fields = shrink_config({name: value for name, value in real.items() if name not in towers}, scale, depth)
        for name in real.keys() & towers:
            fields[name] = _with_text_width(real[name], real, fields) if fits_towers else real[name]
        try:
            with stock_code():
                small = replace(architecture, config=type(architecture.config).from_dict(fields))
                if _module_kinds(small) >= kinds:
                    return small
        except CheckFailed as error:  # A config can refer to layers that were removed; the next try has more.
            failure = error
    raise failure


def _with_text_width(tower: ConfigFields | None, real: ConfigFields, small: ConfigFields) -> ConfigFields | None:
    if tower is None:
        return None
    wide, narrow = (_first(fields.get("text_config") or fields, _HIDDEN) for fields in (real, small))
    outputs = [name for name in tower if _TOWER_OUTPUT.search(name) and tower[name] == wide]
    if not outputs and tower.get("hidden_size") == wide:
        outputs = ["hidden_size"]
    return tower | dict.fromkeys(outputs, narrow)


def _module_kinds(architecture: Architecture) -> set[type]:
    with torch.device("meta"):
        return {type(module) for module in architecture.build("eager").modules()}


def shrink_config(real: ConfigFields, scale: MiniatureScale, depth: int | None) -> ConfigFields:
    small = {name: _shrink_field(name, value, real, scale, depth) for name, value in real.items()}
    _narrow_hidden(small, real)
    _fit_mamba_heads(small)
    if depth is not None:
        _truncate_layers(small, depth)
    if "'dynamic'" in str(real.get("rope_parameters")):
        small["max_position_embeddings"] = scale.rope_length
    return small


def _shrink_field(name: str, value: Any, real: ConfigFields, scale: MiniatureScale, depth: int | None) -> Any:
    if name == "vocabulary_map" and value:
        # Chameleon masks its image tokens out of the logits, so map them to an id that the check does not use.
        return dict.fromkeys(value, scale.vocabulary - 1)
    if isinstance(value, dict) and name not in ("id2label", "label2id"):
        return shrink_config(value, scale, depth)
    if isinstance(value, list):
        return [_shrink_field(name, item, real, scale, depth) for item in value]
    if not isinstance(name, str) or isinstance(value, bool) or not isinstance(value, int | float):
        return value
    if RANDOMNESS.search(name):
        return type(value)(0)
    if re.search(r"attn.*soft_?cap", name):
        return min(value, 2.0)
    return _shrink_count(name, value, real, scale) if isinstance(value, int) else value


def _shrink_count(name: str, value: int, real: ConfigFields, scale: MiniatureScale) -> int:
    if name.endswith(("token_id", "token_index")):
        return value if value < scale.vocabulary else value % (scale.vocabulary // 2)
    if "vocab" in name and "divisible" not in name:
        # Some models truncate their logits to a smaller, unpadded vocabulary.
        is_unpadded = value < (real.get("vocab_size") or 0)
        return min(value, scale.vocabulary - 8 if is_unpadded else scale.vocabulary)
    if name == "original_max_position_embeddings":
        return min(value, scale.rope_length)
    if _THRESHOLD.search(name):
        return min(value, scale.threshold)
    if _KEY_HEADS.search(name):
        return min(value, _HEADS if value == _first(real, _QUERY_HEADS) else _HEADS // 2)
    if "num_attention_heads" in name:
        return _HEADS
    return next((min(value, limit) for pattern, limit in _LIMITS if re.search(pattern, name)), value)


def _narrow_hidden(small: ConfigFields, real: ConfigFields) -> None:
    if not (hidden := _first(real, _HIDDEN)):
        return
    heads = _first(real, _QUERY_HEADS)
    narrow = hidden // heads * _first(small, _QUERY_HEADS) if heads else min(hidden, 2 * _WIDTH)
    if real.get("head_dim") not in (None, hidden // (heads or 1)) or "qk_nope_head_dim" in real:
        # Grouped matmuls need an aligned width, and here the width does not determine the head size.
        narrow += -narrow % 8
    for name, value in real.items():
        if (name in _HIDDEN or _LIKE_HIDDEN.search(name)) and "ffn" not in name and value in (hidden, 2 * hidden):
            small[name] = narrow * value // hidden


def _fit_mamba_heads(small: ConfigFields) -> None:
    """Adjusts the config to Mamba 2's constraint: heads x head size = expansion x hidden size."""
    inner = _first(small, ("mamba_expand", "expand")) * _first(small, _HIDDEN)
    heads = _first(small, ("mamba_n_heads", "n_mamba_heads", "num_heads"))
    if not (inner and heads):
        return
    if small.get("mamba_d_ssm"):
        small["mamba_d_ssm"] = inner
    head_size = next((name for name in ("mamba_d_head", "mamba_headdim", "head_dim") if name in small), None)
    if head_size:
        small[head_size] = inner // heads


def _truncate_layers(small: ConfigFields, depth: int) -> None:
    """Keeps the first `depth` layers, or more if that is needed to include every kind of layer."""
    layers = _first(small, _DEPTH) or len(small.get("layers_block_type") or ())
    per_layer = {name: value for name, value in small.items() if isinstance(value, list) and len(value) == layers}
    indices = {name for name, value in per_layer.items() if value == list(range(layers))}
    kinds = [str([value[layer] for name, value in per_layer.items() if name not in indices]) for layer in range(layers)]
    depth = max([depth, *(kinds.index(kind) + 1 for kind in kinds)])
    if small.get("num_kv_shared_layers"):  # Each kind of layer is needed twice: to compute keys, and to reuse them.
        small["num_kv_shared_layers"] = min(small["num_kv_shared_layers"], depth)
        depth *= 2
    if depth >= layers:
        return
    small.update({name: value[:depth] for name, value in per_layer.items()})
    small.update({name: depth for name in _DEPTH if small.get(name) == layers})
    if overrides := small.get("per_layer_config"):
        small["per_layer_config"] = {layer: value for layer, value in overrides.items() if int(layer) < depth}


def _first(fields: ConfigFields, names: tuple[str, ...]) -> int:
    return next((fields[name] for name in names if isinstance(fields.get(name), int)), 0)
