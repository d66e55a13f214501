"""A miniature on which rounding moves every gradient by little, so that a small fault in any one of them shows.

At plain random weights, bf16 moves the gradients of some models by more than their own size, and no comparison can
tell a fault from that. The causes are norms of nearly zero vectors, large attention scores, and top-k choices.
"""

import re
from dataclasses import replace
from typing import Any

import torch

from finetune_trainer.base.comparison import stock_code
from finetune_trainer.checks.miniature import EXPERT_COUNT, EXPERTS_PER_TOKEN, ConfigFields
from finetune_trainer.model.architecture import Architecture

_NORM_EPSILON = 0.1
"""A norm magnifies the rounding of a small input by up to one over the square root of this."""
_MATRIX_GAIN = 0.5
_EXPERTS = 2
_INDEXED_TOKENS = 64
"""More than any document of the check has, so that a sparse-attention indexer keeps every token."""


def well_conditioned(miniature: Architecture, *, keep_top_k: bool) -> Architecture:
    """Without `keep_top_k`, every token takes every expert, so that rounding cannot change a token's route."""
    fields = miniature.config.to_dict()
    towers = {name: fields[name] for name in fields.keys() & miniature.tower_configs}
    fields = _conditioned_fields(fields, keep_top_k) | towers
    with stock_code():
        return replace(miniature, config=type(miniature.config).from_dict(fields))


@torch.no_grad()
def condition_weights(model: Any, dtype: torch.dtype) -> None:
    """Gives a new model random weights that `dtype` holds exactly, so that loading them rounds nothing."""
    generator = torch.Generator().manual_seed(0)
    embedding = model.get_input_embeddings().weight
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        initial = parameter.flatten()[:1]
        if not (parameter.is_floating_point() and parameter.numel()):
            continue
        if parameter.ndim >= 2:
            values = noise * parameter.size(-1) ** -0.5 * (1 if parameter is embedding else _MATRIX_GAIN)
        elif (parameter == initial).all():
            # A constant is a scale or an offset that the model's authors chose, such as 1 or 0 for a norm's weight.
            values = initial + (initial.abs() if initial else 1) * noise / 8
        else:
            values = 0.5 + noise / 8
        parameter.copy_(values.to(dtype))


def _conditioned_fields(fields: ConfigFields, keep_top_k: bool) -> ConfigFields:
    conditioned = {name: _conditioned_field(str(name), value, keep_top_k) for name, value in fields.items()}
    if not keep_top_k and fields.get("zero_expert_num"):  # LongCat's router also chooses among identity experts.
        conditioned["moe_topk"] += conditioned["zero_expert_num"]
    return conditioned


def _conditioned_field(name: str, value: Any, keep_top_k: bool) -> Any:
    if isinstance(value, dict):
        return _conditioned_fields(value, keep_top_k)
    if isinstance(value, list):
        return [_conditioned_field(name, item, keep_top_k) for item in value]
    if isinstance(value, float) and re.search(r"(norm|ln).*eps", name):
        return _NORM_EPSILON
    if keep_top_k or type(value) is not int or value < 1:
        return value
    if re.search(EXPERT_COUNT, name):
        return min(value, _EXPERTS)
    if re.search(EXPERTS_PER_TOKEN, name):
        return _EXPERTS
    if re.search(r"^n_group$|expert_group$", name):
        return 1
    return _INDEXED_TOKENS if re.search(r"^index(er)?_(topk|budget)", name) else value
