"""A LoRA run's two exports: the adapter alone, and the base weights with the adapter folded in."""

import copy
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from peft import PeftModel, get_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from safetensors.torch import save
from torch import Tensor, nn

from finetune_trainer.output.export.folder import ExportFolder
from finetune_trainer.output.tensors import gathered, named_tensors, plain_class

_ADAPTER = "default"


def write_adapter(folder: ExportFolder | None, model: PeftModel, base_name: str, base_commit: str | None) -> None:
    """Collective."""
    # The default, "auto", asks the hub whether the vocabulary has changed.
    tensors = get_peft_model_state_dict(model, state_dict=named_tensors(model), save_embedding_layers=False)
    whole = {name: gathered(tensor).cpu().contiguous() for name, tensor in tensors.items()}
    if folder is None:
        return
    folder.write("adapter_model.safetensors", save(whole, metadata={"format": "pt"}))
    config = copy.deepcopy(model.peft_config[_ADAPTER])
    config.base_model_name_or_path = base_name
    config.revision = base_commit
    config.inference_mode = True
    base = plain_class(model.get_base_model())
    # Without a task type, AutoPeftModel finds the base model's class through this mapping.
    mapping = None if config.task_type else {"base_model_class": base.__name__, "parent_library": base.__module__}
    with tempfile.TemporaryDirectory() as scratch:
        config.save_pretrained(scratch, auto_mapping_dict=mapping)
        folder.copy_from(Path(scratch))


class Merger:
    """Does what PEFT's `merge_and_unload` does, for one gathered tensor at a time."""

    def __init__(self, model: PeftModel) -> None:
        self._base = model.get_base_model()
        self._layers: dict[int, list[nn.Module]] = defaultdict(list)
        for layer in self._base.modules():
            if isinstance(layer, LoraLayer | TrainableTokensLayer):
                weight = getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight"))
                self._layers[id(weight)].append(layer)

    def base_tensors(self) -> dict[str, Tensor]:
        """The base model's tensors, under the names that they had before PEFT wrapped their layers."""
        return {
            name.replace(".token_adapter.", ".").replace(".base_layer", ""): tensor
            for name, tensor in named_tensors(self._base).items()
            if f".{_ADAPTER}." not in f"{name}."
        }

    @torch.no_grad()
    def gather(self, tensor: Tensor) -> Tensor:
        """Collective."""
        whole = gathered(tensor)
        for layer in self._layers.get(id(tensor), ()):
            if isinstance(layer, LoraLayer):
                with _whole_weight(layer.lora_A[_ADAPTER]), _whole_weight(layer.lora_B[_ADAPTER]):
                    whole = whole.float() + layer.get_delta_weight(_ADAPTER)
            else:
                whole = _with_trained_rows(whole, layer)
        return whole


def _with_trained_rows(whole: Tensor, layer: TrainableTokensLayer) -> Tensor:
    rows = torch.tensor(layer.token_indices[_ADAPTER], device=whole.device)
    return whole.index_copy(0, rows, gathered(layer.trainable_tokens_delta[_ADAPTER]).to(whole))


@contextmanager
def _whole_weight(linear: nn.Linear) -> Iterator[None]:
    shard = linear.weight
    linear.weight = nn.Parameter(gathered(shard))
    try:
        yield
    finally:
        linear.weight = shard
