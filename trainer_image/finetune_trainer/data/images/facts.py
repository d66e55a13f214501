"""What the planner has to know of a job's images."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from finetune_api.facts import ImageFacts
from finetune_trainer.data.images.processor import COLOURS, ImageProcessor


def image_facts(index: NDArray[np.void], trained_starts: NDArray[np.int64], processor: ImageProcessor) -> ImageFacts:
    """`trained_starts` has the start of each training example, as often as it is trained in an epoch."""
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
    """A block holds about eight tensors of the tower's width and two of its feed-forward's. None outlives the block."""
    patch_values = COLOURS * tower.get("patch_size", 16) ** 2 * tower.get("temporal_patch_size", 1)
    hidden = tower.get("hidden_size", 1152)
    return int(pixel_values // patch_values * (8 * hidden + 2 * tower.get("intermediate_size", 4 * hidden)))
