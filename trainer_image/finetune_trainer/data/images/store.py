"""Stores the examples' images concatenated in one file, each as its original bytes or as a converted copy."""

import hashlib
import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

IMAGES_FILE = "images.bin"
INDEX_FILE = "images.npy"
PROCESSOR_FOLDER = "processor"
INDEX = np.dtype(
    [(name, "<i8") for name in ("sequence", "offset", "size", "rows", "columns", "values", "key")],
)
"""The index entry for one use of an image.

`sequence` is its sequence's offset among all tokens, and is the sort key.
"""


class EncodedImage(NamedTuple):
    content: Path | bytes
    pixel_hash: bytes
    grid: tuple[int, int]
    values: int

    @property
    def tokens(self) -> int:
        return self.grid[0] * self.grid[1]


class StoredImage(NamedTuple):
    key: int
    """A positive id that is equal for images with equal pixels."""
    grid: tuple[int, int]
    content: memoryview


class ImageWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._places: dict[bytes, tuple[int, int]] = {}
        self._entries: list[tuple[int, ...]] = []
        self._size = 0
        self.pixel_hashes = hashlib.sha256()

    def add(self, sequence: int, image: EncodedImage) -> None:
        """Records a use of the image. Images with equal pixels are stored only once."""
        if image.pixel_hash not in self._places:
            content = image.content.read_bytes() if isinstance(image.content, Path) else image.content
            with (self._folder / IMAGES_FILE).open("ab") as file:
                file.write(content)
            self._places[image.pixel_hash] = self._size, len(content)
            self._size += len(content)
        key = 1 + int.from_bytes(image.pixel_hash[:8]) // 4
        self._entries.append((sequence, *self._places[image.pixel_hash], *image.grid, image.values, key))
        self.pixel_hashes.update(image.pixel_hash)

    def finish(self) -> NDArray[np.void]:
        index = np.array(self._entries, INDEX)
        if len(index):
            np.save(self._folder / INDEX_FILE, index)
        return index


@dataclass(frozen=True)
class StoredImages:
    processor_dir: Path
    index: NDArray[np.void]
    sequences: NDArray[np.int64]
    content: memoryview

    @classmethod
    def open(cls, folder: Path) -> "StoredImages | None":
        if not (folder / INDEX_FILE).exists():
            return None
        index = np.load(folder / INDEX_FILE)
        with (folder / IMAGES_FILE).open("rb") as file:
            content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return cls(folder / PROCESSOR_FOLDER, index, index["sequence"].copy(), content)

    def of(self, sequence: int) -> list[StoredImage]:
        first, end = np.searchsorted(self.sequences, [sequence, sequence + 1])
        return [
            StoredImage(key, (rows, columns), self.content[offset : offset + size])
            for _, offset, size, rows, columns, _, key in self.index[first:end].tolist()
        ]
