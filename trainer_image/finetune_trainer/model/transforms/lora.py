"""LoRA adapters on linear layers, with the same initial values in every layout."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from finetune_api.spec.training import LoraSpec
from finetune_trainer.model.build import ModelBuild
from finetune_trainer.model.earlier_adapter import EarlierAdapter
from finetune_trainer.model.heads.modules import head_modules
from finetune_trainer.model.lora_targets import cannot_continue_adapter, chosen_layers, chosen_stacks
from finetune_trainer.model.parameters import Slot, gathered, local_shard, named_slots
from finetune_trainer.model.patches.peft_imports import (
    adapting_without_bitsandbytes,
    stop_peft_importing_bitsandbytes,
)
from finetune_trainer.model.roles import Adapted
from finetune_trainer.model.stock_names import is_within
from finetune_trainer.model.ties import declare_tie_for_peft, has_own_head
from finetune_trainer.model.weight_changes import ExpertLowRank, LowRank
from finetune_trainer.model.whole_modules import untie_trained_tables, weight_names

ADAPTER = "default"
_BF16_STEP, _FP16_UNDERFLOW = 2**-7, 1e-7
"""Tolerances for comparing an adapter's copy of an embedding with the base's, which may have another precision."""


def add_lora(build: ModelBuild) -> None:
    settings, role = build.settings, build.settings.role
    if not isinstance(role, Adapted):
        return
    _take_whole_modules(build, role.lora.train_modules)
    if settings.earlier_adapter and settings.earlier_adapter.unties_head and not has_own_head(build.hf_model):
        raise cannot_continue_adapter("it changes the head and its tied embedding differently")
    config = lora_config(build.hf_model, role.lora, settings.new_token_ids, causal=settings.causal)
    with adapting_without_bitsandbytes():
        build.checkpoint_model = with_adapters(build.hf_model, config, role.lora.train_modules, low_cpu_mem_usage=True)
    for parameter in build.checkpoint_model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    for slot, whole in _initial_values(build, role).items():
        build.values[slot] = local_shard(whole.to(settings.mesh.device), settings.trained_mesh)


def _take_whole_modules(build: ModelBuild, paths: list[str] | None) -> None:
    """Collective. Gives the modules that are trained in full their own weights, sharded as the adapters are."""
    model, settings, earlier = build.hf_model, build.settings, build.settings.earlier_adapter
    if untie_trained_tables(model, paths):
        head = model.get_output_embeddings(), "weight"
        build.values[head] = build.values[head].detach().clone()
    slots = named_slots(model)
    for name in weight_names(model, paths):
        whole = gathered(build.values[slots[name]])
        whole = earlier.applied_to(name, whole) if earlier else whole
        build.values[slots[name]] = local_shard(whole.float(), settings.trained_mesh).clone()


def with_adapters(model: Any, config: Any, whole: list[str] | None, *, low_cpu_mem_usage: bool = False) -> Any:
    """Returns PEFT's model, in which a sequence head and the modules at the paths `whole` are trained in full.

    The export stores those as `modules_to_save`. Here they are trained in place, since PEFT's wrapper would only add a
    frozen copy that nothing runs. So the config lists them only once PEFT has read it.
    """
    adapted = get_peft_model(model, config, low_cpu_mem_usage=low_cpu_mem_usage)
    for module in (*head_modules(model).values(), *map(model.get_submodule, whole or ())):
        module.requires_grad_(True)
    adapted.peft_config[ADAPTER].modules_to_save = whole
    return adapted


def lora_config(model: Any, lora: LoraSpec, new_token_ids: Sequence[int], *, causal: bool) -> Any:
    """Returns PEFT's config. The embedding and head rows of `new_token_ids` train too, as the base never saw them."""
    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tables = [embedding] if head is None or head.weight is embedding.weight else [embedding, head]
    if new_token_ids and head is not None and head.weight is embedding.weight:
        declare_tie_for_peft(model)
    rows = {names[table]: list(new_token_ids) for table in tables if not is_within(names[table], lora.train_modules)}
    targets, stacks = chosen_layers(model, lora), chosen_stacks(model, lora)
    stop_peft_importing_bitsandbytes()
    return LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=list(targets),
        target_parameters=stacks or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in targets.values()),
        trainable_token_indices=rows if rows and new_token_ids else None,
        task_type="CAUSAL_LM" if causal and hasattr(model, "prepare_inputs_for_generation") else None,
    )


def _initial_values(build: ModelBuild, role: Adapted) -> dict[Slot, torch.Tensor]:
    """Returns unsharded tensors: the earlier adapter's, or else new ones from PEFT's distribution and the seed."""
    generator = torch.Generator().manual_seed(role.seed)
    earlier = build.settings.earlier_adapter or EarlierAdapter(changes={}, rows={})
    values: dict[Slot, torch.Tensor] = {}
    for path, module in build.hf_model.named_modules():
        name = f"{path.removesuffix('.token_adapter')}.weight"
        if is_within(path, role.lora.train_modules):
            continue
        if isinstance(module, ParamWrapper):
            name = f"{path.replace('.base_layer', '')}.{module.parameter_name}"
        if isinstance(module, LoraLayer):
            down, up = module.lora_A[ADAPTER], module.lora_B[ADAPTER]
            values[down, "weight"] = torch.empty(down.weight.shape)
            nn.init.kaiming_uniform_(values[down, "weight"], math.sqrt(5), generator=generator)
            values[up, "weight"] = torch.zeros(up.weight.shape)
            for update in earlier.changes.get(name, ()):
                assert isinstance(update, LowRank | ExpertLowRank)
                values[down, "weight"], values[up, "weight"] = update.down, update.up
        elif isinstance(module, TrainableTokensLayer):
            shard = build.values[module.get_base_layer(), "weight"]
            table, rows = (
                gathered(shard).to(
                    torch.float32 if (module.get_base_layer(), "weight") in build.kept_in_fp32 else build.settings.dtype
                ),
                module.token_indices[ADAPTER],
            )
            trained = earlier.applied_to(name, table)
            if name in earlier.changes:
                _require_only_rows_changed(name, table, trained, rows)
            values[module.trainable_tokens_delta, ADAPTER] = trained[rows].float()
            module.trainable_tokens_original[ADAPTER] = table[rows].clone()
        elif name in earlier.changes and not build.settings.new_token_ids:
            table = gathered(build.values[module, "weight"])
            _require_only_rows_changed(name, table, earlier.applied_to(name, table), [])
    return values


def _require_only_rows_changed(name: str, table: torch.Tensor, trained: torch.Tensor, rows: list[int]) -> None:
    is_kept = torch.isclose(trained, table.float(), rtol=_BF16_STEP, atol=_FP16_UNDERFLOW).all(dim=1)
    is_kept[rows] = True
    if not is_kept.all():
        raise cannot_continue_adapter(f"its copy of {name} is not the base's")
