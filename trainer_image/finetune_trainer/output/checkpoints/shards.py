"""Writes and reads a checkpoint's tensors. Each rank writes one safetensors file, and any layout can load them.

`torch.distributed.checkpoint` is not used, because its index and its shards are pickles. Its safetensors writer builds
a rank's whole file in memory, and its stager copies whole storages.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import IO, NamedTuple, TypeVar, cast

import torch
from pydantic import ValidationError
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from upath import UPath

from finetune_trainer.base.liveness import report_alive
from finetune_trainer.base.mesh import Axis
from finetune_trainer.base.tensor_files import DTYPE_NAMES, DTYPES, TensorHeader, file_order, file_start, tensor_bytes
from finetune_trainer.data.sources.model_files import StoredTensor, read_tensors
from finetune_trainer.output.checkpoints.catalog import malformed_checkpoint
from finetune_trainer.output.checkpoints.index import INDEX_NAME, Shard, ShardedTensor, ShardIndex, shard_file
from finetune_trainer.output.files import Digest, open_durably, write_durably
from finetune_trainer.output.migrations.checkpoint_format_1 import PickledShards
from finetune_trainer.output.tensors import local_shard

T = TypeVar("T")

_CHUNK_BYTES = 16 * 2**20
"""The chunk size for writing and reading large tensors, because an upload to S3 copies the buffer that it is given."""


class _LocalShard(NamedTuple):
    """The block of a tensor that one rank holds."""

    dtype: str
    global_shape: tuple[int, ...]
    offsets: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "_LocalShard":
        offsets = (0,) * tensor.ndim
        if isinstance(tensor, DTensor):
            _, offsets = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
        return cls(DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), tuple(offsets), tuple(local_shard(tensor).shape))


def write_shards(folder: UPath, tensors: dict[str, Tensor], peers: Axis) -> dict[str, Digest]:
    """Every rank calls this. It returns the files that this rank wrote."""
    held = peers.gather_on_rank_zero({name: _LocalShard.of(tensor) for name, tensor in tensors.items()})
    index, names_by_rank = _assign_writers(held)
    names = peers.compute_on_rank_zero(lambda: names_by_rank)[peers.rank]

    def write() -> dict[str, Digest]:
        file = shard_file(peers.rank)
        written = {file: _write_file(folder / file, {name: local_shard(tensors[name]) for name in names})}
        if peers.is_rank_zero:
            written[INDEX_NAME] = write_durably(folder / INDEX_NAME, index.model_dump_json().encode())
        return written

    return _raising_on_all_ranks(peers, write)


def _assign_writers(held_by_rank: list[dict[str, _LocalShard]]) -> tuple[ShardIndex, list[list[str]]]:
    """A block that several ranks hold is written once, by the one that has the least to write so far."""
    holders: dict[tuple[str, _LocalShard], list[int]] = defaultdict(list)
    for rank, held in enumerate(held_by_rank):
        for name, block in held.items():
            holders[name, block].append(rank)
    tensors: dict[str, ShardedTensor] = {}
    names_by_rank: list[list[str]] = [[] for _ in held_by_rank]
    loads = [0] * len(held_by_rank)
    for (name, block), ranks in holders.items():
        if name not in tensors:
            tensors[name] = ShardedTensor(dtype=block.dtype, shape=block.global_shape, shards=[])
        if size := math.prod(block.shape):
            writer = min(ranks, key=loads.__getitem__)
            loads[writer] += size
            names_by_rank[writer].append(name)
            tensors[name].shards.append(Shard(shard_file(writer), block.offsets, block.shape))
    return ShardIndex(tensors=tensors), names_by_rank


def _write_file(file: UPath, tensors: Mapping[str, Tensor]) -> Digest:
    headers = {name: TensorHeader.of(list(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
    with open_durably(file) as writer:
        writer.write(file_start(headers))
        for name in file_order(headers):
            content = tensor_bytes(tensors[name])
            for start in range(0, len(content), _CHUNK_BYTES):
                writer.write(content[start : start + _CHUNK_BYTES])
                report_alive()
    return writer.digest()


def _raising_on_all_ranks(peers: Axis, work: Callable[[], T]) -> T:
    """Runs `work`, and raises the lowest failing rank's error on every rank.

    This way the job reports the real error, and not a lost connection.
    """
    result, failure = None, None
    try:
        result = work()
    except Exception as error:
        failure = error
    for rank, first in enumerate(peers.all_gather(failure)):
        if first is not None:
            raise failure if failure and rank == peers.rank else first
    return cast(T, result)


class _SafetensorsShards:
    def __init__(self, folder: UPath) -> None:
        self._folder = folder
        self._headers: dict[str, dict[str, StoredTensor]] = {}
        try:
            self.index = ShardIndex.model_validate_json((folder / INDEX_NAME).read_bytes())
        except ValidationError as error:
            raise malformed_checkpoint(folder / INDEX_NAME, error) from error

    def position(self, name: str, shard: Shard) -> int:
        if shard.file not in self._headers:
            self._headers[shard.file] = read_tensors(self._folder / shard.file)
        stored = self._headers[shard.file].get(name)
        if stored is None or (stored.dtype, tuple(stored.shape)) != (self.index.tensors[name].dtype, shard.shape):
            raise malformed_checkpoint(self._folder / shard.file, f"{name} is not what {INDEX_NAME} says")
        return stored.start

    def read_rows(self, stream: IO[bytes], name: str, shard: Shard, rows: slice) -> Tensor:
        values = torch.empty(rows.stop - rows.start, *shard.shape[1:], dtype=DTYPES[self.index.tensors[name].dtype])
        stream.seek(self.position(name, shard) + rows.start * values[0].nbytes)
        content = tensor_bytes(values)
        for start in range(0, len(content), _CHUNK_BYTES):
            part = content[start : start + _CHUNK_BYTES]
            if stream.readinto(part) != len(part):  # type: ignore[attr-defined]
                raise malformed_checkpoint(self._folder / shard.file, f"it is truncated inside {name}")
            report_alive()
        return values


class _Overlap(NamedTuple):
    """The part of a stored shard that lies inside the block that is being filled."""

    name: str
    shard: Shard
    in_shard: tuple[slice, ...]
    target: Tensor


class StoredTensors:
    """The tensors of a checkpoint of any format, however they were sharded when they were written."""

    def __init__(self, folder: UPath) -> None:
        self._folder = folder
        self._shards = _SafetensorsShards(folder) if (folder / INDEX_NAME).exists() else PickledShards(folder)
        self.names = set(self._shards.index.tensors)

    def read(self, name: str) -> Tensor:
        """Reads a whole tensor, in a single process."""
        stored = self._shards.index.tensors[name]
        tensor = torch.empty(stored.shape, dtype=DTYPES[stored.dtype])
        self._fill({name: tensor})
        return tensor

    def shape(self, name: str) -> tuple[int, ...]:
        return self._shards.index.tensors[name].shape

    def load_into(self, tensors: Mapping[str, Tensor], peers: Axis) -> None:
        """Loads this rank's shard of each tensor, which must have the stored global shape. Every rank calls this."""
        _raising_on_all_ranks(peers, partial(self._fill, tensors))

    @torch.no_grad()
    def _fill(self, tensors: Mapping[str, Tensor]) -> None:
        by_file: dict[str, list[_Overlap]] = defaultdict(list)
        for name, tensor in tensors.items():
            for overlap in self._overlaps(name, tensor):
                by_file[overlap.shard.file].append(overlap)
        for file, overlaps in by_file.items():
            # Read in file order, so that one request to S3 serves many small tensors.
            overlaps.sort(key=lambda overlap: self._shards.position(overlap.name, overlap.shard))
            with (self._folder / file).open("rb") as stream:
                for name, shard, (rows, *columns), target in overlaps:
                    target.copy_(self._shards.read_rows(stream, name, shard, rows)[:, *columns])

    def _overlaps(self, name: str, tensor: Tensor) -> list[_Overlap]:
        """Returns the parts of the stored shards that overlap this rank's shard.

        A scalar is treated as having shape (1,).
        """
        held, local, overlaps = _LocalShard.of(tensor), torch.atleast_1d(local_shard(tensor)), []
        for shard in self._shards.index.tensors[name].shards:
            in_shard, in_local = [], []
            for stored_at, stored_size, at, size in zip(
                shard.offsets, shard.shape, held.offsets, held.shape, strict=True
            ):
                start, end = max(stored_at, at), min(stored_at + stored_size, at + size)
                in_shard.append(slice(start - stored_at, end - stored_at))
                in_local.append(slice(start - at, end - at))
            if all(part.start < part.stop for part in in_shard):
                overlaps.append(_Overlap(name, shard, tuple(in_shard) or (slice(0, 1),), local[tuple(in_local)]))
        if sum(overlap.target.numel() for overlap in overlaps) != local.numel():
            raise malformed_checkpoint(self._folder / INDEX_NAME, f"its shards do not add up to {name}")
        return overlaps
