"""Recognises by name the parts of a checkpoint that text never passes through. It needs no torch."""

import re
from typing import Any

TEXT_CONFIGS = ("thinker_config", "text_config", "language_config", "llm_config")
"""The keys under which a multimodal model's config holds that of its language model."""

_TOWER = re.compile(
    r"(\w+_)?(vision|visual|audio|image|video|speech|protein)(_\w+)?"
    r"|(\w+_)?(projectors?|connector|merger|aligner|resampler)(_\w+)?"
    r"|generation_\w+|grounding\w*|word_timestamp_\w+|(acoustic|semantic)_tokenizer(_\w+)?"
    r"|vqmodel|qformer|language_projection|patch_position_embedding"
    r"|codec_model|talker|token2wav|code2wav"
)
_DRAFT_LAYERS = "mtp"


def is_tower(module_name: str) -> bool:
    """Returns whether a multimodal model's module handles only images or sound. The name has no parent path."""
    return bool(_TOWER.fullmatch(module_name))


def is_unused(tensor_name: str, *, multimodal: bool) -> bool:
    """Returns whether text training skips the tensor, because it belongs to a tower or to a draft layer.

    Draft layers, for multi-token prediction, are in the files but in none of transformers' models.
    """
    modules = tensor_name.split(".")[:-1]
    return _DRAFT_LAYERS in modules or (multimodal and any(map(is_tower, modules)))


def nested_sections(config: dict[str, Any]) -> dict[tuple[str, ...], dict[str, Any]]:
    """Returns the config and each nested section down to the language model's, by their key paths."""
    path: tuple[str, ...] = ()
    sections = {path: config}
    while key := next((key for key in TEXT_CONFIGS if isinstance(config.get(key), dict)), None):
        path, config = (*path, key), config[key]
        sections[path] = config
    return sections
