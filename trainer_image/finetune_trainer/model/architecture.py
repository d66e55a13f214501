"""Finds the model class and config for a model folder."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoConfig,
)
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from upath import UPath

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.data.sources.config_overrides import Settings
from finetune_trainer.data.sources.model_classifier import CLASS_SUFFIX, ClassifierConfig
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_files import unsupported
from finetune_trainer.data.sources.model_parts import TEXT_CONFIGS
from finetune_trainer.data.sources.model_support import wrapper_class_name
from finetune_trainer.data.sources.quantized_files import QUANTIZATION_CONFIG
from finetune_trainer.model.heads.head import Head
from finetune_trainer.model.towers import without_timm, without_towers

_MODEL_CLASSES = {
    "causal-lm": MODEL_FOR_CAUSAL_LM_MAPPING,
    "masked-lm": MODEL_FOR_MASKED_LM_MAPPING,
    "sequence-classification": MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
}


@dataclass(frozen=True)
class Architecture:
    model_class: Any
    config: Any
    head: Head
    remote: bool = False
    multimodal: bool = False
    """Whether the class wraps a language model, beside towers for images or sound."""
    outer_class: Any = None
    """An omni model's own class. It has no forward pass, and holds the model that is trained as its `thinker`."""
    outer_config: Any = None
    classifier: ClassifierConfig | None = None
    """The settings of a sequence head, which `config` has too."""

    @property
    def class_to_build(self) -> Any:
        """A class that builds and loads instances of `model_class`, without their towers."""
        return without_towers(self.model_class) if self.multimodal else self.model_class

    @property
    def tower_configs(self) -> list[str]:
        """The sections of the config that do not describe the language model."""
        return [name for name in self.config.sub_configs if self.multimodal and name not in TEXT_CONFIGS]

    def attn_implementation(self, attention: str) -> str | dict[str, str]:
        """Returns transformers' `attn_implementation` argument, with eager attention for the towers.

        A tower is built before it is dropped, and some accept only transformers' own implementations.
        """
        if not self.tower_configs:
            return attention
        return dict.fromkeys(["", *self.config.sub_configs], attention) | dict.fromkeys(self.tower_configs, "eager")

    def build(self, attention: str) -> Any:
        """Returns a model with random weights, in torch's default dtype."""
        config = self._own_config(attention)
        if not self.multimodal:
            return self.model_class(config)
        device = torch.get_default_device()
        # Build on the meta device, because the towers have their full size until they are dropped.
        with torch.device("meta"):
            model = self.class_to_build(config)
        model.to_empty(device=device)
        model.init_weights()
        return model

    def empty_with_towers(self) -> Any:
        with torch.device("meta"), without_timm():
            return self.model_class(self._own_config("eager"))

    def _own_config(self, attention: str) -> Any:
        implementation = self.attn_implementation(attention)
        config = type(self.config).from_dict(self.config.to_dict(), attn_implementation=implementation)
        _forget_dtype(config)
        return config


def find_architecture(
    directory: Path,
    head: Head,
    *,
    trust_remote_code: bool,
    classifier: ClassifierConfig | None = None,
    config_patch: Settings | None = None,
) -> Architecture:
    """Chooses the checkpoint's own class, and does so before loading, so that patches and checks can see it.

    A sequence head gets the settings in `classifier`, or else those of the folder's own head, or else one output.
    The values in `config_patch` replace those in the folder's config.json.
    """
    architecture = _find_class(directory, head, config_patch, trust_remote_code=trust_remote_code)
    if not head.scores_sequences:
        return architecture
    if not architecture.model_class.__name__.endswith(CLASS_SUFFIX):
        raise unsupported(f"its class {architecture.model_class.__name__} is not a ...{CLASS_SUFFIX}")
    classifier = classifier or ClassifierConfig.read(UPath(directory)) or ClassifierConfig.of_job(None)
    configure_classifier(architecture.config, classifier)
    is_wrapper = any(name in TEXT_CONFIGS for name in architecture.config.sub_configs)
    return replace(architecture, classifier=classifier, multimodal=is_wrapper and not architecture.remote)


def configure_classifier(config: Any, classifier: ClassifierConfig) -> None:
    for name, value in classifier.settings().items():
        setattr(config.get_text_config() if name == "pad_token_id" else config, name, value)


def _find_class(directory: Path, head: Head, config_patch: Settings | None, *, trust_remote_code: bool) -> Architecture:
    config = AutoConfig.from_pretrained(directory, trust_remote_code=trust_remote_code, local_files_only=True)
    if config_patch:
        # Build the config anew, because its class derives some values from others. It edits the nested ones in place.
        settings = copy.deepcopy(ModelConfig(UPath(directory), inherited=config_patch).outer)
        config = type(config).from_dict(settings | {"model_type": config.model_type}, name_or_path=str(directory))
    _forget_quantization(config)
    # A config can name kernels that transformers would download from the hub and run. This also resets its sections.
    config._attn_implementation = config._experts_implementation = None
    if trust_remote_code and (class_path := getattr(config, "auto_map", {}).get(head.auto_class)):
        model_class = get_class_from_dynamic_module(class_path, directory, local_files_only=True)
        model_class.register_for_auto_class(head.auto_class)
        return Architecture(model_class, config, head, remote=True)

    model_class = _MODEL_CLASSES[head.task].get(type(config), None)
    if head.task == "causal-lm" and (wrapper := _wrapper(config, head, model_class)):
        return wrapper
    if model_class is None:
        message = f"Neither transformers nor the model's own code has a {head.task} class for {config.model_type}."
        raise JobError(Reason.MODEL_UNSUPPORTED, message, "spec.training.objective")
    if model_class.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    return Architecture(model_class, config, head)


def _forget_dtype(config: Any) -> None:
    """Clears the dtype in every sub-config, or those parts would be built in the checkpoint's dtype."""
    config.dtype = None
    for name in config.sub_configs:
        if (section := getattr(config, name, None)) is not None:
            _forget_dtype(section)


def _forget_quantization(config: Any) -> None:
    """Removes the quantization config, because weights are dequantized on reading and need plain layers."""
    vars(config).pop(QUANTIZATION_CONFIG, None)
    for name in TEXT_CONFIGS:
        if isinstance(section := getattr(config, name, None), transformers.PreTrainedConfig):
            _forget_quantization(section)


def _wrapper(config: Any, head: Head, causal_class: Any) -> Architecture | None:
    """Returns the architecture of a multimodal wrapper, or None if the checkpoint is not one.

    For some wrappers AutoModelForCausalLM builds only the language model, whose tensor names inference servers do not
    know.
    """
    name = wrapper_class_name(config.model_type)
    if name is None:
        return None
    wrapper = getattr(transformers, name)
    if causal_class not in (None, wrapper) and causal_class.__name__ in (config.architectures or ()):
        return None  # The checkpoint holds the language model alone.
    if "thinker_config" in config.sub_configs:
        thinker = getattr(transformers, name.replace("ForConditional", "ThinkerForConditional"))
        return Architecture(
            thinker, config.thinker_config, head, multimodal=True, outer_class=wrapper, outer_config=config
        )
    return Architecture(wrapper, config, head, multimodal=True)
