"""Decides how an adapter stores the embedding and head rows that LoRA has trained.

Each form must give the trained model in stock PEFT, both before and after `merge_and_unload`.
"""

from collections.abc import Iterator
from typing import Any, Literal

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn

from finetune_trainer.model.architecture import Architecture
from finetune_trainer.model.parameters import gathered
from finetune_trainer.model.ties import peft_sees_tie, was_untied
from finetune_trainer.model.transforms.lora import ADAPTER

Form = Literal["lora", "rows", "whole"]
"""The storage form: an ordinary LoRA update, PEFT's `trainable_token_indices`, or PEFT's `modules_to_save`."""

ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"


def token_tables(base: Any, architecture: Architecture) -> Iterator[tuple[str, Any, Form]]:
    """Yields the path, the PEFT layer and the storage form of each embedding or head that the adapter stores.

    The LoRA form is preferred, as the only one that vLLM reads. Tied weights use `rows`, because PEFT would merge a
    LoRA update into them twice, once for each layer. The head is stored `whole` if the base is resized and its config
    wrongly says tied, because transformers then overwrites the head.
    """
    layers = {path: layer for path, layer in base.named_modules() if isinstance(layer, TrainableTokensLayer)}
    is_tied = any(layer.tied_adapter for layer in layers.values())
    sizes = {config.get_text_config().vocab_size for config in (base.config, architecture.config)} if layers else set()
    loses_head = len(sizes) > 1 and was_untied(base, architecture.config)
    for path, layer in layers.items():
        form: Form = "rows" if is_tied else "lora"
        if loses_head and isinstance(layer.get_base_layer(), nn.Linear):
            form = "whole"
        # PEFT copies the embedding rows to a tied head by itself, but only if the base declares the tie.
        if not (layer.tied_adapter and peft_sees_tie(architecture.model_class, architecture.config)):
            yield path.removesuffix(".token_adapter"), layer, form


@torch.no_grad()
def table_tensors(layer: Any, form: Form, rank: int, scaling: float) -> dict[str, Tensor]:
    """Returns the tensors to store for a layer, keyed by the suffix to add to its path. Every rank calls this."""
    trained = gathered(layer.trainable_tokens_delta[ADAPTER]).float().cpu()
    if form == "rows":
        return {ROWS_SUFFIX: trained.clone()}  # Tied layers use one tensor, and safetensors refuses aliases.
    base_layer, rows = layer.get_base_layer(), torch.tensor(layer.token_indices[ADAPTER])
    if form == "whole":
        whole = {f".{name}": gathered(weight).float().cpu() for name, weight in base_layer.named_parameters()}
        return whole | {".weight": whole[".weight"].index_copy(0, rows, trained)}
    # Changing n embedding rows is an update of rank n: one factor selects them, and the other holds their changes. Both
    # are padded to the adapter's rank, since some servers support only one rank for all layers.
    table = gathered(base_layer.weight)
    changes = torch.zeros(max(rank, len(rows)), table.size(1))
    changes[: len(rows)] = (trained - table[rows.to(table.device)].float().cpu()) / scaling
    picker = torch.zeros(len(changes), len(table))
    picker[torch.arange(len(rows)), rows] = 1
    if isinstance(base_layer, nn.Linear):
        return {".lora_A.weight": changes, ".lora_B.weight": picker.T}
    return {".lora_embedding_A": picker, ".lora_embedding_B": changes.T}
