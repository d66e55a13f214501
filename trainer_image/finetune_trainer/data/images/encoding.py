"""Reads a chat's images, and expands their placeholders into image tokens."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from finetune_trainer.data.chat.spans import Passage
from finetune_trainer.data.examples import Tokens
from finetune_trainer.data.images.appearance import appearance_of
from finetune_trainer.data.images.decoding import pixel_hash
from finetune_trainer.data.images.extraction import ImageSource
from finetune_trainer.data.images.files import ImageFolder
from finetune_trainer.data.images.processor import ImageTokens
from finetune_trainer.data.images.store import EncodedImage
from finetune_trainer.data.readers.rows import BadRow
from finetune_trainer.data.scan import FileReading


class RowImage(NamedTuple):
    encoded: EncodedImage
    text: str


@dataclass(frozen=True)
class ImageEncoder:
    tokens: ImageTokens
    folders: Mapping[tuple[str, str], ImageFolder]
    """The local image folder of each data file, keyed by the spec field that names the file and by the file's name."""
    scratch: Path
    """The folder for converted images until they are stored, so that a batch of rows does not hold them in memory."""

    def read(self, sources: Sequence[ImageSource], reading: FileReading) -> list[RowImage]:
        """Reads and decodes each image, so that a broken one is a bad row now and not a crash during training."""
        images, file = [], (reading.field, reading.file)
        for number, source in enumerate(sources, start=1):
            try:
                content = self.folders[file].file(source) if isinstance(source, str) else source
                image, is_converted = appearance_of(content if isinstance(content, bytes) else content.read_bytes())
                layout = self.tokens.layout(image.size)
            except (BadRow, PermissionError) as error:
                name = f"{source!r:.120}" if isinstance(source, str) else number
                raise BadRow(f"the image {name} {error if isinstance(error, BadRow) else 'may not be read'}") from error
            digest = pixel_hash(image)
            stored = self._converted_copy(image, digest) if is_converted else content
            images.append(RowImage(EncodedImage(stored, digest, layout.grid, layout.values), layout.text))
        return images

    def _converted_copy(self, image: Image.Image, digest: bytes) -> Path:
        file = self.scratch / f"{digest.hex()}.png"
        if not file.exists():
            image.info.clear()  # Any orientation or transparency tag has been applied already.
            partial = file.with_suffix(f".{os.getpid()}")  # Another worker may have met the same image.
            image.save(partial, "PNG", compress_level=1)
            partial.replace(file)
        return file

    def expanded(self, passage: Passage, images: Sequence[RowImage]) -> Passage:
        """Returns the passage with each image placeholder replaced by that image's tokens, and its spans shifted."""
        tokens = self.tokens
        pieces = passage.text.split(tokens.placeholder)
        if len(pieces) - 1 < passage.images:
            raise BadRow("the chat template leaves out an image; move it to a user's turn, or use the model's template")
        if len(pieces) - 1 > passage.images or any(tokens.feature_token in piece for piece in pieces):
            raise self._stray_token()
        texts = [image.text for image in images[: passage.images]]

        def shifted(place: int) -> int:
            before = texts[: passage.text.count(tokens.placeholder, 0, place)]
            return place + sum(len(text) - len(tokens.placeholder) for text in before)

        text = "".join(piece + text for piece, text in zip(pieces, [*texts, ""], strict=True))
        return Passage(text, [(shifted(start), shifted(end)) for start, end in passage.spans], passage.images)

    def truncation_point(
        self, ids: Tokens, images: Sequence[RowImage], max_length: int
    ) -> tuple[int, list[EncodedImage]]:
        """Returns the position at which to truncate a sequence without splitting an image, and the images before it."""
        places = np.flatnonzero(ids[:max_length] == self.tokens.feature_id)
        kept: list[EncodedImage] = []
        used = 0
        for image, _ in images:
            if used + image.tokens > len(places):
                return (int(places[used]) if used < len(places) else max_length), kept
            kept.append(image)
            used += image.tokens
        if used < len(places):
            raise self._stray_token()
        return max_length, kept

    def _stray_token(self) -> BadRow:
        token = self.tokens.placeholder
        return BadRow(f"its text holds an image token, such as {token}, without a matching image")
