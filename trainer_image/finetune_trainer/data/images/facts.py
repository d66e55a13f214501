"""Computes the facts about a job's images that the planner needs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from finetune_api.facts import ImageFacts
from finetune_trainer.data.images.processor import COLOURS, ImageProcessor


def image_facts(index: NDArray[np.void], trained_starts: NDArray[np.int64], processor: ImageProcessor) -> ImageFacts:
    """Summarizes the images of an epoch. `trained_starts` has each training example's start, once for each repeat."""
    starts = np.sort(trained_starts)
    uses = np.searchsorted(starts, index["sequence"], "right") - np.searchsorted(starts, index["sequence"], "left")
    tokens = index["rows"] * index["columns"]
    return ImageFacts(
        count=int(uses.sum()),
        tokens=int(uses @ tokens),
        values_per_token=int((index["values"] // tokens).max()),
        tower_values=_tower_values(processor.full_config.vision_config, int(index["values"].max())),
        bidirectional=processor.family.bidirectional is not None,
    )


def _tower_values(tower: Any, pixel_values: int) -> int:
    """Estimates the number of activation values that the vision tower holds at once for one image.

    A block holds about eight tensors of the hidden size and two of the feed-forward size, and none outlives the block.
    """
    patches = pixel_values // (COLOURS * tower.patch_size**2 * getattr(tower, "temporal_patch_size", 1))
    # In Qwen2-VL, `hidden_size` is the width of the tower's output.
    hidden = getattr(tower, "embed_dim", tower.hidden_size)
    values = patches * (8 * hidden + 2 * getattr(tower, "intermediate_size", 4 * hidden))
    # Gemma 4 pads an image's patches, and hides the padding with a full attention mask.
    return int(values + (2 * patches**2 if tower.model_type == "gemma4_vision" else 0))
