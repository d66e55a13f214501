"""Unpacks the /models folder of an image from its layers.

No name from a layer is used as a path until all layers have been read and checked, and no symlink is ever created.
"""

import gzip
import hashlib
import io
import posixpath
import shutil
import sys
import tarfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from finetune_api.errors import JobError
from finetune_api.paths import is_confined
from finetune_api.reasons import Reason
from finetune_trainer.base.liveness import report_alive
from finetune_trainer.base.registry.manifests import MODELS_FOLDER, PLAIN_LAYER, Descriptor
from finetune_trainer.data.sources.model_files import (
    ADAPTER_WEIGHTS,
    MAX_COMPANION_BYTES,
    MAX_HEADER_BYTES,
    MODEL_FIELD,
    unsupported,
)

MAX_FILES = 4096
MAX_EXPANSION = 100
"""How many times its own size a layer may unpack to, beyond its first GiB. Weights hardly compress at all."""
_COMPRESSIONS = {
    PLAIN_LAYER: None,
    f"{PLAIN_LAYER}+gzip": "gzip",
    f"{PLAIN_LAYER}+zstd": "zstd",
    "application/vnd.docker.image.rootfs.diff.tar": None,
    "application/vnd.docker.image.rootfs.diff.tar.gzip": "gzip",
}
_WHITEOUT = ".wh."
_OPAQUE = ".wh..wh..opq"
_MAX_LINKS = 40
_COPIED_BYTES = 2**20
_REBUILD = f"build the image with plain files under /{MODELS_FOLDER}"


@dataclass(frozen=True)
class Link:
    target: str
    is_hard: bool


Files = dict[str, Path | Link]
"""The content of each file, or where it links to, by its path in the image."""


@dataclass
class Layer:
    files: Files = field(default_factory=dict)
    removed: list[str] = field(default_factory=list)
    """The files and folders that its whiteouts delete from the layers below."""
    folders: set[str] = field(default_factory=set)


class _CheckedStream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes], descriptor: Descriptor) -> None:
        self._chunks = chunks
        self._descriptor = descriptor
        self._hash = hashlib.sha256()
        self._size = 0
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(self._next_chunk())
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size

    def verify(self) -> None:
        while self._next_chunk():
            pass
        if f"sha256:{self._hash.hexdigest()}" != self._descriptor.digest:
            raise self._damaged()

    def _next_chunk(self) -> bytes:
        chunk = next(self._chunks, b"")
        self._hash.update(chunk)
        self._size += len(chunk)
        if self._size > self._descriptor.size:
            raise self._damaged()
        report_alive()
        return chunk

    def _damaged(self) -> JobError:
        message = f"the layer {self._descriptor.digest} does not match its digest; push the image again"
        return JobError(Reason.MODEL_NOT_FOUND, message, MODEL_FIELD)


def is_compressed(descriptor: Descriptor) -> bool:
    """Refuses a layer that is not a tar archive."""
    if descriptor.media_type not in _COMPRESSIONS:
        raise unsupported(f"it is an artifact with a layer of the type {descriptor.media_type!r:.100}; {_REBUILD}")
    return _COMPRESSIONS[descriptor.media_type] is not None


def read_layer(chunks: Iterator[bytes], descriptor: Descriptor, scratch: Path, *, weights: bool) -> Layer:
    """Writes the layer's files into `scratch` under numbers.

    Without `weights`, a whole model's safetensors files keep only their header, and other large files are left empty.
    If such a file is alone in an uncompressed layer, the rest of that is not downloaded, and its digest is not checked.
    """
    stream, layer, unpacked = _CheckedStream(chunks, descriptor), Layer(), 0
    content, damage = _decompressed(io.BufferedReader(stream), descriptor)
    try:
        with tarfile.open(fileobj=content, mode="r|", bufsize=2**16) as archive:
            for entry in archive:
                name = _note_entry(entry, layer)
                if name is None:
                    continue
                unpacked += entry.size
                if unpacked > 2**30 + MAX_EXPANSION * descriptor.size:
                    raise unsupported(f"a layer unpacks to more than {MAX_EXPANSION} times its size; {_REBUILD}")
                source = archive.extractfile(entry)
                assert source is not None
                layer.files[name] = file = scratch / str(entry.offset)
                if weights or _is_needed_to_plan(name, entry.size):
                    with file.open("wb") as target:
                        shutil.copyfileobj(source, target, _COPIED_BYTES)
                    continue
                length = source.read(8 if name.endswith(".safetensors") else 0)
                file.write_bytes(length + source.read(min(int.from_bytes(length, "little"), MAX_HEADER_BYTES)))
                if len(layer.files) == 1 and _ends_the_layer(entry, descriptor):
                    return layer
    except damage as error:
        stream.verify()
        raise unsupported(f"the layer {descriptor.digest} is not a tar archive; {_REBUILD}") from error
    stream.verify()
    return layer


def apply_layer(below: Files, layer: Layer) -> Files:
    """Returns the files that are visible once the layer lies on top of `below`."""
    replaced = {*layer.removed, *layer.files}
    folders = layer.folders | {folder for name in layer.files for folder in _parents(name)}
    files = {
        name: content
        for name, content in below.items()
        if name not in folders and replaced.isdisjoint((name, *_parents(name)))
    }
    files |= layer.files
    # A hard link keeps the content that its target has now, whatever a later layer does to the target.
    files |= {
        name: _content_of(name, files) for name, own in layer.files.items() if isinstance(own, Link) and own.is_hard
    }
    if clash := next((name for name in layer.files if name in folders), None):
        raise unsupported(f"{clash!r:.200} is both a file and a folder; {_REBUILD}")
    _refuse_too_many(len(files))
    return files


def place_files(files: Files, folder: Path) -> None:
    """Moves the model's files into `folder`. Hidden ones are left out, as a cache entry keeps its own marker there."""
    placed: dict[Path, Path] = {}
    for name in files:
        if "/." in name:
            continue
        content, target = _content_of(name, files), folder / name.removeprefix(f"{MODELS_FOLDER}/")
        target.parent.mkdir(parents=True, exist_ok=True)
        if content in placed:
            shutil.copyfile(placed[content], target)
        else:
            placed[content] = content.rename(target)
    if not placed:
        message = f"the image has no files under /{MODELS_FOLDER}; {_REBUILD}"
        raise JobError(Reason.MODEL_NOT_FOUND, message, MODEL_FIELD)


def _note_entry(entry: tarfile.TarInfo, layer: Layer) -> str | None:
    """Adds a link or a whiteout to the layer. For a file of the model, it returns the path instead."""
    name = _in_image(entry.name)
    if name and (".." in entry.name.split("/") or (_is_in_models(name) and not is_confined(name))):
        raise unsupported(f"a layer holds {entry.name!r:.200}, which is not a path inside the image; {_REBUILD}")
    _refuse_too_many(len(layer.files) + len(layer.removed) + len(layer.folders))
    folder, base = posixpath.split(name)
    if base.startswith(_WHITEOUT):
        removed = folder if base == _OPAQUE else posixpath.join(folder, base.removeprefix(_WHITEOUT))
        if not removed or _is_in_models(removed):
            layer.removed.append(removed or MODELS_FOLDER)
    elif not _is_in_models(name):
        pass
    elif entry.isdir():
        layer.folders.add(name)
    elif name == MODELS_FOLDER or not (entry.isfile() or entry.issym() or entry.islnk()):
        raise unsupported(f"/{name!s:.200} in the image is a link or a special file; {_REBUILD}")
    elif entry.isfile():
        return name
    else:
        target = entry.linkname if entry.islnk() else posixpath.join(folder, entry.linkname)
        layer.files[name] = Link(_in_image(target), entry.islnk())
    return None


def _is_needed_to_plan(name: str, size: int) -> bool:
    """Pickled weights are needed whole, because they have no header."""
    if name.endswith(".safetensors"):
        return posixpath.basename(name) == ADAPTER_WEIGHTS
    return name.endswith(".bin") or size <= MAX_COMPANION_BYTES


def _content_of(name: str, files: Files) -> Path:
    content: Path | Link | None = files[name]
    for _ in range(_MAX_LINKS):
        if isinstance(content, Link):
            content = files.get(content.target)
    if not isinstance(content, Path):
        raise unsupported(f"{name!r:.200} in the image is a link to something other than a file beside it; {_REBUILD}")
    return content


def _decompressed(stream: IO[bytes], descriptor: Descriptor) -> tuple[Any, tuple[type[Exception], ...]]:
    """Returns the stream of the tar archive, and the errors that it raises for damaged content."""
    kind, damage = _COMPRESSIONS[descriptor.media_type], (tarfile.TarError, EOFError)
    if kind == "gzip":
        return gzip.GzipFile(fileobj=stream), (*damage, gzip.BadGzipFile, zlib.error)
    if kind == "zstd":
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
        return zstd.ZstdFile(stream), (*damage, zstd.ZstdError)
    return stream, damage


def _ends_the_layer(entry: tarfile.TarInfo, descriptor: Descriptor) -> bool:
    """Returns whether there is no room for another entry between this one and the two blocks that end an archive."""
    rest = descriptor.size - entry.offset_data - entry.size
    return not is_compressed(descriptor) and 0 <= rest < 3 * tarfile.BLOCKSIZE


def _refuse_too_many(count: int) -> None:
    if count > MAX_FILES:
        raise unsupported(f"the image has more than {MAX_FILES:,} files under /{MODELS_FOLDER}; leave only the model")


def _in_image(name: str) -> str:
    return posixpath.normpath(f"/{name}").lstrip("/")


def _is_in_models(name: str) -> bool:
    return name.partition("/")[0] == MODELS_FOLDER


def _parents(name: str) -> list[str]:
    return [name[:index] for index, character in enumerate(name) if character == "/"]
