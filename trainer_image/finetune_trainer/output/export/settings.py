"""Edits the base's config and generation settings, changing only the keys that training affects."""

import json
from collections.abc import Sequence
from functools import reduce
from operator import getitem
from typing import Any

from finetune_trainer.data.sources.config_overrides import Settings
from finetune_trainer.data.sources.model_config import stop_token_ids
from finetune_trainer.data.sources.model_parts import nested_sections
from finetune_trainer.data.sources.quantized_files import QUANTIZATION_CONFIG

GENERATION_CONFIG = "generation_config.json"
_DTYPE_KEYS = ("dtype", "torch_dtype")


def tuned_config(config: bytes, *, in_fp32: bool, base_size: int, resized_vocabulary: int | None) -> bytes:
    """Returns the export's config.json.

    `base_size` and `resized_vocabulary` are vocabulary sizes. A nested config may repeat a setting at each level,
    so every level is edited.
    """
    sections = nested_sections(json.loads(config))
    for path, section in sections.items():
        if section.get(QUANTIZATION_CONFIG):  # An export's weights are never quantized.
            config = _without_key(config, (*path, QUANTIZATION_CONFIG))
        for key in _DTYPE_KEYS:
            if in_fp32 and section.get(key):
                config = with_value(config, (*path, key), "float32")
        is_innermost = path == max(sections, key=len)
        if resized_vocabulary and (is_innermost or section.get("vocab_size") == base_size):
            config = with_value(config, (*path, "vocab_size"), resized_vocabulary)
        if resized_vocabulary and section.get("hidden_size_per_layer_input"):  # Gemma 4's second embedding grows too.
            config = with_value(config, (*path, "vocab_size_per_layer_input"), resized_vocabulary)
    return config


def patched_config(config: bytes, patch: Settings) -> bytes:
    for key, value in patch.items():
        config = with_value(config, [key], value)
    return config


def with_stop_tokens(files: dict[str, bytes], defaults: dict[str, Any], trained_stops: list[int]) -> dict[str, bytes]:
    """Adds the tokens that end trained turns to the generation config's `eos_token_id`, keeping the model's own.

    `defaults` are the generation settings that transformers derives from the config of a base that has no such file.
    """
    # It is handled as JSON, because GenerationConfig refuses to save settings that many published models have.
    content = files.get(GENERATION_CONFIG) or json.dumps(defaults, indent=2).encode() + b"\n"
    settings = json.loads(content)
    own_stops = stop_token_ids(settings)
    if set(trained_stops) <= set(own_stops):
        return files
    content = with_value(content, ["eos_token_id"], list(dict.fromkeys(trained_stops + own_stops)))
    if settings.get("_from_model_config"):  # With it, transformers would rebuild the settings from config.json.
        content = with_value(content, ["_from_model_config"], False)
    return files | {GENERATION_CONFIG: content}


def with_value(content: bytes, path: Sequence[str], value: Any) -> bytes:
    """Sets a value in a JSON file, under the keys in `path`. A file that has the value already stays byte for byte."""
    settings = json.loads(content)
    section = reduce(getitem, path[:-1], settings)
    if path[-1] in section and section[path[-1]] == value:
        return content
    section[path[-1]] = value
    return _to_bytes(settings)


def _without_key(content: bytes, path: Sequence[str]) -> bytes:
    settings = json.loads(content)
    del reduce(getitem, path[:-1], settings)[path[-1]]
    return _to_bytes(settings)


def _to_bytes(settings: Any) -> bytes:
    """Indents as transformers does. A vocabulary may hold a lone surrogate, which can only be written as an escape."""
    return (json.dumps(settings, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")
