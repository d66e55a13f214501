"""Writes an adapter's LoRA tensors, embedding rows and whole modules, under their names in the base's own class."""

import copy
import tempfile
from pathlib import Path
from typing import Any

from peft import PeftModel, get_peft_model_state_dict
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
from safetensors.torch import save
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, apply_renamings

from finetune_trainer.data.sources.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CLASSIFIER_CONFIG
from finetune_trainer.model.adapter_reader import PEFT_PREFIX
from finetune_trainer.model.architecture import Architecture
from finetune_trainer.model.earlier_adapter import EarlierAdapter
from finetune_trainer.model.heads.modules import head_modules
from finetune_trainer.model.lora_targets import tower_updates
from finetune_trainer.model.parameters import gathered
from finetune_trainer.model.transforms.lora import ADAPTER
from finetune_trainer.model.whole_modules import whole_slots
from finetune_trainer.output.export.classifier import classifier_file
from finetune_trainer.output.export.folder import ExportFiles
from finetune_trainer.output.export.token_rows import table_tensors, token_tables
from finetune_trainer.output.tensors import named_tensors


def write_adapter(
    folder: ExportFiles | None,
    model: PeftModel,
    architecture: Architecture,
    base_name: str,
    base_commit: str | None,
    earlier: EarlierAdapter | None,
) -> None:
    """Writes the adapter's weights and config.

    Every rank calls this. `earlier` is the adapter that the run started from, which holds any change to a tower.
    """
    config = copy.deepcopy(model.peft_config[ADAPTER])
    # The default, "auto", asks the hub whether the vocabulary has changed.
    held = get_peft_model_state_dict(model, state_dict=named_tensors(model), save_embedding_layers=False)
    tensors = {name.removeprefix(PEFT_PREFIX): gathered(tensor) for name, tensor in held.items() if ".lora_" in name}
    for path, update in (tower_updates(earlier) if earlier else {}).items():
        tensors |= {f"{path}.lora_A.weight": update.down, f"{path}.lora_B.weight": update.up}
    for name, slot in whole_slots(model.get_base_model()).items():
        # A module may hold one weight under two names, and safetensors refuses aliases.
        tensors[name] = gathered(getattr(*slot)).to("cpu", copy=True)
    tables = list(token_tables(model.get_base_model(), architecture))
    row_tensors = {
        path + ending: tensor
        for path, layer, form in tables
        for ending, tensor in table_tensors(layer, form, config.r, config.lora_alpha / config.r).items()
    }
    if folder is None:
        return
    inner = "thinker." if architecture.outer_class else ""
    stored = {PEFT_PREFIX + inner + name: tensor.cpu().contiguous() for name, tensor in (tensors | row_tensors).items()}
    if not architecture.outer_class:
        stored = _named_so_that_peft_loads(stored, model, config)
    folder.write(ADAPTER_WEIGHTS, save(stored, metadata={"format": "pt"}))

    # List full paths. PEFT shortens the names to their common suffixes, which would also match a tower's layers.
    adapted = {name.partition(".lora_")[0] for name in tensors | row_tensors if ".lora_" in name}
    stacks = config.target_parameters or []
    experts = {stack.rpartition(".")[0] for stack in stacks}
    config.target_modules = sorted(inner + path for path in adapted if path.replace(".base_layer", "") not in experts)
    config.target_parameters = sorted(inner + stack for stack in stacks) or None
    indices = {inner + path: layer.token_indices[ADAPTER] for path, layer, form in tables if form == "rows"}
    config.trainable_token_indices = indices or None
    whole = [*(config.modules_to_save or ()), *(path for path, _, form in tables if form == "whole")]
    config.modules_to_save = [inner + path for path in (*whole, *head_modules(model.get_base_model()))] or None
    for name, tensor in row_tensors.items():
        module, _, kind = name.partition(".lora_")
        if kind in ("A.weight", "embedding_A") and len(tensor) > config.r:
            config.rank_pattern[inner + module] = len(tensor)
            config.alpha_pattern[inner + module] = config.lora_alpha * len(tensor) / config.r
    config.base_model_name_or_path = base_name
    config.revision = base_commit
    config.inference_mode = True
    base_class = architecture.outer_class or architecture.model_class
    if architecture.multimodal and MODEL_FOR_CAUSAL_LM_MAPPING.get(base_class.config_class, None) is not base_class:
        config.task_type = None  # With it, AutoPeftModel would load the base through AutoModelForCausalLM.
    if architecture.classifier:
        config.task_type = "SEQ_CLS"
        folder.write(CLASSIFIER_CONFIG, classifier_file(architecture.classifier))
    # Without a task type, AutoPeftModel finds the base model's class through this mapping.
    mapping = {"base_model_class": base_class.__name__, "parent_library": base_class.__module__}
    with tempfile.TemporaryDirectory() as scratch:
        config.save_pretrained(scratch, auto_mapping_dict=None if config.task_type else mapping)
        folder.write(ADAPTER_CONFIG, Path(scratch, ADAPTER_CONFIG).read_bytes())


def _named_so_that_peft_loads(tensors: dict[str, Tensor], model: PeftModel, config: Any) -> dict[str, Tensor]:
    """Returns the tensors under names that PEFT will load correctly.

    On loading, PEFT renames LoRA tensors by the conversion rules for the base's files, which can break names that are
    already right. If that would happen, the tensors get the names that those files use.
    """
    if convert_peft_adapter_state_dict_for_transformers(model, config, tensors, ADAPTER).keys() == tensors.keys():
        return tensors
    rules = get_model_conversion_mapping(model.get_base_model(), add_legacy=False)
    renamings = [rule.reverse_transform() for rule in reversed(rules) if isinstance(rule, WeightRenaming)]
    return {
        PEFT_PREFIX + apply_renamings(name.removeprefix(PEFT_PREFIX), renamings) if ".lora_" in name else name: tensor
        for name, tensor in tensors.items()
    }
