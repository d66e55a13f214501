"""Compares exact checksums of the trainer's weights with those that stock transformers and PEFT load from an export.

In half precision, outputs cannot distinguish a briefly trained model from its base, since rounding moves them more than
training did. Checksums of the weights can. Both sides are summed one tensor at a time, so this works for a model of any
size.
"""

import copy
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import Embedding, LoraLayer, ParamWrapper
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from finetune_trainer.base.comparison import CheckFailed, stock_code
from finetune_trainer.model.architecture import Architecture
from finetune_trainer.model.earlier_adapter import EarlierAdapter
from finetune_trainer.model.loading import one_tensor_at_a_time
from finetune_trainer.model.lora_targets import tower_updates
from finetune_trainer.model.parameters import Slot, gathered, named_slots
from finetune_trainer.model.rounding import add_and_round
from finetune_trainer.model.stock import load_stock
from finetune_trainer.model.transforms.lora import ADAPTER
from finetune_trainer.model.transforms.quantizing import gathered_and_dequantized, quantized_slots
from finetune_trainer.model.whole_modules import whole_slots
from finetune_trainer.output.export.layout import StoredDtypes
from finetune_trainer.output.export.merging import gathered_factors
from finetune_trainer.output.export.token_rows import token_tables

Checksums = dict[str, int]
"""Checksums, keyed by each tensor's name in the loaded model."""

_FP32_INTEGERS = 2**24
"""The upper bound on a checksum, chosen so that an fp32 tensor can hold one exactly."""
_CHUNK = 2**22
"""The number of values that are summed at once, which bounds the memory that a checksum takes."""


def checksum(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    """Returns a checksum of the values' bits after rounding to `dtype`.

    Integer sums are exact, so every device gives the same result. Each value is weighted by its index, so that
    reordering the values changes the checksum.
    """
    chunks = tensor.detach().reshape(-1).split(_CHUNK)
    multipliers = torch.arange(1, 2 * len(chunks[0]) + 1, 2, device=tensor.device)
    sums = [(chunk.to(dtype).float().view(torch.int32) * multipliers[: len(chunk)]).sum() for chunk in chunks]
    return zlib.crc32(torch.stack(sums).cpu().numpy().tobytes()) % _FP32_INTEGERS


def require_same(loaded: Checksums, trained: Checksums) -> None:
    if wrong := [name for name, expected in trained.items() if loaded.get(name) != expected]:
        others = f", and neither do {len(wrong) - 1:,} more" if len(wrong) > 1 else ""
        raise CheckFailed(f"its {wrong[0]} does not load with the trained values{others}")


def trained_adapter_checksums(model: Any, architecture: Architecture, earlier: EarlierAdapter | None) -> Checksums:
    """Collective. Returns the checksums of the trained adapter's tensors, in the form that the export gives them."""
    base, config = model.get_base_model(), model.peft_config[ADAPTER]
    checksums = _adapter_checksums(base, lambda slot: gathered(getattr(*slot)))
    checksums |= {name: checksum(gathered(getattr(*slot))) for name, slot in whole_slots(base).items()}
    scaling = config.lora_alpha / config.r
    for path, update in (tower_updates(earlier) if earlier else {}).items():
        checksums |= {f"{path}.lora_A": checksum(update.down), f"{path}.lora_B": checksum(update.up)}
    for path, layer, form in token_tables(base, architecture):
        tokens, order = torch.tensor(layer.token_indices[ADAPTER]).sort()
        table = gathered(layer.get_base_layer().weight)
        trained = gathered(layer.trainable_tokens_delta[ADAPTER]).float().cpu()[order]
        if form == "lora":
            checksums |= _token_row_checksums(path, tokens, (trained - table[tokens].float().cpu()) / scaling, scaling)
        elif form == "rows":
            checksums |= _token_row_checksums(path, tokens, trained, scaling=0)
        else:
            checksums[f"{path}.weight"] = checksum(table.float().cpu().index_copy(0, tokens, trained))
    return checksums


@torch.no_grad()
def trained_weight_checksums(model: Any, dtypes: StoredDtypes) -> Checksums:
    """Collective. Returns the checksum of each weight that training changed, in its stored dtype from `dtypes`."""
    if isinstance(model, PeftModel):
        return {name: checksum(weight) for name, weight in _merged_weights(model.get_base_model(), dtypes)}
    trained = ((name, weight) for name, weight in model.named_parameters() if weight.requires_grad)
    return {name: checksum(gathered(weight), dtype) for name, weight in trained if (dtype := dtypes[name])}


def empty_stock_base(architecture: Architecture) -> Any:
    model_class = architecture.outer_class or architecture.model_class
    config = architecture.outer_config or architecture.config
    config = type(config).from_dict(copy.deepcopy(config.to_dict()), attn_implementation="eager")
    with stock_code(), torch.device("meta"):
        return model_class(config)


def exported_adapter_checksums(architecture: Architecture, directory: Path, vocabulary_size: int | None) -> Checksums:
    """Returns the checksums of an exported adapter as PEFT loads it.

    The base is built on the meta device, so it needs neither memory nor its weight files.
    """
    model = empty_stock_base(architecture)
    language_model = model.thinker if architecture.outer_class else model
    loaded: dict[Slot, Tensor] = {}

    def record(module: nn.Module, name: str, value: nn.Parameter) -> None:
        if not value.is_meta:
            loaded[module, name] = value.data

    with stock_code():
        if vocabulary_size:
            with torch.device("meta"):
                language_model.resize_token_embeddings(vocabulary_size, mean_resizing=False)
        with register_module_parameter_registration_hook(record):
            PeftModel.from_pretrained(model, str(directory), torch_device="cpu", low_cpu_mem_usage=True)
    checksums = _adapter_checksums(language_model, loaded.get)
    head = language_model.get_output_embeddings()
    for path, layer in language_model.named_modules():
        if isinstance(layer, TrainableTokensLayer):
            tokens, order = torch.tensor(layer.token_indices[ADAPTER]).sort()
            if (rows := loaded.get((layer.trainable_tokens_delta, ADAPTER))) is not None:
                checksums |= _token_row_checksums(path.removesuffix(".token_adapter"), tokens, rows[order], scaling=0)
        if isinstance(layer, ModulesToSaveWrapper):
            whole = named_slots(layer.modules_to_save[ADAPTER])
            checksums |= {f"{path}.{name}": checksum(loaded[slot]) for name, slot in whole.items() if slot in loaded}
        # Embedding rows that are stored as LoRA have two factors: a one-hot selector, and the rows' changes.
        if isinstance(layer, Embedding):
            factors = loaded.get((layer.lora_embedding_A, ADAPTER)), loaded.get((layer.lora_embedding_B, ADAPTER))
            selector, changes = (None if factor is None else factor.T for factor in factors)
        elif isinstance(layer, LoraLayer) and layer is head:
            selector, changes = (loaded.get((factor[ADAPTER], "weight")) for factor in (layer.lora_B, layer.lora_A))
        else:
            continue
        if selector is not None and changes is not None:
            tokens = selector.any(dim=1).nonzero().flatten()
            checksums |= _token_row_checksums(path, tokens, selector[tokens] @ changes, layer.scaling[ADAPTER])
    return checksums


def exported_weight_checksums(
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
            quantization=None,
        )
    return {name: checksums.get(weight, -1) for name, weight in model.named_parameters(remove_duplicate=False)}


@contextmanager
def _keeping_only_checksums(on_progress: Callable[[], None]) -> Iterator[dict[Tensor, int]]:
    """Replaces each loaded parameter with a broadcast scalar that holds its checksum and takes no memory.

    transformers compares two loaded tensors before it ties them. Their replacements are equal exactly when the
    originals are, so tying still works.
    """
    checksums: dict[Tensor, int] = {}

    def replace(_: nn.Module, __: str, value: nn.Parameter) -> nn.Parameter | None:
        if value in checksums or value.is_meta or not getattr(value, "_is_hf_initialized", False):
            return None
        on_progress()
        own = checksum(value)
        replacement = nn.Parameter(torch.tensor(float(own)).expand(value.shape))
        # Copy the flag with which transformers marks a parameter as already initialized.
        vars(replacement).update(vars(value))
        checksums[replacement] = own
        return replacement

    with register_module_parameter_registration_hook(replace):  # type: ignore[arg-type]
        yield checksums


def _adapter_checksums(base: nn.Module, value_of: Callable[[Slot], Tensor | None]) -> Checksums:
    checksums = {}
    for path, layer in base.named_modules():
        if isinstance(layer, LoraLayer) and ADAPTER in layer.lora_A:
            for name in ("lora_A", "lora_B"):
                if (value := value_of((getattr(layer, name)[ADAPTER], "weight"))) is not None:
                    checksums[f"{path}.{name}"] = checksum(value)
            checksums[f"{path}.scaling"] = checksum(torch.tensor(layer.scaling[ADAPTER]))
    return checksums


def _token_row_checksums(path: str, tokens: Tensor, changes: Tensor, scaling: float) -> Checksums:
    """Returns the checksum of trained embedding rows. `scaling` is 0 for rows that replace the base's.

    Adding 0.0 turns a negative zero into a positive one, as a matmul does.
    """
    return {f"{path} (token rows)": checksum(torch.cat([tokens, changes.flatten() + 0.0, torch.tensor([scaling])]))}


def _merged_weights(base: nn.Module, dtypes: StoredDtypes) -> Iterator[tuple[str, Tensor]]:
    """Collective. Yields each adapted weight with its update merged in, and those that are trained in full.

    This does not reuse the exporter's merge, so that the check catches a weight which the exporter skips.
    """
    for name, slot in whole_slots(base).items():
        if dtype := dtypes[name]:
            yield name, gathered(getattr(*slot)).to(dtype)
    quantized = set(quantized_slots(base).values())
    for path, layer in base.named_modules():
        if not isinstance(layer, LoraLayer | TrainableTokensLayer):
            continue
        slot = layer.get_base_layer(), getattr(layer, "parameter_name", "weight")
        name = f"{path.removesuffix('.token_adapter').replace('.base_layer', '')}.{slot[1]}"
        if (dtype := dtypes[name]) is None:
            continue
        weight = gathered_and_dequantized(slot) if slot in quantized else gathered(getattr(*slot))
        if isinstance(layer, LoraLayer):
            yield name, add_and_round(weight, _update(layer), dtype)
        else:
            weight = weight.clone()
            weight[layer.token_indices[ADAPTER]] = gathered(layer.trainable_tokens_delta[ADAPTER]).to(weight)
            yield name, weight.to(dtype)


def _update(layer: Any) -> Any:
    with gathered_factors(layer):
        if isinstance(layer, ParamWrapper):
            return layer.get_delta_weight(ADAPTER)
        update = layer.lora_B[ADAPTER].weight @ layer.lora_A[ADAPTER].weight * layer.scaling[ADAPTER]
    return update.T if layer.fan_in_fan_out else update
