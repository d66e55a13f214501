"""Reads weights that were saved with torch.save. They are loaded with `weights_only`, so no code in them runs."""

import json
import pickle
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from finetune_trainer.base.tensor_files import TensorHeader, file_order, file_start, tensor_bytes
from finetune_trainer.data.sources.model_files import WEIGHT_INDEX, WEIGHTS, damaged, unsupported


def pickled_shapes(files: Iterable[Path]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for file in files for name, tensor in load_pickle(file).items()}


def convert_pickles(files: Sequence[Path], folder: Path) -> None:
    """Writes each pickle as a safetensors file with the same tensors under the same names."""
    weight_map: dict[str, str] = {}
    total_size = 0
    for number, file in enumerate(files, start=1):
        tensors = load_pickle(file)
        headers = {name: TensorHeader.of(list(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
        target = WEIGHTS if len(files) == 1 else f"model-{number:05d}-of-{len(files):05d}.safetensors"
        with (folder / target).open("wb") as stream:
            stream.write(file_start(headers))
            for name in file_order(headers):
                stream.write(tensor_bytes(tensors[name]))
        weight_map |= dict.fromkeys(headers, target)
        total_size += sum(header.size for header in headers.values())
    if len(files) > 1:
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        (folder / WEIGHT_INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def load_pickle(file: Path) -> dict[str, Tensor]:
    try:
        # Files from before torch 1.6 are not zip archives, and cannot be memory-mapped.
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError as error:
        problem = f"{file.name} is not a pickle of weights only, and loading more could run code"
        raise unsupported(f"{problem}; copy it again, or save the model as safetensors") from error
    except (RuntimeError, EOFError) as error:
        raise damaged(file.name, "is truncated or damaged") from error
    if not isinstance(content, dict) or not all(isinstance(value, Tensor) for value in content.values()):
        raise unsupported(f"{file.name} is not a plain state dict; load the model and call save_pretrained")
    return content
