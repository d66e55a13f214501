"""LongRoPE and dynamic RoPE choose their frequencies by the largest position in their input.

One long document would change them for its whole pack, and a context-parallel shard would not see its document's
length. The rotary embedding runs one document at a time instead.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from finetune_trainer.model.patches.per_document import run_per_document

NAME = "rope-length-per-document"


def apply(model: nn.Module) -> bool:
    rotaries = [module for module in model.modules() if _depends_on_length(getattr(module, "rope_type", None))]
    for module in rotaries:
        module.forward = _with_frequency_reset(module.forward)
        run_per_document(module)
    return bool(rotaries)


def long_rope_threshold(model: Any) -> int | None:
    """Returns the length beyond which the model's LongRoPE takes its long frequencies, or None if it has none."""
    return min((own["original_max_position_embeddings"] for own in _ropes(model, "longrope")), default=None)


def dynamic_rope_threshold(model: Any) -> int | None:
    """Returns the length beyond which dynamic RoPE has other frequencies at each length, or None if it has none."""
    return model.config.get_text_config().max_position_embeddings if _ropes(model, "dynamic") else None


def _ropes(model: Any, rope_type: str) -> list[dict[str, Any]]:
    parameters = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    by_layer_type = [own for own in parameters.values() if isinstance(own, dict)] or [parameters]
    return [own for own in by_layer_type if own.get("rope_type") == rope_type]


def _depends_on_length(rope_type: str | dict[str, str] | None) -> bool:
    kinds = rope_type.values() if isinstance(rope_type, dict) else [rope_type]
    return any(kind in ("longrope", "dynamic") for kind in kinds)


def _with_frequency_reset(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `forward` to reset dynamic RoPE, which keeps its longest input's frequencies until it sees a short one."""

    def reset_and_run(x: torch.Tensor, position_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        forward(x[:, :1], torch.zeros_like(position_ids[..., :1]), *args, **kwargs)
        return forward(x, position_ids, *args, **kwargs)

    return reset_and_run
