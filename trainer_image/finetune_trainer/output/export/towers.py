"""Merges the starting adapter's changes into the towers' tensors, since the trained model holds no tower."""

from dataclasses import dataclass

import torch
from torch import Tensor

from finetune_trainer.base.tensor_files import DTYPES, TensorHeader
from finetune_trainer.data.sources.model_files import StoredTensor
from finetune_trainer.model.earlier_adapter import EarlierAdapter
from finetune_trainer.model.plain_checkpoint import ComputedTensor, read_whole
from finetune_trainer.model.tower_merging import merged_weight


@dataclass(frozen=True)
class MergedTensor(ComputedTensor):
    of_base: StoredTensor
    adapter: EarlierAdapter
    parameter: str

    def whole(self) -> Tensor:
        return merged_weight(self.adapter, self.parameter, read_whole(self.of_base), DTYPES[self.dtype])


def with_merged_towers(
    stored: dict[str, StoredTensor], adapter: EarlierAdapter | None, *, in_fp32: bool
) -> dict[str, StoredTensor]:
    if adapter is None:
        return stored
    merged = {}
    for name, parameter in adapter.tower_tensors(stored).items():
        tensor = stored[name]
        header = TensorHeader.of(tensor.shape, torch.float32 if in_fp32 else DTYPES[tensor.dtype])
        merged[name] = MergedTensor(tensor.file, header.dtype, header.shape, 0, header.size, tensor, adapter, parameter)
    return stored | merged
