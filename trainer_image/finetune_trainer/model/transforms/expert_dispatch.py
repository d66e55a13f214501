"""Under expert parallelism, makes each experts module send its tokens to the ranks that compute their experts."""

from collections.abc import Callable
from functools import partial

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor
from transformers.distributed.expert_parallel import AllToAllEP

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.model.build import ModelBuild
from finetune_trainer.model.expert_parallel import ExpertPlacement, divisible_experts

_Factors = tuple[Tensor, Tensor, float]


def dispatch_to_experts(build: ModelBuild) -> None:
    """Wraps whichever forward the experts have by now. `shard` then gives it this rank's part of each stack."""
    plan, mesh, divided = build.settings.plan, build.settings.mesh, build.divided_experts
    if plan.expert_parallel == 1:
        return
    assert mesh.experts is not None
    modules = divisible_experts(build.hf_model, {module for module, _ in build.kept_in_fp32})
    if not modules:
        message = "This model has no experts that can be divided among ranks. Set runtime.expertParallel to auto."
        raise JobError(Reason.MODEL_UNSUPPORTED, message, "spec.runtime.expertParallel")
    group, alone = mesh.experts["expert"], mesh.experts["tensor"]
    for experts in modules:
        placement = ExpertPlacement(experts.num_experts, plan.shard_size, plan.expert_parallel)
        load = torch.zeros(placement.degree, placement.per_rank, dtype=torch.int64, device=mesh.device)
        divided.placements[experts], divided.loads[experts] = placement, load
        experts.num_experts = placement.per_rank
        rows = torch.tensor(placement.rows(), device=mesh.device)
        experts.forward = partial(_dispatch, AllToAllEP(experts, group, alone), rows, load)

    # Adapters are small, and PEFT's layout of B does not split by expert, so every rank gathers them whole.
    for wrapper in build.hf_model.modules():
        if isinstance(wrapper, ParamWrapper):
            own = divided.placements[wrapper.get_base_layer()].computed_by(group.get_local_rank())
            own_factors = partial(_own_factors, wrapper.get_delta_factors, torch.tensor(own, device=mesh.device))
            vars(wrapper)["get_delta_factors"] = own_factors


def _dispatch(
    exchange: Callable[[Tensor, Tensor, Tensor], Tensor],
    rows: Tensor,
    load: Tensor,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    chosen = rows[top_k_index]
    if torch.is_grad_enabled():  # Recomputation counts a layer's tokens twice, which changes none of its ratios.
        load.view(-1).scatter_add_(0, chosen.flatten(), torch.ones_like(chosen).flatten())
    return exchange(hidden_states, chosen, top_k_weights).to(hidden_states.dtype)


def _own_factors(all_factors: Callable[[str], _Factors], own: Tensor, adapter: str) -> _Factors:
    left, right, scaling = all_factors(adapter)
    return left.index_select(0, own), right.index_select(0, own), scaling
