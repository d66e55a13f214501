"""Reading this rank's share of the weights through transformers' own loader, which converts their names and shapes."""

from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.distributed import DistributedConfig

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.model import loader_fixes
from finetune_trainer.model.architecture import Architecture
from finetune_trainer.model.parameters import Slot, own_share, replace_parameters, slots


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
        loader_fixes.thaw(model)
        read_whole.update(loader_fixes.converted_across_rows(model) if mesh else ())
        replace_parameters(model, lambda slot, empty: own_share(empty.detach(), None if slot in read_whole else mesh))
        set_aside.update(loader_fixes.take_out_empty_experts(model))
        loader_fixes.skip_initialisers(model)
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
