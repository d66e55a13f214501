"""Which class and config a model folder stands for."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.training import Objective

_AUTO_CLASSES = {"causal-lm": AutoModelForCausalLM, "masked-lm": AutoModelForMaskedLM}


@dataclass(frozen=True)
class Architecture:
    model_class: Any
    config: Any
    causal: bool
    remote: bool = False

    def build(self, attention: str) -> Any:
        """A model with random fp32 weights."""
        return self.model_class._from_config(
            copy.deepcopy(self.config), attn_implementation=attention, dtype=torch.float32
        )


def find_architecture(directory: Path, objective: Objective, *, trust_remote_code: bool) -> Architecture:
    """Chooses as the auto classes do, but before loading, so that patches and checks can see the class."""
    auto_class, causal = _AUTO_CLASSES[objective], objective == "causal-lm"
    config = AutoConfig.from_pretrained(directory, trust_remote_code=trust_remote_code, local_files_only=True)
    if trust_remote_code and (reference := getattr(config, "auto_map", {}).get(auto_class.__name__)):
        model_class = get_class_from_dynamic_module(reference, directory, local_files_only=True)
        model_class.register_for_auto_class(auto_class)
        return Architecture(model_class, config, causal, remote=True)

    if type(config) not in auto_class._model_mapping:
        message = f"Neither transformers nor the model's own code has a {objective} class for {config.model_type}."
        raise JobError(Reason.MODEL_UNSUPPORTED, message, "spec.training.objective")
    model_class = auto_class._model_mapping[type(config)]
    if model_class.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    return Architecture(model_class, config, causal)
