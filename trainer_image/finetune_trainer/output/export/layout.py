"""Where each tensor of the base's files comes from in an export: from the model, or unchanged from the base."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)

from finetune_trainer.base.tensor_files import DTYPES, TensorHeader
from finetune_trainer.data.sources.model_files import BLOCK, StoredTensor, unsupported


class Origin(NamedTuple):
    parameters: tuple[str, ...]
    """The model's names of the parameters that the tensor is made from."""
    converted_name: str | None = None
    """Its name once those have been converted back, as when stacked experts are split. None if it is the one as is."""


class ExportedTensor(NamedTuple):
    header: TensorHeader
    origin: Origin | None
    """None for a tensor that is copied from the base."""


Layout = dict[str, dict[str, ExportedTensor]]
"""The tensors of each file, under the base's names for both."""

StoredDtypes = Mapping[str, torch.dtype | None]
"""The type in which each of the model's tensors is written. None where a conversion leads to several types."""


def plan_layout(
    model: Any,
    tensors: Mapping[str, Tensor],
    changed: Collection[str],
    stored: Mapping[str, StoredTensor],
    *,
    in_fp32: bool,
) -> Layout:
    """`tensors` are the model's, and `changed` names those that training changes.

    A tensor keeps the type that it has in the base, unless the run computed in fp32: rounding would then lose updates
    that the run relied on.
    """
    origins = _origins(model, tensors, stored)
    layout: Layout = defaultdict(dict)
    for name, tensor in stored.items():
        exported = ExportedTensor(TensorHeader(tensor.dtype, tensor.shape, tensor.end - tensor.start), None)
        if name in origins:
            origin, shape = origins[name]
            dtype = DTYPES[tensor.dtype]
            is_exact = all(tensors[own].dtype in (dtype, torch.float32) for own in origin.parameters)
            if is_exact or any(own in changed for own in origin.parameters):
                widened = in_fp32 and dtype.is_floating_point
                exported = ExportedTensor(TensorHeader.of(shape, torch.float32 if widened else dtype), origin)
        layout[tensor.file.name][name] = exported

    # transformers lets the files lack a few parameters, and gives them initial values.
    placed = {id(tensors[own]) for origin, _ in origins.values() for own in origin.parameters}
    for own in sorted(changed):
        if id(tensors[own]) not in placed:
            placed.add(id(tensors[own]))
            header = TensorHeader.of(list(tensors[own].shape), torch.float32)
            layout[max(layout)][own] = ExportedTensor(header, Origin((own,)))
    return dict(layout)


def stored_dtypes(layout: Layout, tensors: Mapping[str, Tensor]) -> StoredDtypes:
    """A tied tensor is listed under each of its names, and one that is not written from the model counts as fp32."""
    kinds: dict[int, set[torch.dtype]] = defaultdict(set)
    for exported in layout.values():
        for header, origin in exported.values():
            for own in origin.parameters if origin else ():
                kinds[id(tensors[own])].add(DTYPES[header.dtype])
    of_names = {name: kinds.get(id(tensor), {torch.float32}) for name, tensor in tensors.items()}
    return {name: next(iter(own)) if len(own) == 1 else None for name, own in of_names.items()}


def _origins(
    model: Any, tensors: Mapping[str, Tensor], stored: Mapping[str, StoredTensor]
) -> dict[str, tuple[Origin, list[int]]]:
    """For each stored tensor that was loaded into a parameter, its origin and the shape that it has now."""
    parameters = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter)}
    origins = {}
    converted_by_block = defaultdict(list)
    for name in stored:
        own, is_converted = loaded_name(model, tensors, name)
        if own in parameters and is_converted:
            converted_by_block[_block_of(own)].append(name)
        elif own in parameters:
            origins[name] = Origin((own,)), list(parameters[own].shape)

    # A conversion can make several parameters from one tensor, or one from several, but only within a block.
    as_is = {id(parameters[origin.parameters[0]]) for origin, _ in origins.values()}
    made_by_block = defaultdict(list)
    for own, parameter in parameters.items():
        if id(parameter) not in as_is:
            made_by_block[_block_of(own)].append(own)
    for block, names in converted_by_block.items():
        made = tuple(made_by_block[block])
        empty = {own: torch.empty(parameters[own].shape, device="meta") for own in made}
        reverted = revert_weight_conversion(model, empty)
        for name in names:
            converted_name = _matching_name(name, reverted, model.base_model_prefix)
            origins[name] = Origin(made, converted_name), list(reverted[converted_name].shape)
    return origins


def loaded_name(model: Any, tensors: Mapping[str, Tensor], stored_name: str) -> tuple[str, bool]:
    """The name that transformers' loader gave to a stored tensor, and whether it converted the values too."""
    rules = model._weight_conversions or []
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    own, pattern = rename_source_key(stored_name, renamings, converters, model.base_model_prefix, tensors)
    if own not in tensors and stored_name in tensors:
        own, pattern = rename_source_key(stored_name, [], [], model.base_model_prefix, tensors)
    return own, pattern is not None


def _matching_name(stored_name: str, reverted: Collection[str], prefix: str) -> str:
    """The loader adds or removes the prefix of the base model as needed, and converting back does not undo that."""
    for name in (stored_name, f"{prefix}.{stored_name}", stored_name.removeprefix(f"{prefix}.")):
        if name in reverted:
            return name
    problem = f"transformers can load its tensor {stored_name} but cannot write it again, so no export could be made"
    raise unsupported(f"{problem}; load the model, call save_pretrained, and name that folder")


def _block_of(name: str) -> str:
    block = BLOCK.match(name)
    return block[0] if block else ""
