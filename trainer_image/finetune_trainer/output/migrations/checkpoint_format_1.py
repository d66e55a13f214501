"""Reads checkpoints of format 1, which torch.distributed.checkpoint wrote as pickles.

A pickle can name any function and have it called. So each name that torch wrote is mapped to a class that only holds
values, and any other name is refused.
"""

import io
import pickle
from collections.abc import Collection
from typing import IO, Any

import torch
from torch import Tensor
from upath import UPath

from finetune_trainer.base.tensor_files import DTYPE_NAMES
from finetune_trainer.model.towers import without_wrapper
from finetune_trainer.output.checkpoints.catalog import malformed_checkpoint
from finetune_trainer.output.checkpoints.index import Shard, ShardIndex

_METADATA = ".metadata"
_MALFORMED = (EOFError, AttributeError, LookupError, TypeError, ValueError, RuntimeError)


def as_stored(name: str, stored_names: Collection[str]) -> str:
    """Returns the name under which the checkpoint holds a tensor.

    The language model of some multimodal classes, such as Qwen3.5's, used to be trained without its wrapper.
    """
    former = without_wrapper(name)
    return former if name not in stored_names and former in stored_names else name


def without_tower_tensors(stored_names: set[str], tower_paths: list[str]) -> set[str]:
    """Leaves out the towers and their adapters, which used to be stored although training never changed them."""
    prefixes = tuple(f"{path}." for path in tower_paths)
    return {name for name in stored_names if not name.partition("/")[2].startswith(prefixes)}


class _Values:
    """Stands in for one of torch's classes, and keeps the state that the pickle gives it."""

    def __init__(self, *_: object) -> None:
        self.state: Any = None

    def __setstate__(self, state: object) -> None:
        self.state = state


_METADATA_CLASSES = (
    "Metadata",
    "MetadataIndex",
    "StorageMeta",
    "TensorStorageMetadata",
    "TensorProperties",
    "ChunkStorageMetadata",
    "_MEM_FORMAT_ENCODING",
)
_ALLOWED: dict[str, object] = {
    **{f"torch.distributed.checkpoint.metadata.{name}": _Values for name in _METADATA_CLASSES},
    **{str(dtype): name for dtype, name in DTYPE_NAMES.items()},
    "torch.distributed.checkpoint.filesystem._StorageInfo": _Values,
    "torch.serialization._get_layout": _Values,
    "torch.Size": tuple,
    "pathlib.PosixPath": _Values,
    "pathlib._local.PosixPath": _Values,  # Its module in Python 3.13.
    "builtins.getattr": _Values,  # Early versions of Python 3.11, such as Debian's, pickle an enum's member with it.
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (full_name := f"{module}.{name}") not in _ALLOWED:
            raise pickle.UnpicklingError(f"its pickle names {full_name!r}, and loading that could run code")
        return _ALLOWED[full_name]


class PickledShards:
    """Reads a `.metadata` file and one `.distcp` file per rank, in which each shard is a `torch.save` archive."""

    def __init__(self, folder: UPath) -> None:
        self._folder = folder
        self._ranges: dict[tuple[str, tuple[int, ...]], tuple[int, int]] = {}
        content = (folder / _METADATA).read_bytes()
        try:
            self.index = self._read_index(_Unpickler(io.BytesIO(content)).load().state)
        except (pickle.UnpicklingError, *_MALFORMED) as error:
            raise malformed_checkpoint(folder / _METADATA, error) from error

    def position(self, name: str, shard: Shard) -> int:
        return self._ranges[name, shard.offsets][0]

    def read_rows(self, stream: IO[bytes], name: str, shard: Shard, rows: slice) -> Tensor:
        start, length = self._ranges[name, shard.offsets]
        stream.seek(start)
        content, file = io.BytesIO(stream.read(length)), self._folder / shard.file
        try:
            tensor = torch.load(content, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise malformed_checkpoint(
                file, "its pickle holds more than a tensor, and loading it could run code"
            ) from error
        except _MALFORMED as error:
            raise malformed_checkpoint(file, f"{name} cannot be read") from error
        if not isinstance(tensor, Tensor) or tensor.shape != shard.shape:
            raise malformed_checkpoint(file, f"{name} is not what {_METADATA} says")
        return tensor[rows] if tensor.ndim else tensor[None]

    def _read_index(self, metadata: dict[str, Any]) -> ShardIndex:
        files = {}
        for key, stored in metadata["storage_data"].items():
            place = key.state["fqn"], key.state["offset"]
            files[place] = stored.state["relative_path"]
            self._ranges[place] = int(stored.state["offset"]), int(stored.state["length"])
        tensors = {}
        for name, tensor in metadata["state_dict_metadata"].items():
            blocks = [(chunk.state["offsets"], chunk.state["sizes"]) for chunk in tensor.state["chunks"]]
            shards = [(files[name, offsets], offsets, shape) for offsets, shape in blocks if all(shape)]
            dtype = tensor.state["properties"].state[0]
            tensors[name] = {"dtype": dtype, "shape": tensor.state["size"], "shards": shards}
        return ShardIndex.model_validate({"tensors": tensors})
