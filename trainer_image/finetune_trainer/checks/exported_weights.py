"""The weights that stock transformers and PEFT load from an export, against the trainer's, bit for bit.

A comparison of outputs cannot tell a briefly trained model from its base in half precision, since rounding moves the
outputs more than training did. Checksums of the weights can. They are taken one tensor at a time on both sides, so
this works for a model of any size.
"""

import copy
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from finetune_trainer.base.comparison import CheckFailed, stock_code
from finetune_trainer.model.architecture import Architecture
from finetune_trainer.model.loading import one_tensor_at_a_time
from finetune_trainer.model.parameters import Slot, gathered
from finetune_trainer.model.stock import load_stock
from finetune_trainer.model.transforms.lora import ADAPTER
from finetune_trainer.model.transforms.quantizing import gathered_and_unpacked, nf4_slots
from finetune_trainer.output.export.layout import StoredDtypes
from finetune_trainer.output.export.merging import whole_factors
from finetune_trainer.output.export.rounding import add_and_round

Checksums = dict[str, int]
"""By the names that the tensors have in the loaded model."""

_FP32_INTEGERS = 2**24
"""A checksum stays below this, so that an fp32 tensor can hold it."""


def checksum(tensor: Tensor) -> int:
    """Sums the bits of each row's fp32 values, which is exact and fast on any device, and hashes the sums in order."""
    row_sums = torch.atleast_2d(tensor.detach()).float().view(torch.int32).sum(dim=-1, dtype=torch.int64)
    return zlib.crc32(row_sums.cpu().numpy().tobytes()) % _FP32_INTEGERS


def require_same(loaded: Checksums, trained: Checksums) -> None:
    if wrong := [name for name, expected in trained.items() if loaded.get(name) != expected]:
        others = f", and neither do {len(wrong) - 1:,} more" if len(wrong) > 1 else ""
        raise CheckFailed(f"its {wrong[0]} does not load with the trained values{others}")


def of_trained_adapter(model: Any) -> Checksums:
    """Collective."""
    return _of_adapter(model.get_base_model(), lambda slot: checksum(gathered(getattr(*slot))))


@torch.no_grad()
def of_trained_weights(model: Any, dtypes: StoredDtypes) -> Checksums:
    """Collective. Of each weight that training changed, in the type in which `dtypes` says that it is stored."""
    if isinstance(model, PeftModel):
        return {name: checksum(weight) for name, weight in _merged_weights(model.get_base_model(), dtypes)}
    trained = ((name, weight) for name, weight in model.named_parameters() if weight.requires_grad)
    return {name: checksum(gathered(weight).to(dtype)) for name, weight in trained if (dtype := dtypes[name])}


def of_exported_adapter(architecture: Architecture, directory: Path, vocabulary_size: int | None) -> Checksums:
    """PEFT puts the adapter on a base without values, which needs neither memory nor the base's files."""
    model_class = architecture.outer_class or architecture.model_class
    config = architecture.outer_config or architecture.config
    config = type(config).from_dict(copy.deepcopy(config.to_dict()), attn_implementation="eager")
    arrived: dict[Slot, int] = {}

    def note(module: nn.Module, name: str, value: nn.Parameter) -> None:
        if not value.is_meta:
            arrived[module, name] = checksum(value)

    with stock_code():
        with torch.device("meta"):
            model = model_class(config)
            language_model = model.thinker if architecture.outer_class else model
            if vocabulary_size:
                language_model.resize_token_embeddings(vocabulary_size, mean_resizing=False)
        with register_module_parameter_registration_hook(note):
            PeftModel.from_pretrained(model, str(directory), torch_device="cpu", low_cpu_mem_usage=True)
    return _of_adapter(language_model, lambda slot: arrived.get(slot, -1))


def of_exported_weights(
    architecture: Architecture, directory: Path, on_progress: Callable[[], None], *, trust_code: bool
) -> Checksums:
    with stock_code(), one_tensor_at_a_time(), _keeping_only_checksums(on_progress) as checksums:
        model = load_stock(
            architecture,
            directory,
            adapter=None,
            vocabulary_size=None,
            device=torch.device("cpu"),
            dtype=torch.float32,
            trust_code=trust_code,
            in_nf4=False,
        )
    return {name: checksums.get(weight, -1) for name, weight in model.named_parameters(remove_duplicate=False)}


@contextmanager
def _keeping_only_checksums(on_progress: Callable[[], None]) -> Iterator[dict[Tensor, int]]:
    """Replaces each parameter that the loader has read by one that takes no memory and holds its checksum.

    transformers compares two loaded tensors before it ties them, and their replacements are equal just when they are.
    """
    checksums: dict[Tensor, int] = {}

    def replace(_: nn.Module, __: str, value: nn.Parameter) -> nn.Parameter | None:
        if value in checksums or value.is_meta or not getattr(value, "_is_hf_initialized", False):
            return None
        on_progress()
        own = checksum(value)
        replacement = nn.Parameter(torch.tensor(float(own)).expand(value.shape))
        vars(replacement).update(vars(value))  # This carries over transformers' mark that it needs no initial value.
        checksums[replacement] = own
        return replacement

    with register_module_parameter_registration_hook(replace):  # type: ignore[arg-type]
        yield checksums


def _of_adapter(base: nn.Module, checksum_of: Callable[[Slot], int]) -> Checksums:
    checksums = {}
    for path, layer in base.named_modules():
        if isinstance(layer, LoraLayer) and ADAPTER in layer.lora_A:
            for name in ("lora_A", "lora_B"):
                checksums[f"{path}.{name}"] = checksum_of((getattr(layer, name)[ADAPTER], "weight"))
            checksums[f"{path}.scaling"] = checksum(torch.tensor(layer.scaling[ADAPTER]))
    return checksums


def _merged_weights(base: nn.Module, dtypes: StoredDtypes) -> Iterator[tuple[str, Tensor]]:
    """Collective. It finds the adapted weights by itself, so that it shares no mistake with the exporter's merge."""
    packed = set(nf4_slots(base).values())
    for path, layer in base.named_modules():
        if not isinstance(layer, LoraLayer | TrainableTokensLayer):
            continue
        slot = layer.get_base_layer(), getattr(layer, "parameter_name", "weight")
        name = f"{path.removesuffix('.token_adapter').replace('.base_layer', '')}.{slot[1]}"
        if (dtype := dtypes[name]) is None:
            continue
        weight = gathered_and_unpacked(slot) if slot in packed else gathered(getattr(*slot))
        if isinstance(layer, LoraLayer):
            yield name, add_and_round(weight, _update(layer), dtype)
        else:
            weight = weight.clone()
            weight[layer.token_indices[ADAPTER]] = gathered(layer.trainable_tokens_delta[ADAPTER]).to(weight)
            yield name, weight.to(dtype)


def _update(layer: Any) -> Any:
    with whole_factors(layer):
        if isinstance(layer, ParamWrapper):
            return layer.get_delta_weight(ADAPTER)
        update = layer.lora_B[ADAPTER].weight @ layer.lora_A[ADAPTER].weight * layer.scaling[ADAPTER]
    return update.T if layer.fan_in_fan_out else update
