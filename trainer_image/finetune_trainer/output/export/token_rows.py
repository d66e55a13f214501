"""How an adapter stores the rows of the embedding and the head that LoRA has trained.

Each form must give the trained model in stock PEFT, both before and after `merge_and_unload`.
"""

from collections.abc import Iterator
from typing import Any, Literal

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn

from finetune_trainer.model.architecture import Architecture
from finetune_trainer.model.parameters import gathered
from finetune_trainer.model.ties import states_tie, was_untied
from finetune_trainer.model.transforms.lora import ADAPTER

Form = Literal["lora", "rows", "whole"]
"""An update of LoRA's own kind, PEFT's `trainable_token_indices`, or PEFT's `modules_to_save`."""

ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"


def token_tables(base: Any, architecture: Architecture) -> Iterator[tuple[str, Any, Form]]:
    """The path, PEFT's layer and the form of each table that the adapter stores.

    LoRA's form is the only one that vLLM reads. But PEFT would merge it twice into a tied weight, once for each of the
    two layers. And when a base whose config wrongly says tied is resized, transformers overwrites its head.
    """
    layers = {path: layer for path, layer in base.named_modules() if isinstance(layer, TrainableTokensLayer)}
    is_tied = any(layer.tied_adapter for layer in layers.values())
    sizes = {config.get_text_config().vocab_size for config in (base.config, architecture.config)} if layers else set()
    loses_head = len(sizes) > 1 and was_untied(base, architecture.config)
    for path, layer in layers.items():
        form: Form = "rows" if is_tied else "lora"
        if loses_head and isinstance(layer.get_base_layer(), nn.Linear):
            form = "whole"
        # PEFT gives a tied head the embedding's rows by itself, but only if the base states the tie.
        if not (layer.tied_adapter and states_tie(architecture.model_class, architecture.config)):
            yield path.removesuffix(".token_adapter"), layer, form


@torch.no_grad()
def table_tensors(layer: Any, form: Form, rank: int, scaling: float) -> dict[str, Tensor]:
    """Every rank calls this. Each key is the suffix that the tensor's name adds to the layer's path."""
    trained = gathered(layer.trainable_tokens_delta[ADAPTER]).float().cpu()
    if form == "rows":
        return {ROWS_SUFFIX: trained.clone()}  # Tied tables share it, which safetensors refuses.
    base_layer, rows = layer.get_base_layer(), torch.tensor(layer.token_indices[ADAPTER])
    if form == "whole":
        whole = {f".{name}": gathered(weight).float().cpu() for name, weight in base_layer.named_parameters()}
        return whole | {".weight": whole[".weight"].index_copy(0, rows, trained)}
    # Changing n rows is an update of rank n: one factor picks the rows, and the other holds their changes. Both are
    # padded to the adapter's rank, since some servers know only one rank for all layers.
    table = gathered(base_layer.weight)
    changes = torch.zeros(max(rank, len(rows)), table.size(1))
    changes[: len(rows)] = (trained - table[rows.to(table.device)].float().cpu()) / scaling
    picker = torch.zeros(len(changes), len(table))
    picker[torch.arange(len(rows)), rows] = 1
    if isinstance(base_layer, nn.Linear):
        return {".lora_A.weight": changes, ".lora_B.weight": picker.T}
    return {".lora_embedding_A": picker, ".lora_embedding_B": changes.T}
