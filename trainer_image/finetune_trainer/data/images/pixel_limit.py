"""Writes model.maxImagePixels into the image processor's settings, so that serving resizes images as training did."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.data.images.families import FAMILIES, IMAGE_REFUSAL
from finetune_trainer.data.images.processor import ImageProcessor
from finetune_trainer.data.images.processor_files import image_settings, with_image_settings
from finetune_trainer.data.sources.model_files import CONFIG, PROCESSOR_FILES

_FIELD = "spec.model.maxImagePixels"
_GEMMA4_BUDGETS = (70, 140, 280, 560, 1120)
"""The only values that Gemma 4's processor accepts for `max_soft_tokens`."""

_Changes = dict[str, Any]


def with_pixel_limit(files: Mapping[str, bytes], limit: int | None) -> dict[str, bytes]:
    """Returns `files`, which hold the model's config and its processor's files, with the pixel limit applied.

    A processor that already stays within the limit is left unchanged.
    """
    if limit is None:
        return dict(files)
    config = json.loads(files[CONFIG])
    if config.get("model_type") not in FAMILIES or not config.get("vision_config"):
        raise JobError(Reason.MODEL_UNSUPPORTED, f"{IMAGE_REFUSAL}; remove this field", _FIELD)
    # Only the loaded processor knows the defaults of what its files leave out.
    with TemporaryDirectory(prefix="finetune-") as scratch:
        for name in files.keys() & {CONFIG, *PROCESSOR_FILES}:
            Path(scratch, name).write_bytes(files[name])
        processor = ImageProcessor(Path(scratch))
    changes = _RULES[processor.family.name](processor, limit)
    if not changes:
        return dict(files)
    # Qwen's older keys override its `size`.
    stated = image_settings(files)
    older = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
    size = changes.get("size", {})
    changes |= {key: size[edge] for key, edge in older.items() if key in stated and edge in size}
    return with_image_settings(files, changes if processor.stock.do_resize else changes | {"do_resize": True})


def _qwen_vl(processor: ImageProcessor, limit: int) -> _Changes:
    """Sets Qwen's `shortest_edge` and `longest_edge`, which are really the minimum and maximum number of pixels."""
    stock = processor.stock
    _require(limit, (stock.patch_size * stock.merge_size) ** 2, "makes a token of")
    if stock.do_resize and stock.size.longest_edge <= limit:
        return {}
    # A small image is scaled up to the fewest pixels and then rounded up, which needs room below the limit.
    return {"size": {"shortest_edge": min(stock.size.shortest_edge, limit // 2), "longest_edge": limit}}


def _mistral3(processor: ImageProcessor, limit: int) -> _Changes:
    _require(limit, processor.merged_patch**2, "makes a token of")
    return _longest_edge(processor.stock, limit, processor.merged_patch)


def _idefics3(processor: ImageProcessor, limit: int) -> _Changes:
    tile = processor.stock.max_image_size["longest_edge"]
    _require(limit, tile**2, "makes tiles of")
    return _longest_edge(processor.stock, limit, tile) if processor.stock.do_image_splitting else {}


def _gemma3(processor: ImageProcessor, limit: int) -> _Changes:
    _require(limit, processor.stock.size.height * processor.stock.size.width, "scales every image to")
    return {}


def _gemma4(processor: ImageProcessor, limit: int) -> _Changes:
    """Gemma 4 scales every image, up or down, to a budget of tokens. This takes the largest budget that fits."""
    stock = processor.stock
    token_pixels = (stock.patch_size * stock.pooling_kernel_size) ** 2
    _require(limit, _GEMMA4_BUDGETS[0] * token_pixels, "has no smaller size than")
    budget = max(own for own in _GEMMA4_BUDGETS if own * token_pixels <= limit)
    return {"max_soft_tokens": budget, "image_seq_length": budget} if budget < stock.max_soft_tokens else {}


def _longest_edge(stock: Any, limit: int, step: int) -> _Changes:
    """Limits a processor that bounds only an image's longer side, and rounds both sides up to a multiple of `step`."""
    edge = math.isqrt(limit) // step * step
    own_edge = stock.size.longest_edge or max(stock.size.height, stock.size.width)
    return {} if stock.do_resize and own_edge <= edge else {"size": {"longest_edge": edge}}


def _require(limit: int, least: int, reason: str) -> None:
    if limit < least:
        message = f"the model's processor {reason} {least:,} pixels, so the limit cannot be lower; set {least} or more"
        raise JobError(Reason.MODEL_UNSUPPORTED, message, _FIELD)


_RULES: dict[str, Callable[[ImageProcessor, int], _Changes]] = {
    "qwen_vl": _qwen_vl,
    "mistral3": _mistral3,
    "idefics3": _idefics3,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
}
