"""The small files beside the weights. They come from the source model, so nothing of the training set-up is in them."""

import json
from typing import Any

import torch
from transformers import PretrainedConfig, PreTrainedModel

from finetune_api.spec.hardware import Precision
from finetune_trainer.data.prepared import Prepared
from finetune_trainer.data.sources.model_config import stop_token_ids
from finetune_trainer.output.export.folder import ExportFolder
from finetune_trainer.output.tensors import plain_class

_GENERATION = "generation_config.json"


def source_config(model: PreTrainedModel, prepared: Prepared) -> PretrainedConfig:
    return type(model.config).from_pretrained(prepared.model_dir, local_files_only=True)


def export_dtype(config: PretrainedConfig, precision: Precision) -> torch.dtype:
    """The source's type, unless the run computed in fp32: rounding would then lose updates that it relied on."""
    source_dtype: torch.dtype = config.dtype
    if precision != "fp32" and source_dtype in (torch.bfloat16, torch.float16):
        return source_dtype
    return torch.float32


def write_config(folder: ExportFolder, model: PreTrainedModel, prepared: Prepared, dtype: torch.dtype) -> None:
    config = source_config(model, prepared)
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if part is not None:
            part.dtype = dtype
    if prepared.vocabulary_size:
        config.get_text_config().vocab_size = prepared.vocabulary_size
    config.architectures = [plain_class(model).__name__]
    folder.write("config.json", config.to_json_string().encode())
    if prepared.facts.model.remote_code:
        folder.copy_from(prepared.model_dir, "**/*.py")


def write_tokenizer(folder: ExportFolder, prepared: Prepared) -> None:
    if prepared.tokenizer_dir is not None:
        folder.copy_from(prepared.tokenizer_dir)


def write_generation_config(folder: ExportFolder, model: PreTrainedModel, prepared: Prepared) -> None:
    """Generation must stop at the token that ends a trained turn, and still at the model's own."""
    if not model.can_generate():
        return
    path = prepared.model_dir / _GENERATION
    # It is handled as JSON, because GenerationConfig refuses to save settings that many published models have.
    settings: dict[str, Any] = (
        json.loads(path.read_bytes()) if path.exists() else model.generation_config.to_diff_dict()
    )
    if stops := prepared.stop_token_ids + stop_token_ids(settings):
        settings["eos_token_id"] = list(dict.fromkeys(stops))
    settings.pop("_from_model_config", None)  # With it, transformers would rebuild the settings from config.json.
    folder.write_json(_GENERATION, settings)
