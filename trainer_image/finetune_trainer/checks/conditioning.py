"""Makes a miniature well conditioned, so that rounding barely moves its gradients and a small fault shows.

With plain random weights, bf16 changes the gradients of some models by more than their own size, and no comparison can
tell a fault from that. The causes are norms of nearly zero vectors, large attention scores, and top-k choices.
"""

import math
import re
from dataclasses import replace
from typing import Any

import torch

from finetune_trainer.base.comparison import CheckFailed, stock_code
from finetune_trainer.checks.miniature import EXPERT_COUNT, EXPERTS_PER_TOKEN, ConfigFields
from finetune_trainer.model.architecture import Architecture

_NORM_EPSILON = 0.1
"""The epsilon for norm layers. A norm amplifies a small input's rounding error by up to 1 / sqrt(epsilon)."""
_MATRIX_GAIN = 0.5
_RELU_MARGIN = 2
_MAX_SCORE_STD = 2
"""The standard deviation of attention scores, above which the softmax magnifies their rounding too much."""
_INDEXED_TOKENS = 64
"""A sparse-attention indexer's top-k. It exceeds every document of the check, so every token is kept."""


def well_conditioned(miniature: Architecture, *, keep_top_k: bool, least_experts: int = 0) -> Architecture:
    """Returns the miniature with a well-conditioned config.

    Without `keep_top_k`, every token is routed to every expert, so that rounding cannot change the routing. With it,
    a mixture gets at least `least_experts` experts.
    """
    if keep_top_k:
        return _with_conditioned_config(miniature, experts=None, least_experts=least_experts)
    try:
        return _with_conditioned_config(miniature, experts=2)
    except CheckFailed:  # Some configs allow only one expert for each token.
        return _with_conditioned_config(miniature, experts=1)


@torch.no_grad()
def condition_weights(model: Any, dtype: torch.dtype) -> None:
    """Gives a new model random weights that `dtype` represents exactly, so that loading does not round them."""
    generator = torch.Generator().manual_seed(0)
    embedding = model.get_input_embeddings().weight
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        initial = parameter.flatten()[:1]
        if not (parameter.is_floating_point() and parameter.numel()):
            continue
        if parameter.ndim >= 2:
            values = noise * parameter.size(-1) ** -0.5 * (1 if parameter is embedding else _MATRIX_GAIN)
        elif initial and (parameter == initial).all():
            # A constant initial value, such as a norm's weight, is a scale that the model's authors chose, so stay near
            # it.
            values = initial * (1 + noise / 8)
        else:
            values = noise / 8
        parameter.copy_(values.to(dtype))
    for layer in model.modules():
        # Gemma 4 does not divide its attention scores by sqrt(head size). It relies on the query norm's weight.
        weight, scaling = getattr(getattr(layer, "q_norm", None), "weight", None), getattr(layer, "scaling", None)
        if weight is not None and isinstance(scaling, float) and hasattr(layer, "head_dim"):
            scores = scaling * math.sqrt(layer.head_dim)
            if scores > _MAX_SCORE_STD:
                weight.copy_((weight / scores).to(dtype))
    # DistilBERT's head has a ReLU, which sees one vector for each document. If rounding switched even one of its units,
    # every gradient would change by several percent, so each unit is put firmly on or off.
    if (before_relu := getattr(model, "pre_classifier", None)) is not None:
        before_relu.bias[0::2], before_relu.bias[1::2] = _RELU_MARGIN, -_RELU_MARGIN


def _with_conditioned_config(miniature: Architecture, experts: int | None, least_experts: int = 0) -> Architecture:
    fields = miniature.config.to_dict()
    towers = {name: fields[name] for name in fields.keys() & miniature.tower_configs}
    fields = _with_more_experts(_conditioned_fields(fields, experts), least_experts) | towers
    with stock_code():
        return replace(miniature, config=type(miniature.config).from_dict(fields))


def _with_more_experts(fields: ConfigFields, least: int) -> ConfigFields:
    counts = {name: own for name, own in fields.items() if type(own) is int and re.search(EXPERT_COUNT, str(name))}
    nested = {name: _with_more_experts(own, least) for name, own in fields.items() if isinstance(own, dict)}
    return fields | nested | {name: max(count, least) for name, count in counts.items() if count > 1}


def _conditioned_fields(fields: ConfigFields, experts: int | None) -> ConfigFields:
    conditioned = {name: _conditioned_field(str(name), value, experts) for name, value in fields.items()}
    if experts and fields.get("zero_expert_num"):  # LongCat's router also chooses among identity experts.
        conditioned["moe_topk"] += conditioned["zero_expert_num"]
    return conditioned


def _conditioned_field(name: str, value: Any, experts: int | None) -> Any:
    """Returns a config field's conditioned value. If `experts` is set, it is both the expert count and top-k."""
    if isinstance(value, dict):
        return _conditioned_fields(value, experts)
    if isinstance(value, list):
        return [_conditioned_field(name, item, experts) for item in value]
    if isinstance(value, float) and re.search(r"(norm|ln).*eps", name):
        return _NORM_EPSILON
    if experts is None or type(value) is not int or value < 1:
        return value
    if re.search(f"{EXPERT_COUNT}|{EXPERTS_PER_TOKEN}", name):
        return experts
    if re.search(r"^n_group$|expert_group$", name):
        return 1
    return _INDEXED_TOKENS if re.search(r"^index(er)?_(topk|budget)|^keep_window", name) else value
