"""Infers the structure of a model's blocks from the names and shapes of its tensors. It needs no torch."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Literal

from finetune_api.facts import ExpertFacts, LinearAttentionFacts, MambaFacts, SublayerFacts
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_files import BLOCK
from finetune_trainer.data.sources.model_parts import is_unused

Shapes = Mapping[str, list[int]]

_ROUTED_EXPERT = re.compile(r"(^|\.)experts\.")
_ROUTER = re.compile(r"(^|\.)(gate|router)\.(\w+\.)?weight$")
_MAMBA_INPUT = re.compile(r"(^|\.)(mixer|mamba)\.in_proj\.weight$")
_MAMBA_OUTPUT = re.compile(r"(^|\.)(mixer|mamba)\.out_proj\.weight$")
_MAMBA_DECAY = re.compile(r"(^|\.)(mixer|mamba)\.A_log$")
_QUERY_PROJECTION = re.compile(r"(^|\.)q_proj\.weight$")
_NORM = re.compile(r"(norm|ln)\w*\.weight$", re.IGNORECASE)
_QUERY_NORM = re.compile(r"(^|\.)(q|query)_(layer)?norm\.weight$")
_KEY_NORM = re.compile(r"(^|\.)(k|key)_(layer)?norm\.weight$")


class ModelBlocks:
    def __init__(self, shapes: Shapes, *, multimodal: bool) -> None:
        self.unused_parameters = 0
        by_block: dict[str, dict[str, list[int]]] = defaultdict(dict)
        for name, shape in shapes.items():
            if is_unused(name, multimodal=multimodal):
                self.unused_parameters += math.prod(shape)
            elif block := BLOCK.match(name):
                by_block[block.group()][name[block.end() :]] = shape
        self.blocks: list[Shapes] = list(by_block.values())
        """The tensors of each block of the language model, by their names inside it."""

    def largest_parameters(self) -> int:
        return max((sum(map(math.prod, block.values())) for block in self.blocks), default=0)

    def lora_width(self, *, remote_code: bool) -> int:
        """Returns the sum of the input and output sizes of all the matrices that LoRA can adapt.

        transformers loads experts and routers as bare tensors, so they count only with remote code, which makes them
        linear layers.
        """
        left_out = [_MAMBA_OUTPUT] if remote_code else [_MAMBA_OUTPUT, _ROUTED_EXPERT, _ROUTER]
        width = 0
        for block in self.blocks:
            for name, shape in _matrices(block).items():
                if not any(pattern.search(name) for pattern in left_out):
                    width += sum(shape)
        return width

    def quantizable_parameters(self, width_multiple: int = 1) -> int:
        sizes = (
            math.prod(shape)
            for block in self.blocks
            for name, shape in block.items()
            if _is_quantizable(name, shape) and shape[-1] % width_multiple == 0
        )
        return sum(sizes)

    def sublayers(
        self, config: ModelConfig, hidden: int, heads: int, key_value_heads: int, head_size: int
    ) -> SublayerFacts | None:
        if not self.blocks:
            return None
        mamba_blocks = [block for block in self.blocks if _is_mamba(block)]
        linear = _linear_attention(self.blocks, config)
        attention_layers = sum(_has_attention(block) for block in self.blocks) - (linear.layers if linear else 0)
        query_widths = {shape[0] for block in self.blocks for shape in _find(block, _QUERY_PROJECTION)}
        feed_forward_blocks = [block for block in self.blocks if _has_feed_forward(block)]
        expert_sizes = [size for block in feed_forward_blocks if (size := _expert_parameters(block))]
        experts = _experts(config, hidden, len(expert_sizes), sum(expert_sizes))
        return SublayerFacts(
            norm_width=sum(_norm_width(block, heads, key_value_heads, head_size) for block in self.blocks),
            attention_layers=attention_layers,
            gated_attention=query_widths == {2 * heads * head_size} or None,
            dense_layers=len(feed_forward_blocks) - (experts.layers if experts else 0),
            dense_width=config.number("intermediate_size_mlp") or _dense_width(config, hidden),
            activation=_activation(config, feed_forward_blocks),
            experts=experts,
            mamba=_mamba(mamba_blocks, config),
            linear_attention=linear,
            linear_attention_state=_linear_attention_state(config) or None,
        )


def active_width(config: ModelConfig, hidden: int) -> int:
    """Returns the feed-forward width that one token passes through."""
    experts = _experts(config, hidden, layers=1, parameters=0)
    if experts is None:
        return _dense_width(config, hidden)
    return experts.per_token * experts.width + experts.shared_width


def _dense_width(config: ModelConfig, hidden: int) -> int:
    width = config.number("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "hidden_dim") or 4 * hidden
    # In Gemma 4 E2B, the layers that reuse keys and values, which are most of them, are twice as wide.
    return 2 * width if config.any_set("use_double_wide_mlp") and config.any_set("num_kv_shared_layers") else width


def _experts(config: ModelConfig, hidden: int, layers: int, parameters: int) -> ExpertFacts | None:
    per_token = config.number("num_experts_per_tok", "experts_per_token", "moe_topk", "top_k_experts")
    count = config.number("num_local_experts", "num_experts", "n_routed_experts")
    if not (layers and per_token and count):
        return None
    width = config.number("moe_intermediate_size") or _dense_width(config, hidden)
    shared_width = config.number("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size")
    if config.any_set("enable_moe_block"):  # Gemma 4 runs its dense layer beside the experts.
        shared_width = _dense_width(config, hidden)
    elif shared_width is None:
        shared_width = width * (config.number("n_shared_experts") or 0)
    return ExpertFacts(
        layers=layers, count=count, parameters=parameters, per_token=per_token, width=width, shared_width=shared_width
    )


def _mamba(blocks: list[Shapes], config: ModelConfig) -> MambaFacts | None:
    if not blocks:
        return None
    (projection_width, _), *_ = _find(blocks[0], _MAMBA_INPUT)
    (_, width), *_ = _find(blocks[0], _MAMBA_OUTPUT)
    # Mamba-2 has one decay for each head, and the first Mamba has a matrix of them.
    heads = next((shape[0] for name, shape in blocks[0].items() if _MAMBA_DECAY.search(name) and len(shape) == 1), 0)
    groups = config.number("n_groups", "mamba_n_groups", "mamba_ngroups") or 1
    by_heads = {"heads": heads, "groups": groups} if heads and heads % groups == 0 else {}
    return MambaFacts(layers=len(blocks), width=max(1, width), projection_width=max(1, projection_width), **by_heads)


def _linear_attention(blocks: list[Shapes], config: ModelConfig) -> LinearAttentionFacts | None:
    names = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    key_heads, value_heads, key_size, value_size = (config.number(f"linear_{name}") for name in names)
    layers = sum("linear_attn.A_log" in block for block in blocks)
    if not (layers and key_heads and value_heads and key_size and value_size) or value_heads % key_heads:
        return None
    return LinearAttentionFacts(
        layers=layers, key_heads=key_heads, value_heads=value_heads, key_size=key_size, value_size=value_size
    )


def _linear_attention_state(config: ModelConfig) -> int:
    """Each value head of a gated delta-rule layer, as in Qwen3-Next, holds a matrix of key size by value size."""
    sizes = (config.number(f"linear_{name}") or 0 for name in ("num_value_heads", "key_head_dim", "value_head_dim"))
    layer_types = config.values.get("layer_types")
    # A config may give only the interval between the full attention layers, so then every layer is counted.
    layers = (
        layer_types.count("linear_attention") if isinstance(layer_types, list) else config.number("num_hidden_layers")
    )
    return (layers or 0) * math.prod(sizes)


def _activation(config: ModelConfig, blocks: list[Shapes]) -> Literal["gated", "clamped", "relu2", "other"]:
    if config.values.get("model_type") == "gpt_oss":
        return "clamped"
    if any(name.endswith("gate_proj.weight") for block in blocks for name in block):
        return "gated"
    if "relu2" in (config.values.get("mlp_hidden_act"), config.values.get("hidden_act")):
        return "relu2"
    return "other"


def _norm_width(block: Shapes, heads: int, key_value_heads: int, head_size: int) -> int:
    width = 0
    for name, shape in block.items():
        # Mamba's kernel has its gated norm inside.
        if not _NORM.search(name) or name.endswith(("mixer.norm.weight", "mamba.norm.weight")):
            continue
        size = math.prod(shape)
        # A norm of one head's size is applied to every head.
        if size == head_size and _QUERY_NORM.search(name):
            size *= heads
        elif size == head_size and _KEY_NORM.search(name):
            size *= key_value_heads
        width += size
    return width


def _is_one_sublayer(block: Shapes) -> bool:
    """A block of NemotronH or Mamba holds one sublayer, named mixer. Others hold a token mixer and a feed-forward."""
    matrices = _matrices(block)
    return bool(matrices) and all(name.startswith("mixer.") for name in matrices)


def _is_mamba(block: Shapes) -> bool:
    return bool(_find(block, _MAMBA_INPUT) and _find(block, _MAMBA_OUTPUT))


def _has_attention(block: Shapes) -> bool:
    if _is_one_sublayer(block) or _is_mamba(block):
        return any(name.endswith("q_proj.weight") for name in block)
    return True


def _has_feed_forward(block: Shapes) -> bool:
    if _is_one_sublayer(block):
        return not (_is_mamba(block) or _has_attention(block))
    return True


def _expert_parameters(block: Shapes) -> int:
    """Counts the routed experts' parameters. Files store experts either one by one, or stacked in 3D tensors."""
    routed = (shape for name, shape in block.items() if _ROUTED_EXPERT.search(name) or _is_stack(name, shape))
    return sum(map(math.prod, routed))


def _is_quantizable(name: str, shape: list[int]) -> bool:
    if len(shape) == 3:
        return bool(_ROUTED_EXPERT.search(name)) or _is_stack(name, shape)
    return len(shape) == 2 and name.endswith(".weight") and not _ROUTER.search(name)


def _is_stack(name: str, shape: list[int]) -> bool:
    return "moe" in name and len(shape) == 3


def _matrices(block: Shapes) -> Shapes:
    return {name: shape for name, shape in block.items() if len(shape) == 2 and name.endswith(".weight")}


def _find(block: Shapes, pattern: re.Pattern[str]) -> list[list[int]]:
    return [shape for name, shape in _matrices(block).items() if pattern.search(name)]
