"""From an empty model and its loaded values to a sharded objective."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from finetune_api.plan import Plan
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.attention.function import PACKED_ATTENTION
from finetune_trainer.base.mesh import Mesh
from finetune_trainer.checks.execution_mode import Route
from finetune_trainer.checks.kernel_choice import DTYPES
from finetune_trainer.kernels.cpu.gate import SILU_GATE
from finetune_trainer.kernels.cpu.norm import RMS_NORM
from finetune_trainer.kernels.layers.fusing import fuse
from finetune_trainer.model.blocks import find_blocks
from finetune_trainer.model.compiling import compile_blocks
from finetune_trainer.model.forward import Objective
from finetune_trainer.model.parameters import Slot, own_share, replace_parameters
from finetune_trainer.model.sharding import checkpoint_activations, shard


def assemble(
    model: Any,
    values: dict[Slot, torch.Tensor],
    route: Route,
    spec: FineTuneJobSpec,
    plan: Plan,
    mesh: Mesh,
    new_token_ids: Sequence[int] = (),
) -> tuple[Any, Objective]:
    """Returns the model as it is saved, a PeftModel under LoRA, and the objective around it."""
    blocks = find_blocks(model, spec.runtime.fsdp_wrap)
    saved = model
    if spec.lora is not None:
        from finetune_trainer.model import lora  # peft takes a second to import.

        saved = lora.add_adapters(model, spec.lora, new_token_ids, causal=route.layout.causal)
        for slot, whole in lora.initial_values(saved, values, spec.training.seed).items():
            values[slot] = own_share(whole.to(mesh.device), mesh.weights)
    if spec.runtime.compile:
        compile_blocks(blocks, mesh.device)
    else:
        _fuse_layers(model, blocks, plan, mesh.device, adapted=spec.lora is not None)
    if plan.activation_checkpointing:
        checkpoint_activations(blocks)
    objective = Objective(model, route.transform, stock_attention=route.attention != PACKED_ATTENTION)
    if mesh.weights is not None:
        shard(objective, blocks, mesh.weights, DTYPES[plan.precision])
    replace_parameters(model, lambda slot, _: values[slot])
    values.clear()  # FSDP pads uneven shards into new tensors, and the old ones should then be freed.
    return saved.train(), objective.train()


def _fuse_layers(model: Any, blocks: list[nn.Module], plan: Plan, device: torch.device, *, adapted: bool) -> None:
    dtype = DTYPES[plan.precision]
    if adapted:
        from finetune_trainer.kernels.layers.adapted_linear import ADAPTED_LINEAR

        # A base layer that is an FSDP unit of its own has to be called, or its weight is not gathered.
        units = set(blocks)
        fuse(ADAPTED_LINEAR, (layer for layer in model.modules() if units.isdisjoint(layer.children())), device, dtype)
    if plan.vendor == "cpu" and dtype == torch.float32:  # These two have not been measured on a GPU.
        fuse(RMS_NORM, model.modules(), device, dtype)
        fuse(SILU_GATE, model.modules(), device, dtype)
