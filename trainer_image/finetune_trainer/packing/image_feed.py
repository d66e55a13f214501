"""Gives a document the images of its example, to be decoded when it is packed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from finetune_trainer.data.images.decoding import decode
from finetune_trainer.data.images.processor import ImageProcessor
from finetune_trainer.data.images.store import StoredImage
from finetune_trainer.packing.documents import Document, TowerInputs, place_images


class ImageFeed:
    def __init__(self, processor: ImageProcessor, feature_id: int, dtype: torch.dtype) -> None:
        self._processor = processor
        self._feature_id = feature_id
        self._dtype = dtype

    def attach(self, document: Document, images: Sequence[StoredImage]) -> Document:
        loaders = [(image.key, image.grid, partial(self._load, image.content)) for image in images]
        return replace(document, images=place_images(document.tokens, self._feature_id, loaders))

    def _load(self, content: memoryview) -> TowerInputs:
        inputs = self._processor.tower_inputs(decode(bytes(content)))
        return inputs | {"pixel_values": inputs["pixel_values"].to(self._dtype)}
