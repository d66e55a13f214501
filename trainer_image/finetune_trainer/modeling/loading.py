"""Reading this rank's share of the weights through transformers' own loader, which converts their names and shapes."""

from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter
from transformers.distributed import DistributedConfig

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.modeling.architecture import Architecture

Slot = tuple[nn.Module, str]
"""A parameter's module and name, which stay the same when LoRA wraps that module."""


def load_weights(
    architecture: Architecture,
    directory: Path,
    attention: str,
    dtype: torch.dtype,
    device: torch.device,
    mesh: DeviceMesh | None,
) -> tuple[Any, dict[Slot, torch.Tensor]]:
    """The model with empty parameters, ready for LoRA and FSDP, and the values to put back afterwards.

    transformers reads only the local slice for a parameter that is a DTensor. Its own sharding would fix the FSDP
    units before LoRA exists, so its hook for that is replaced by one that only marks the parameters as sharded.
    """

    set_aside: dict[Slot, torch.Tensor] = {}
    read_whole: set[Slot] = set()

    def cut_on_arrival(module: nn.Module, name: str, value: nn.Parameter) -> nn.Parameter | None:
        if (module, name) not in read_whole or value.is_meta or isinstance(value, DTensor):
            return None
        share = nn.Parameter(own_share(value.detach(), mesh).clone(), value.requires_grad)
        vars(share).update(vars(value))  # transformers' mark that it needs no initial value.
        return share

    def mark_as_sharded(model: nn.Module, *_: object) -> nn.Module:
        # A plain load thaws every parameter and a sharded one does not, which would tie the result to the layout.
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        read_whole.update(_converted_across_rows(model) if mesh else ())
        replace_parameters(model, lambda slot, empty: own_share(empty.detach(), None if slot in read_whole else mesh))
        set_aside.update(_take_out_empty_experts(model))
        _skip_initialisers(model)
        return model

    with (
        mock.patch.object(architecture.model_class, "maybe_distribute_model", mark_as_sharded),
        register_module_parameter_registration_hook(cut_on_arrival),  # type: ignore[arg-type]
    ):
        model, report = architecture.model_class.from_pretrained(
            directory,
            config=architecture.config,
            attn_implementation=attention,
            dtype=dtype,
            device_map=device,
            distributed_config=DistributedConfig(),
            local_files_only=True,
            use_kernels=False,  # Hub kernels would be downloaded, and were not part of the start-up check.
            output_loading_info=True,
        )
    del model.config.distributed_config
    for slot, parameter in set_aside.items():
        setattr(*slot, nn.Parameter(torch.empty_like(parameter, device=device)))
    if missing := sorted(report["missing_keys"]):
        message = (
            f"Its files lack {len(missing)} of {type(model).__name__}'s weights, such as {', '.join(missing[:3])}, "
            "which would start at random. Name a complete checkpoint of a language model."
        )
        raise JobError(Reason.MODEL_UNSUPPORTED, message, "spec.model.uri")

    values: dict[Slot, torch.Tensor] = {slot: getattr(*slot) for slot in slots(model)}
    replace_parameters(model, lambda _, value: torch.empty(value.shape, dtype=value.dtype, device="meta"))
    return model, values


def _converted_across_rows(model: nn.Module) -> set[Slot]:
    """Parameters that have to be converted whole and cut afterwards.

    transformers cuts each tensor of the file before it converts them. That is right for stacking experts, but it
    silently mixes up rows where the conversion joins, splits or permutes them, as with fused projections.
    """
    converters = (rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightConverter))
    targets = [
        target.strip("^$.").replace("\\", "")
        for converter in converters
        if not _stacks_experts(converter.operations)
        for target in converter.target_patterns
    ]
    paths = {module: path for path, module in model.named_modules()}
    return {
        slot
        for slot in slots(model)
        if any(fnmatch(f"{paths[slot[0]]}.{slot[1]}", f"*{target}*") for target in targets)
    }


def _stacks_experts(operations: list[Any]) -> bool:
    first, *later = operations
    stacks = type(first) is MergeModulelist and first.dim == 0
    return stacks and all(type(operation) is Concatenate and operation.dim != 0 for operation in later)


def _take_out_empty_experts(model: nn.Module) -> dict[Slot, torch.Tensor]:
    """With more ranks than experts some ranks hold none, and transformers fails when it stacks their zero tensors."""
    taken: dict[Slot, torch.Tensor] = {}
    for module, name in slots(model):
        parameter = getattr(module, name)
        if "Experts" in type(module).__name__ and isinstance(parameter, DTensor) and not parameter.to_local().numel():
            taken[module, name] = parameter
            setattr(module, name, None)
    return taken


def _skip_initialisers(model: nn.Module) -> None:
    """Every parameter comes from the files, so only buffers need them, and some cannot compute with a DTensor."""
    for module in model.modules():
        if next(module.buffers(), None) is None:
            vars(module)["_is_hf_initialized"] = True


def own_share(whole: torch.Tensor, mesh: DeviceMesh | None) -> torch.Tensor:
    """The slice that FSDP gives this rank, of a tensor that every rank has."""
    if mesh is None:
        return whole
    placements = [Replicate()] * (mesh.ndim - 1) + [Shard(0)]
    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


def slots(model: nn.Module) -> list[Slot]:
    return [
        (module, name) for module in model.modules() for name, value in module._parameters.items() if value is not None
    ]


def replace_parameters(model: nn.Module, value_for: Callable[[Slot, nn.Parameter], torch.Tensor]) -> None:
    """Tied parameters stay tied."""
    replaced: dict[nn.Parameter, nn.Parameter] = {}
    for slot in slots(model):
        old = getattr(*slot)
        if old not in replaced:
            replaced[old] = nn.Parameter(value_for(slot, old).detach(), requires_grad=old.requires_grad)
        setattr(*slot, replaced[old])
