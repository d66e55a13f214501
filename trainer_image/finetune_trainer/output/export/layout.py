"""Plans whether each tensor in the base's files is exported from the model or copied unchanged from the base."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from finetune_trainer.base.tensor_files import DTYPES, TensorHeader
from finetune_trainer.data.sources.model_files import StoredTensor, block_of, unsupported
from finetune_trainer.model.stored_names import StoredNames


class TensorSource(NamedTuple):
    parameters: tuple[str, ...]
    """The model's names of the parameters that the tensor is made from."""
    converted_name: str | None = None
    """The tensor's name after a conversion, such as splitting stacked experts. It is None if none is needed."""
    transposed: bool = False
    """Whether its last two dimensions are then swapped. transformers loads some experts in either order, and always
    converts them back to the same one.
    """


class ExportedTensor(NamedTuple):
    header: TensorHeader
    source: TensorSource | None
    """The parameters that the tensor is made from, or None if it is copied from the base."""


Layout = dict[str, dict[str, ExportedTensor]]
"""The tensors of each weight file. Both the files and the tensors keep their names from the base."""

StoredDtypes = Mapping[str, torch.dtype | None]
"""The type in which each of the model's tensors is written. None where a conversion leads to several types."""


def plan_layout(
    model: Any,
    tensors: Mapping[str, Tensor],
    changed: Collection[str],
    stored: Mapping[str, StoredTensor],
    *,
    in_fp32: bool,
    frozen: Collection[str] = (),
    untied: Collection[str] = (),
) -> Layout:
    """Plans the export's weight files. `tensors` are the model's, and `changed` names those that training changes.

    A tensor keeps its dtype from the base, unless the run computed in fp32. Rounding would then lose updates that the
    run relied on. The tensors of the `frozen` parameters always stay as they are. Each name in `untied` gets a tensor
    of its own, since the export's config no longer ties it to another.
    """
    stored_names = StoredNames(model, tensors)
    sources = _tensor_sources(model, tensors, stored, stored_names)
    layout: Layout = defaultdict(dict)
    for name, tensor in stored.items():
        exported = ExportedTensor(TensorHeader(tensor.dtype, tensor.shape, tensor.end - tensor.start), None)
        if name in sources and frozen and stored_names.loaded_name(name).name in frozen:
            source = sources[name][0]
            held = (tensors[own] for own in source.parameters)
            # Reading it from the model saves keeping a copy of the base's tensor during the run.
            if all(own.dtype in (DTYPES[tensor.dtype], torch.float32) and not own.is_meta for own in held):
                exported = exported._replace(source=source)
        elif name in sources:
            source, shape = sources[name]
            dtype = DTYPES[tensor.dtype]
            is_exact = all(tensors[own].dtype in (dtype, torch.float32) for own in source.parameters)
            if is_exact or any(own in changed for own in source.parameters):
                widened = in_fp32 and dtype.is_floating_point
                exported = ExportedTensor(TensorHeader.of(shape, torch.float32 if widened else dtype), source)
        layout[tensor.file.name][name] = exported

    # The files lack a head that was tied until now, and a few parameters that transformers gives initial values.
    placed = {id(tensors[own]) for source, _ in sources.values() for own in source.parameters}
    unnamed = set(untied).difference(own for source, _ in sources.values() for own in source.parameters)
    for own in sorted({*changed, *unnamed}):
        if id(tensors[own]) not in placed or own in unnamed:
            placed.add(id(tensors[own]))
            header = _header_for_new(list(tensors[own].shape), layout)
            layout[max(layout)][own] = ExportedTensor(header, TensorSource((own,)))
    return dict(layout)


def _header_for_new(shape: list[int], layout: Layout) -> TensorHeader:
    """Returns the header for a tensor that the base's files lack.

    A matrix takes the dtype of an exported one with the same shape, so an untied head takes the embedding's.
    """
    headers = (header for tensors in layout.values() for header, source in tensors.values() if source)
    twins = (header for header in headers if header.shape == shape and len(shape) == 2)
    return next(twins, TensorHeader.of(shape, torch.float32))


def stored_dtypes(layout: Layout, tensors: Mapping[str, Tensor]) -> StoredDtypes:
    """Returns the dtype in which each of the model's tensors is written.

    A tied tensor is listed under each of its names, and one that is not written from the model counts as fp32.
    """
    kinds: dict[int, set[torch.dtype]] = defaultdict(set)
    for exported in layout.values():
        for header, source in exported.values():
            for own in source.parameters if source else ():
                kinds[id(tensors[own])].add(DTYPES[header.dtype])
    of_names = {name: kinds.get(id(tensor), {torch.float32}) for name, tensor in tensors.items()}
    return {name: next(iter(own)) if len(own) == 1 else None for name, own in of_names.items()}


def _tensor_sources(
    model: Any, tensors: Mapping[str, Tensor], stored: Mapping[str, StoredTensor], stored_names: StoredNames
) -> dict[str, tuple[TensorSource, list[int]]]:
    """Returns the origin and the present shape of each stored tensor that was loaded into a parameter."""
    parameters = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter)}
    sources = {}
    converted_by_block = defaultdict(list)
    for name in stored:
        own, converter, _ = stored_names.loaded_name(name)
        if own in parameters and converter:
            converted_by_block[block_of(own)].append(name)
        elif own in parameters:
            sources[name] = TensorSource((own,)), list(parameters[own].shape)

    # A conversion can make several parameters from one tensor, or one from several, but only within a block.
    as_is = {id(parameters[source.parameters[0]]) for source, _ in sources.values()}
    made_by_block = defaultdict(list)
    for own, parameter in parameters.items():
        if id(parameter) not in as_is:
            made_by_block[block_of(own)].append(own)
    for block, names in converted_by_block.items():
        made = tuple(made_by_block[block])
        empty = {own: torch.empty(parameters[own].shape, device="meta") for own in made}
        reverted = converted_back(model, empty)
        for name in names:
            converted_name = _matching_name(name, reverted, model.base_model_prefix)
            shape = list(reverted[converted_name].shape)
            transposed = shape != stored[name].shape == [*shape[:-2], *shape[:-3:-1]]
            sources[name] = TensorSource(made, converted_name, transposed), stored[name].shape if transposed else shape
    return sources


def converted_back(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Converts whole parameters back to the names and forms that they have in the base's files."""
    reverted: dict[str, Tensor] = revert_weight_conversion(_WithPlainParameters(model, tensors), tensors)
    return reverted


class _WithPlainParameters:
    """A proxy for the model, whose `get_parameter` returns the given plain tensors.

    Some conversions look a parameter up by name, which fails once LoRA has wrapped it or it is quantized.
    """

    def __init__(self, model: Any, parameters: Mapping[str, Tensor]) -> None:
        self._model = model
        self._parameters = parameters

    def get_parameter(self, name: str) -> Tensor:
        return self._parameters[name] if name in self._parameters else self._model.get_parameter(name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _matching_name(stored_name: str, reverted: Collection[str], prefix: str) -> str:
    """Finds a stored name among the reverted ones.

    The loader adds or removes `base_model_prefix` as needed, and converting back does not undo that.
    """
    for name in (stored_name, f"{prefix}.{stored_name}", stored_name.removeprefix(f"{prefix}.")):
        if name in reverted:
            return name
    problem = f"transformers can load its tensor {stored_name} but cannot save it again, so no export could be made"
    raise unsupported(f"{problem}; load the model, call save_pretrained, and name that folder")
