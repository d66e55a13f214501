"""Whole weights as safetensors files, gathered a few blocks at a time so that no rank holds the model."""

import re
from collections.abc import Callable

import torch
from safetensors.torch import save
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from finetune_trainer.data.sources.model_files import BLOCK
from finetune_trainer.output.export.folder import ExportFolder

SHARD_BYTES = 2 * 10**9


def without_ties(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """One name for each tensor: the one from which transformers ties the others."""
    tied = getattr(model, "all_tied_weights_keys", None) or {}
    kept_names: dict[int, str] = {}
    for name in sorted(tensors, key=lambda name: name in tied):
        kept_names.setdefault(id(tensors[name]), name)
    ignored = model._keys_to_ignore_on_save or ()
    return {name: tensor for name, tensor in tensors.items() if kept_names[id(tensor)] == name and name not in ignored}


def write_weights(
    folder: ExportFolder | None,
    model: PreTrainedModel,
    tensors: dict[str, Tensor],
    dtype: torch.dtype,
    gather: Callable[[Tensor], Tensor],
) -> None:
    """Collective. Only the rank with a folder keeps what is gathered."""
    shards = _split(tensors, dtype)
    weight_map: dict[str, str] = {}
    total_size = 0
    for number, names in enumerate(shards, start=1):
        on_host = {}
        for name in names:
            whole = gather(tensors[name])
            if folder:
                on_host[name] = whole.to("cpu", _stored_dtype(model, name, tensors[name], dtype))
        if folder:
            # Some tensors have other names and shapes in the files than in the model, such as Mixtral's experts.
            stored = {name: tensor.contiguous() for name, tensor in revert_weight_conversion(model, on_host).items()}
            file = "model.safetensors" if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
            folder.write(file, save(stored, metadata={"format": "pt"}))
            weight_map |= dict.fromkeys(stored, file)
            total_size += sum(tensor.nbytes for tensor in stored.values())
    if folder and len(shards) > 1:
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        folder.write_json("model.safetensors.index.json", index)


def _split(tensors: dict[str, Tensor], dtype: torch.dtype) -> list[list[str]]:
    """A block stays in one file, because a conversion may need several of its tensors at once."""
    blocks: dict[str, list[str]] = {}
    for name in tensors:
        block = BLOCK.match(name)
        blocks.setdefault(block[0] if block else name.rpartition(".")[0], []).append(name)
    shards: list[list[str]] = []
    bytes_left = 0
    for names in blocks.values():
        size = sum(tensors[name].numel() for name in names) * dtype.itemsize
        if not shards or size > bytes_left:
            shards.append([])
            bytes_left = SHARD_BYTES
        shards[-1] += names
        bytes_left -= size
    return shards


def _stored_dtype(model: PreTrainedModel, name: str, tensor: Tensor, dtype: torch.dtype) -> torch.dtype:
    if not (isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point()):
        return tensor.dtype
    needs_fp32 = any(re.search(pattern.replace("*", ".*"), name) for pattern in model._get_dtype_plan(dtype))
    return torch.float32 if needs_fp32 else dtype
