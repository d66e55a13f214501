"""The images of a pack: their pixels, and the token position of each of their features."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from finetune_trainer.packing.documents import Document, DocumentImage, Indices, TowerInputs
from finetune_trainer.packing.segments import Segments

_DECODING_THREADS = 4


@dataclass(frozen=True)
class PackImages:
    inputs: Sequence[TowerInputs]
    """The vision tower's inputs for each distinct image of which this rank holds a token."""
    feature_count: int
    """The number of feature vectors that those images have together."""
    feature_indices: torch.Tensor
    """The index of the feature vector for each image token that this rank holds, in order."""
    grid_positions: torch.Tensor
    """M-RoPE position ids as [3, tokens]: time, height and width."""
    block_indices: torch.Tensor
    blocks: Segments | None
    """Attention segments: each image's tokens in `block_indices`, with its document's keys up to the image's end.

    None under context parallelism.
    """

    def map_tensors(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        names = ("inputs", "feature_indices", "grid_positions", "block_indices")
        converted = {name: tree_map_only(torch.Tensor, convert, getattr(self, name)) for name in names}
        return replace(self, blocks=self.blocks and self.blocks.map_tensors(convert), **converted)


def pack_images(
    documents: Sequence[Document], indices: Sequence[Indices], source_indices: Indices, *, is_split: bool
) -> PackImages | None:
    """Returns the images that this rank needs for a pack, or None if the documents have none.

    `indices` holds each document's pack index for every token. `source_indices` holds the index of each of this rank's
    tokens in the concatenated documents.
    """
    if not any(document.images for document in documents):
        return None
    is_own = np.zeros(sum(map(len, documents)), bool)
    is_own[source_indices] = True
    feature_of_token = np.full(len(is_own), -1)
    first_features: dict[int, int] = {}
    needed: list[DocumentImage] = []
    block_indices: list[Indices] = []
    block_keys: list[Indices] = []
    start = count = 0
    for document, own_indices in zip(documents, indices, strict=True):
        for image in (image for image in document.images if is_own[start + image.positions].any()):
            if image.key not in first_features:
                first_features[image.key] = count
                needed.append(image)
                count += len(image.positions)
            feature_of_token[start + image.positions] = first_features[image.key] + np.arange(len(image.positions))
            block_indices.append(own_indices[image.positions])
            block_keys.append(own_indices[: image.positions[-1] + 1])
        start += len(document)
    features = feature_of_token[source_indices]
    blocks = None
    if not is_split:
        blocks = Segments.of(list(map(len, block_indices)), list(map(len, block_keys)), np.concatenate(block_keys))
    with ThreadPoolExecutor(_DECODING_THREADS) as pool:
        inputs = list(pool.map(lambda image: image.load(), needed))
    return PackImages(
        inputs=inputs,
        feature_count=count,
        feature_indices=torch.from_numpy(features[features >= 0]),
        grid_positions=torch.from_numpy(
            np.concatenate(list(map(grid_positions, documents)), axis=1)[:, source_indices]
        ),
        block_indices=torch.from_numpy(np.concatenate([np.empty(0, np.int64), *block_indices])),
        blocks=blocks,
    )


def grid_positions(document: Document) -> Indices:
    """Returns M-RoPE position ids. Text counts up on all three axes, and an image's tokens share one time.

    The text after an image continues from the image's largest position.
    """
    positions = np.tile(np.arange(len(document)), (3, 1))
    for image in document.images:
        rows, columns = image.grid
        start = positions[0, image.positions[0]]
        positions[:, image.positions] = start + np.indices((1, rows, columns)).reshape(3, -1)
        positions[:, image.positions[-1] + 1 :] -= rows * columns - max(rows, columns)
    return positions
