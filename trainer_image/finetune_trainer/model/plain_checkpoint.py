"""Presents a quantized checkpoint as an unquantized one, for transformers' loader and for the export."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from types import EllipsisType
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from upath import UPath

from finetune_trainer.base.tensor_files import DTYPES, TensorHeader
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_files import StoredTensor, read_range
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.data.sources.quantized_files import (
    Scheme,
    find_scheme,
    never_quantized,
    quantized_weights,
    unquantized_names,
)
from finetune_trainer.model.dequantizing import Parts, dequantize, plain_shape
from finetune_trainer.model.overrides import with_override

_PLAIN_DTYPES = {"float32": torch.float32, "float16": torch.float16}


class ComputedTensor(StoredTensor, ABC):
    """A tensor whose values are not the bytes in its file."""

    @abstractmethod
    def whole(self) -> Tensor: ...


@dataclass(frozen=True)
class DequantizedTensor(ComputedTensor):
    """A quantized weight with its dequantized dtype, shape and size. It is indexed like a safetensors slice."""

    scheme: Scheme
    parts: Parts
    """The stored tensors, memory-mapped from the files."""

    def get_shape(self) -> list[int]:
        return self.shape

    def __getitem__(self, index: EllipsisType | tuple[slice, ...]) -> Tensor:
        first, *others = (slice(None),) if isinstance(index, EllipsisType) else index
        return dequantize(self.scheme, self.parts, range(self.shape[0])[first], DTYPES[self.dtype])[:, *others]

    def whole(self) -> Tensor:
        return self[...]

    def as_type(self, dtype: torch.dtype) -> "DequantizedTensor":
        header = TensorHeader.of(self.shape, dtype)
        return replace(self, dtype=header.dtype, end=header.size)


def read_whole(tensor: StoredTensor) -> Tensor:
    if isinstance(tensor, ComputedTensor):
        return tensor.whole()
    content = bytearray(read_range(tensor.file, tensor.start, tensor.end))
    return torch.frombuffer(content, dtype=DTYPES[tensor.dtype]).reshape(tensor.shape)


def kept_unquantized(directory: Path) -> list[str]:
    """Returns the names of the folder's tensors that model.quantization leaves unquantized."""
    scheme = find_scheme(ModelConfig(UPath(directory)))
    return never_quantized(scheme, ModelFolder(UPath(directory), trust_code=False).tensors) if scheme else []


def plain_tensors(model: ModelFolder) -> dict[str, StoredTensor]:
    """Returns a local model's tensors. A quantized weight is presented in the config's dtype, or else in bf16."""
    config = ModelConfig(model.path)
    scheme, stored = find_scheme(config), model.tensors
    if scheme is None:
        return stored
    dtype = _PLAIN_DTYPES.get(config.values.get("dtype") or config.values.get("torch_dtype") or "", torch.bfloat16)
    files = _open_files(model)
    tensors = {name: stored[name] for name in unquantized_names(scheme, stored)}
    for name, names in quantized_weights(scheme, stored).items():
        parts = {part: files[stored[own].file].get_tensor(own) for part, own in names.items()}
        header = TensorHeader.of(plain_shape(scheme, parts), dtype)
        file = stored[min(names.values())].file
        tensors[name] = DequantizedTensor(file, header.dtype, header.shape, 0, header.size, scheme, parts)
    return tensors


def plain_slices(model: ModelFolder, dtype: torch.dtype | None) -> dict[str, Any]:
    """Returns tensors that are read only when they are indexed. Quantized weights come in `dtype`, if it is given."""
    files, slices = _open_files(model), {}
    for name, tensor in plain_tensors(model).items():
        if isinstance(tensor, DequantizedTensor):
            slices[name] = tensor.as_type(dtype) if dtype else tensor
        else:
            slices[name] = files[tensor.file].get_slice(name)
    return slices


def dequantizing(model_class: Any, directory: Path, dtype: torch.dtype | None) -> Any:
    """Returns a class like `model_class`, whose `from_pretrained` dequantizes the folder's weights as it reads them.

    transformers' own quantizers need a package or a GPU for some schemes, and none of them reads only a rank's shard.
    """
    model = ModelFolder(UPath(directory), trust_code=False)
    if find_scheme(ModelConfig(model.path)) is None:
        return model_class

    def load_plain_weights(empty_model: Any, _: None, *arguments: Any) -> Any:
        return model_class._load_pretrained_model(empty_model, plain_slices(model, dtype), *arguments)

    return with_override(model_class, "_load_pretrained_model", load_plain_weights)


def _open_files(model: ModelFolder) -> dict[UPath, Any]:
    return {model.path / name: safe_open((model.path / name).path, "pt") for name in model.weight_files}
