"""The files of a copy's target that the source lacks, and that would make the copy load as something else."""

import json
import re
from collections.abc import Collection

from finetune_trainer.data.sources.model_files import ADAPTER_CONFIG, BASE_HASHES, CONFIG, TEMPLATE_FOLDER

CONFIGS = (CONFIG, ADAPTER_CONFIG)
"""The config files of a model and of an adapter. No library loads a folder without one of them."""
_WEIGHTS = re.compile(
    r"(model|pytorch_model|adapter_model|consolidated)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
_SETTINGS = re.compile(
    r"((adapter|generation|tokenizer|(video_)?preprocessor|processor)_)?config\.json"
    r"|(tokenizer|tekken|vocab|special_tokens_map|added_tokens|chat_template)\.json"
    rf"|tokenizer\.model|(vocab|merges)\.txt|chat_template\.jinja|{TEMPLATE_FOLDER}"
)


def is_weights(name: str) -> bool:
    return bool(_WEIGHTS.fullmatch(name))


def is_model(names: Collection[str]) -> bool:
    """Returns whether a folder with these entries holds a model or an adapter."""
    return any(name in names for name in CONFIGS) and any(map(is_weights, names))


def is_model_file(name: str) -> bool:
    """Returns whether transformers, PEFT, vLLM or the trainer reads an entry of this name whenever it is present."""
    return is_weights(name) or name == BASE_HASHES or bool(_SETTINGS.fullmatch(name))


def run_identity(record: bytes) -> object:
    """Returns the fields of a run.json that identify its run and never change, or None if it cannot be read."""
    try:
        fields = json.loads(record)
        return fields["modelHash"], fields["dataHash"], fields["starts"][0]["time"]
    except (ValueError, LookupError, TypeError):
        return None
