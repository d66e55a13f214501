"""Adds images to a miniature's documents. A miniature has no vision tower, so their features are random."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from finetune_trainer.data.images.families import ImageFamily
from finetune_trainer.model.images import ImageInputs
from finetune_trainer.packing.documents import Document, TowerInputs, place_images

# Each image is (first position, grid, key). The first two documents have the same first image, and the same tokens but
# different features for their second one.
_IMAGES = (
    ((1, (2, 3), 1), (8, (1, 2), 2)),
    ((1, (2, 3), 1), (8, (1, 2), 3)),
    ((14, (3, 2), 4),),
)


def miniature_inputs(family: ImageFamily, config: Any) -> ImageInputs:
    return ImageInputs(family, lambda inputs: inputs["features"], config)


def with_images(documents: list[Document], config: Any, seed: int) -> list[Document]:
    levels = 1 + len(getattr(config.vision_config, "deepstack_visual_indexes", None) or ())
    width = config.get_text_config().hidden_size

    def features(key: int, count: int) -> TowerInputs:
        generator = torch.Generator().manual_seed(100 * seed + key)
        return {"features": torch.randn(levels, count, width, generator=generator) * width**-0.5}

    result = []
    for document, images in zip(documents, _IMAGES, strict=True):
        tokens = np.array(document.tokens)
        for first, (rows, columns), _ in images:
            tokens[first : first + rows * columns] = config.image_token_id
        loaders = [(key, grid, partial(features, key, grid[0] * grid[1])) for _, grid, key in images]
        result.append(replace(document, tokens=tokens, images=place_images(tokens, config.image_token_id, loaders)))
    return result
