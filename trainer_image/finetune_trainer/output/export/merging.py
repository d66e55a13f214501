"""Merges a LoRA adapter into the base's weights."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn

from finetune_trainer.model.parameters import Slot, gathered
from finetune_trainer.model.rounding import add_and_round
from finetune_trainer.model.transforms.lora import ADAPTER
from finetune_trainer.model.transforms.quantizing import gathered_and_dequantized, part_names, quantized_slots
from finetune_trainer.output.export.layout import StoredDtypes
from finetune_trainer.output.tensors import named_tensors


class Merger:
    """Does what PEFT's `merge_and_unload` does, for one gathered tensor at a time."""

    def __init__(self, model: PeftModel, dtypes: StoredDtypes) -> None:
        """`dtypes` gives the type in which each weight will be stored. Only `gather` needs it."""
        self._base = model.get_base_model()
        self._quantized_slots = quantized_slots(self._base)
        self._placeholders = {slot: _empty_like(getattr(*slot)) for slot in self._quantized_slots.values()}
        """A meta parameter for each quantized weight, because that is not a parameter itself."""
        self._slot_by_placeholder = {id(empty): slot for slot, empty in self._placeholders.items()}
        self._layers: dict[int, list[nn.Module]] = defaultdict(list)
        for layer in self._base.modules():
            if isinstance(layer, LoraLayer | TrainableTokensLayer):
                weight = self._weight((layer.get_base_layer(), getattr(layer, "parameter_name", "weight")))
                self._layers[id(weight)].append(layer)
        self._dtypes = {id(tensor): dtypes.get(name) or torch.float32 for name, tensor in self.base_tensors().items()}

    def base_tensors(self) -> dict[str, Tensor]:
        """Returns the base model's tensors, under the names that they had before PEFT wrapped their layers."""
        tensors = named_tensors(self._base)
        for name, slot in self._quantized_slots.items():
            tensors[name] = self._weight(slot)
            for part in part_names(name):
                del tensors[part]
        return {
            name.replace(".token_adapter.", ".").replace(".base_layer", ""): tensor
            for name, tensor in tensors.items()
            if f".{ADAPTER}." not in f"{name}."
        }

    def changes(self, tensor: Tensor) -> bool:
        is_trained_whole = tensor.requires_grad  # A sequence head is, and so are those of lora.trainModules.
        return is_trained_whole or id(tensor) in self._layers or id(tensor) in self._slot_by_placeholder

    def _weight(self, slot: Slot) -> Tensor:
        return self._placeholders[slot] if slot in self._placeholders else getattr(*slot)

    @torch.no_grad()
    def gather(self, tensor: Tensor) -> Tensor:
        """Returns the whole tensor with the adapter's update added. Every rank calls this."""
        slot = self._slot_by_placeholder.get(id(tensor))
        whole = gathered_and_dequantized(slot) if slot else gathered(tensor)
        for layer in self._layers.get(id(tensor), ()):
            if isinstance(layer, LoraLayer):
                with gathered_factors(layer):
                    whole = add_and_round(whole, layer.get_delta_weight(ADAPTER), self._dtypes[id(tensor)])
            else:
                whole = _with_trained_rows(whole, layer)
        return whole


def _empty_like(weight: Tensor) -> nn.Parameter:
    return nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype, device="meta"), requires_grad=False)


def _with_trained_rows(whole: Tensor, layer: TrainableTokensLayer) -> Tensor:
    rows = torch.tensor(layer.token_indices[ADAPTER], device=whole.device)
    return whole.index_copy(0, rows, gathered(layer.trainable_tokens_delta[ADAPTER]).to(whole))


@contextmanager
def gathered_factors(layer: LoraLayer) -> Iterator[None]:
    """Replaces the layer's sharded LoRA factors with all-gathered ones inside the block. Every rank enters this."""
    shards = {factor[ADAPTER]: factor[ADAPTER].weight for factor in (layer.lora_A, layer.lora_B)}
    for linear, shard in shards.items():
        linear.weight = nn.Parameter(gathered(shard))
    try:
        yield
    finally:
        for linear, shard in shards.items():
            linear.weight = shard
