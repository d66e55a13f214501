"""From an empty model and its loaded values to a sharded objective."""

from collections.abc import Sequence
from typing import Any

import torch

from finetune_api.plan import Plan
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.attention.choice import DTYPES
from finetune_trainer.attention.function import PACKED_ATTENTION
from finetune_trainer.checks.route import Route
from finetune_trainer.mesh import Mesh
from finetune_trainer.modeling.blocks import find_blocks
from finetune_trainer.modeling.compiling import compile_blocks
from finetune_trainer.modeling.loading import Slot, own_share, replace_parameters
from finetune_trainer.modeling.objective import Objective
from finetune_trainer.modeling.sharding import checkpoint_activations, shard


def needs_fsdp(plan: Plan) -> bool:
    """One rank in fp32 has nothing to gather or cast, and FSDP would only copy every weight back and forth."""
    return plan.ranks > 1 or plan.precision != "fp32"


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
    weights_mesh = mesh.weights if needs_fsdp(plan) else None
    blocks = find_blocks(model, spec.runtime.fsdp_wrap)
    saved = model
    if spec.lora is not None:
        from finetune_trainer.modeling import lora  # peft takes a second to import.

        saved = lora.add_adapters(model, spec.lora, new_token_ids, causal=route.layout.causal)
        for slot, whole in lora.initial_values(saved, values, spec.training.seed).items():
            values[slot] = own_share(whole.to(mesh.device), weights_mesh)
    if spec.runtime.compile:
        compile_blocks(blocks, mesh.device)
    if plan.activation_checkpointing:
        checkpoint_activations(blocks)
    objective = Objective(model, route.transform, stock_attention=route.attention != PACKED_ATTENTION)
    if weights_mesh is not None:
        shard(objective, blocks, weights_mesh, DTYPES[plan.precision])
    replace_parameters(model, lambda slot, _: values[slot])
    values.clear()  # FSDP pads uneven shards into new tensors, and the old ones should then be freed.
    return saved.train(), objective.train()
