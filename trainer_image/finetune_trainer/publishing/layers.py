"""Turns a model's files into the layers of an image, without writing them to a disk.

A layer depends only on the names and contents of its files, so a file that two versions share is the same blob. Layers
are not compressed: weights hardly shrink, and the bytes would depend on the compressor's version.
"""

import hashlib
import math
import tarfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import PurePosixPath

from finetune_trainer.base.registry.manifests import MODELS_FOLDER, PLAIN_LAYER, Descriptor
from finetune_trainer.base.registry.repository import Blob
from finetune_trainer.publishing.result import ResultFile

MAX_LAYERS = 100
"""Container runtimes refuse an image of more than about 125 layers, and some room is left for a base image."""


def group_files(files: Sequence[ResultFile]) -> list[Sequence[ResultFile]]:
    """Gives each file a layer of its own, unless there are too many."""
    size = math.ceil(len(files) / MAX_LAYERS)
    return [files[start : start + size] for start in range(0, len(files), size)]


def layer_of(files: Sequence[ResultFile]) -> Blob:
    """Reads the files once, which gives the layer's digest and checks them against run.json."""
    digest, size = hashlib.sha256(), 0
    for chunk in _archive(files):
        digest.update(chunk)
        size += len(chunk)
    descriptor = Descriptor(media_type=PLAIN_LAYER, digest=f"sha256:{digest.hexdigest()}", size=size)
    return Blob(descriptor, partial(_archive, files))


def _archive(files: Sequence[ResultFile]) -> Iterator[bytes]:
    paths = [PurePosixPath(MODELS_FOLDER, file.name) for file in files]
    for folder in sorted({folder for path in paths for folder in path.parents[:-1]}):
        yield _header(folder, tarfile.DIRTYPE, 0o755, 0)
    for path, file in zip(paths, files, strict=True):
        yield _header(path, tarfile.REGTYPE, 0o644, file.digest.size)
        yield from file.chunks()
        yield bytes(-file.digest.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _header(path: PurePosixPath, kind: bytes, mode: int, size: int) -> bytes:
    """The owner and the time stay at tarfile's defaults, which are zero."""
    entry = tarfile.TarInfo(str(path))
    entry.type, entry.mode, entry.size = kind, mode, size
    return entry.tobuf(tarfile.PAX_FORMAT, "utf-8")
