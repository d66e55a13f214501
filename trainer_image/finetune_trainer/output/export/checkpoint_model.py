"""Rebuilds a checkpoint's model for the exporter, on the meta device, so that it never needs room for the weights."""

from itertools import permutations
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.base.devices import DTYPES
from finetune_trainer.data.sources.model_files import MODEL_FIELD
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.model.adapter_reader import PEFT_PREFIX
from finetune_trainer.model.architecture import Architecture
from finetune_trainer.model.earlier_adapter import EarlierAdapter
from finetune_trainer.model.frozen_weights import with_tied_names
from finetune_trainer.model.lora_targets import target_layers
from finetune_trainer.model.parameters import replace_parameters
from finetune_trainer.model.plain_checkpoint import dequantizing, plain_slices, plain_tensors
from finetune_trainer.model.ties import has_own_head, untie_head
from finetune_trainer.model.transforms.lora import ADAPTER, lora_config, with_adapters
from finetune_trainer.model.vocabulary import with_mean_rows
from finetune_trainer.output.checkpoints.recipe import ExportRecipe
from finetune_trainer.output.checkpoints.shards import StoredTensors
from finetune_trainer.output.export.exporter import TrainedModel, WholeWeights
from finetune_trainer.output.export.layout import TensorSource, plan_layout
from finetune_trainer.output.export.token_rows import ROWS_SUFFIX
from finetune_trainer.output.migrations.checkpoint_format_1 import as_stored
from finetune_trainer.output.origins import StoredCheckpoint
from finetune_trainer.output.tensors import named_tensors, trainable_parameters


def empty_model(base: ModelFolder, architecture: Architecture) -> Any:
    """Loads the base on the meta device. Unlike building from the config, loading records the weight conversions."""
    return dequantizing(architecture.class_to_build, Path(base.path.path), None).from_pretrained(
        base.path.path,
        config=architecture.config,
        attn_implementation="eager",
        dtype=torch.float32,
        device_map="meta",
        use_kernels=False,
        local_files_only=True,
        ignore_mismatched_sizes=architecture.classifier is not None,  # The base's head may be for other labels.
    )


def model_of_checkpoint(
    origin: StoredCheckpoint,
    model: Any,
    architecture: Architecture,
    base: ModelFolder,
    recipe: ExportRecipe,
    earlier_adapter: EarlierAdapter | None,
) -> TrainedModel:
    """Gives the empty `model` the ties, the vocabulary and the adapter with which it was trained."""
    weights = _StoredWeights(origin)
    _tie_as_trained(model, weights, recipe)
    if recipe.vocabulary_size:
        model.resize_token_embeddings(recipe.vocabulary_size, mean_resizing=False)
    if recipe.lora:
        return TrainedModel(_with_adapter(model, architecture, base, recipe, weights), architecture, earlier_adapter)
    # A checkpoint holds tied weights once, under their first name.
    first_names = {parameter: name for name, parameter in model.named_parameters() if parameter.is_floating_point()}
    tensors = {name: tensor for name, tensor in named_tensors(model).items() if tensor in first_names}
    with torch.device("meta"):  # Some classes freeze a parameter themselves, which loading them undoes.
        fixed = [name for name, own in architecture.build("eager").named_parameters() if not own.requires_grad]
    frozen = with_tied_names(model, [*recipe.frozen, *(name for name in fixed if name not in weights)])

    def read(tensor: Tensor) -> Tensor:
        # A frozen weight is copied from the base. It is asked for only to be converted together with its block.
        return torch.zeros(tensor.shape) if first_names[tensor] in frozen else weights.read(first_names[tensor])

    stored = WholeWeights(tensors, tensors.keys() - frozen, read)
    return TrainedModel(model, architecture, earlier_adapter, stored)


class _StoredWeights:
    def __init__(self, origin: StoredCheckpoint) -> None:
        self._tensors = StoredTensors(origin.path)
        self._path = origin.checkpoint.path

    def __contains__(self, name: str) -> bool:
        return as_stored(f"weight/{name}", self._tensors.names) in self._tensors.names

    def read(self, name: str) -> Tensor:
        if name not in self:
            message = f"{self._path} lacks {name}; export it with the version of the trainer that wrote it"
            raise JobError(Reason.MODEL_UNSUPPORTED, message, MODEL_FIELD)
        return self._tensors.read(as_stored(f"weight/{name}", self._tensors.names))


def _tie_as_trained(model: Any, weights: _StoredWeights, recipe: ExportRecipe) -> None:
    """Ties the embedding and the head, unless the run held them apart.

    On the meta device, transformers cannot compare their values to decide that itself.
    """
    model.tie_weights()
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    paths = [path for path, layer in model.named_modules() if layer in tables]
    apart = (f"{path}.weight" in weights or f"{PEFT_PREFIX}{path}{ROWS_SUFFIX}.{ADAPTER}" in weights for path in paths)
    if len(paths) == 2 and (recipe.has_own_head or all(apart)) and not has_own_head(model):
        untie_head(model)


def _with_adapter(
    model: Any, architecture: Architecture, base: ModelFolder, recipe: ExportRecipe, weights: _StoredWeights
) -> Any:
    assert recipe.lora is not None
    paths = [
        path for path in target_layers(model, None) if f"base_model.model.{path}.lora_A.{ADAPTER}.weight" in weights
    ]
    lora = recipe.lora.model_copy(update={"target_modules": paths})
    if recipe.token_ids:
        _load_token_tables(model, base, DTYPES[recipe.precision])
    config = lora_config(model, lora, recipe.token_ids, causal=architecture.head.predicts_next_token)
    adapted = with_adapters(model, config, lora.train_modules, low_cpu_mem_usage=True)
    values = {parameter: weights.read(name) for name, parameter in trainable_parameters(adapted).items()}
    replace_parameters(adapted, lambda _, parameter: values.get(parameter, parameter))
    return adapted


def _load_token_tables(model: Any, base: ModelFolder, dtype: torch.dtype) -> None:
    """Loads the base's embedding and head, in the dtype in which the run held them.

    They are needed because trained embedding rows are exported as differences from the base's.
    """
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    tables = [parameter for layer in layers if layer is not None for parameter in layer.parameters()]
    tensors = {name: tensor for name, tensor in named_tensors(model).items() if any(tensor is t for t in tables)}
    values: dict[Tensor, Tensor] = {}
    stored = plain_slices(base, dtype)
    for exported in plan_layout(model, tensors, (), plain_tensors(base), in_fp32=False).values():
        for name, (_, source) in exported.items():
            if isinstance(source, TensorSource):
                table = tensors[source.parameters[0]]
                values[table] = with_mean_rows(stored[name][...].to(dtype), len(table))
    # The files hold only one of the two if the run untied them.
    for weight, twin in permutations((layer.weight for layer in layers if layer is not None), 2):
        if weight not in values:
            values[weight] = values[twin].clone()
    replace_parameters(model, lambda _, parameter: values.get(parameter, parameter))
