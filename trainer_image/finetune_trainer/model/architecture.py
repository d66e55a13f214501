"""Which class and config a model folder stands for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
)
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.data.sources.model_support import ModelTask

_AUTO_CLASSES = {
    "causal-lm": (AutoModelForCausalLM, MODEL_FOR_CAUSAL_LM_MAPPING),
    "masked-lm": (AutoModelForMaskedLM, MODEL_FOR_MASKED_LM_MAPPING),
}


@dataclass(frozen=True)
class Architecture:
    model_class: Any
    config: Any
    causal: bool
    remote: bool = False

    def build(self, attention: str) -> Any:
        """A model with random weights, in torch's default type."""
        config = type(self.config).from_dict(self.config.to_dict(), attn_implementation=attention)
        return self.model_class(config)


def find_architecture(directory: Path, task: ModelTask, *, trust_remote_code: bool) -> Architecture:
    """Chooses as the auto classes do, but before loading, so that patches and checks can see the class."""
    auto_class, model_classes = _AUTO_CLASSES[task]
    causal = task == "causal-lm"
    config = AutoConfig.from_pretrained(directory, trust_remote_code=trust_remote_code, local_files_only=True)
    if trust_remote_code and (reference := getattr(config, "auto_map", {}).get(auto_class.__name__)):
        model_class = get_class_from_dynamic_module(reference, directory, local_files_only=True)
        model_class.register_for_auto_class(auto_class)
        return Architecture(model_class, config, causal, remote=True)

    if type(config) not in model_classes:
        message = f"Neither transformers nor the model's own code has a {task} class for {config.model_type}."
        raise JobError(Reason.MODEL_UNSUPPORTED, message, "spec.training.objective")
    model_class = model_classes[type(config)]
    if model_class.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    return Architecture(model_class, config, causal)
