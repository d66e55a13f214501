"""Writes whole weights in the base's file layout, one tensor at a time, so that no rank holds the whole model."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

from torch import Tensor
from upath import UPath

from finetune_trainer.base.tensor_files import DTYPES, file_order, file_start, tensor_bytes
from finetune_trainer.data.sources.model_files import StoredTensor, read_range
from finetune_trainer.model.plain_checkpoint import ComputedTensor, DequantizedTensor
from finetune_trainer.output.export.folder import ExportFiles
from finetune_trainer.output.export.layout import Layout, TensorSource, converted_back
from finetune_trainer.output.export.settings import with_value
from finetune_trainer.output.files import open_durably

_CHUNK_BYTES = 64 * 2**20


def copy_base_tensors(layout: Layout, stored: Mapping[str, StoredTensor], file: UPath) -> dict[str, StoredTensor]:
    """Copies the tensors that the model does not hold into `file`, as the base may change or go before the export."""
    names = [name for tensors in layout.values() for name, tensor in tensors.items() if tensor.source is None]
    copies: dict[str, StoredTensor] = {}
    if not names:
        return copies
    with open_durably(file) as writer:
        for name in names:
            start = writer.tell()
            writer.writelines(_chunks(stored[name]))
            copies[name] = StoredTensor(file, stored[name].dtype, stored[name].shape, start, writer.tell())
    return copies


def write_weights(
    folder: ExportFiles | None,
    model: Any,
    layout: Layout,
    copies: Mapping[str, StoredTensor],
    gather: Callable[[str], Tensor],
) -> None:
    """Writes the weight files.

    Every rank calls this. `gather` returns a whole parameter, and only the rank that has a folder keeps it.
    """
    cache = _GatherCache(model, gather, keeps=folder is not None)
    for file, tensors in layout.items():
        headers = {name: tensor.header for name, tensor in tensors.items()}
        with folder.open(file) if folder else nullcontext() as writer:
            if writer:
                writer.write(file_start(headers))
            for name in file_order(headers):
                header, source = tensors[name]
                if source:
                    cache.gather(source)
                if writer and source:
                    writer.write(tensor_bytes(cache.tensor(source).to(DTYPES[header.dtype])))
                elif writer:
                    writer.writelines(_chunks(copies[name]))


def write_headers(folder: ExportFiles, layout: Layout) -> None:
    """Writes only the headers of the weight files, which give each tensor's dtype and shape."""
    for file, tensors in layout.items():
        folder.write(file, file_start({name: tensor.header for name, tensor in tensors.items()}))


def tuned_index(index: bytes, layout: Layout, stored: Mapping[str, StoredTensor]) -> bytes:
    """Returns the base's weight index, updated for the export's total size and tensor names."""
    size = sum(tensor.header.size for tensors in layout.values() for tensor in tensors.values())
    if any(isinstance(tensor, DequantizedTensor) for tensor in stored.values()):
        files = {name: file for file, tensors in layout.items() for name in tensors}
        return json.dumps({"metadata": {"total_size": size}, "weight_map": files}, indent=2, sort_keys=True).encode()
    has_size = "total_size" in (json.loads(index).get("metadata") or {})
    is_computed = any(isinstance(tensor, ComputedTensor) for tensor in stored.values())
    if has_size and (is_computed or size != sum(tensor.end - tensor.start for tensor in stored.values())):
        index = with_value(index, ["metadata", "total_size"], size)
    for file, tensors in layout.items():
        for name in sorted(tensors.keys() - stored.keys()):
            index = with_value(index, ["weight_map", name], file)
    return index


class _GatherCache:
    """Caches the gathered tensors of one origin, since a block's experts are all made from the same few parameters."""

    def __init__(self, model: Any, gather: Callable[[str], Tensor], *, keeps: bool) -> None:
        self._model = model
        self._gather = gather
        self._keeps = keeps
        self._parameters: tuple[str, ...] = ()
        self._held: dict[str, Tensor] = {}

    def gather(self, source: TensorSource) -> None:
        """Every rank calls this, because the parameters may be sharded."""
        if source.parameters == self._parameters:
            return
        self._parameters, self._held = source.parameters, {}
        for name in source.parameters:
            whole = self._gather(name)
            if self._keeps:
                self._held[name] = whole.cpu()
        if self._keeps and source.converted_name:
            self._held = converted_back(self._model, self._held)

    def tensor(self, source: TensorSource) -> Tensor:
        tensor = self._held[source.converted_name or source.parameters[0]]
        return tensor.mT if source.transposed else tensor


def _chunks(tensor: StoredTensor) -> Iterator[bytes]:
    if isinstance(tensor, ComputedTensor):
        yield bytes(tensor_bytes(tensor.whole()))
        return
    for start in range(tensor.start, tensor.end, _CHUNK_BYTES):
        yield read_range(tensor.file, start, min(tensor.end, start + _CHUNK_BYTES))
