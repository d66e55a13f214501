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
        tower_values=_tower_values(processor.config["vision_config"], int(index["values"].max())),
        bidirectional=processor.family.bidirectional,
    )


def _tower_values(tower: dict[str, Any], pixel_values: int) -> int:
    """Estimates the number of activation values that the vision tower holds at once for one image.

    A block holds about eight tensors of the hidden size and two of the feed-forward size, and none outlives the block.
    """
    patch_values = COLOURS * tower.get("patch_size", 16) ** 2 * tower.get("temporal_patch_size", 1)
    hidden = tower.get("hidden_size", 1152)
    return int(pixel_values // patch_values * (8 * hidden + 2 * tower.get("intermediate_size", 4 * hidden)))
