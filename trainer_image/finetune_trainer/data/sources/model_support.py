"""Refuses a model that the trainer could not load. It needs only the config, so it runs before GPUs are allocated."""

from typing import Literal

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_files import unsupported
from finetune_trainer.data.sources.quantized_files import find_scheme

ModelTask = Literal["causal-lm", "masked-lm", "sequence-classification"]
"""The kind of model class: AutoModelForCausalLM, AutoModelForMaskedLM or AutoModelForSequenceClassification."""

_NEED_MEDIA = (
    "blip",
    "blip-2",
    "idefics",
    "instructblip",
    "instructblipvideo",
    "kosmos-2",
    "kyutai_speech_to_text",
    "pi0",
    "pi05",
    "shieldgemma2",
    "voxtral_realtime",
)
"""Wrappers whose forward pass does not predict text from text alone."""
_ENCODER_DECODERS = (
    "diffusion_gemma",
    "florence2",
    "pix2struct",
    "pp_formulanet",
    "t5gemma2",
    "udop",
    "vision-encoder-decoder",
)
_AUDIO_WRAPPERS = ("audioflamingo3", "musicflamingo")
"""transformers lists these decoders only among its encoder-decoder models."""


def wrapper_class_name(model_type: str) -> str | None:
    """Returns the class name of a multimodal model whose language model can be trained on text, or else None."""
    from transformers.models.auto import modeling_auto

    if model_type in _NEED_MEDIA + _ENCODER_DECODERS:
        return None
    classes: dict[str, str] = modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    if model_type in _AUDIO_WRAPPERS:
        classes = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    return classes.get(model_type)


def check_trainable(config: ModelConfig, task: ModelTask, *, trust_code: bool) -> None:
    # Importing transformers takes seconds, and a job whose examples are cached never gets here.
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    )

    find_scheme(config)  # It refuses a quantization that cannot be read.
    has_code, kind = config.any_set("auto_map"), config.outer.get("model_type")
    if kind is None or (has_code and trust_code):
        return
    if kind not in CONFIG_MAPPING_NAMES:
        advice = "read its code, then set spec.model.trustRemoteCode" if has_code else "it has no code of its own"
        raise unsupported(f"transformers does not know the model type {kind!r:.60}; {advice}")
    families = {
        "causal-lm": MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        "masked-lm": MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    }
    fitting = [name for name, kinds in families.items() if kind in kinds]
    if wrapper_class_name(kind):
        fitting.append("causal-lm")
    if kind in _NEED_MEDIA:
        raise unsupported(f"a model of type {kind} cannot predict text from text alone; name a language model")
    if not fitting:
        raise unsupported(f"a model of type {kind} is neither a causal nor a masked language model")
    if task == "sequence-classification":
        if kind not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
            problem = f"transformers has no sequence-classification class for {kind}, so it could not load the result"
            raise unsupported(f"{problem}; name a model of another type")
        if config.any_set("is_encoder_decoder") or kind == "perceiver":
            raise unsupported(f"a model of type {kind} is an encoder-decoder; name an encoder or a decoder")
    elif task not in fitting:
        message = f"a model of type {kind} cannot be trained as {task}; use {fitting[0]}"
        raise JobError(Reason.MODEL_UNSUPPORTED, message, "spec.training.objective")
