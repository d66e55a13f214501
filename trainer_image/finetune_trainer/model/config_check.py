"""Refuses config overrides that transformers would ignore, or with which the model's weights would not load."""

import dataclasses
import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, modeling_rope_utils
from upath import UPath

from finetune_api.spec.sources import ModelSpec
from finetune_trainer.base.comparison import CheckFailed, stock_code
from finetune_trainer.data.sources.config_overrides import ROPE_KEYS, Settings, invalid_override, language_overrides
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.model.architecture import Architecture, find_architecture
from finetune_trainer.model.heads.head import Head

_FREQUENCIES = "inv_freq"


def check_config_overrides(directory: Path, head: Head, spec: ModelSpec) -> None:
    if not spec.config_overrides:
        return
    patch, trust = ModelConfig(UPath(directory), spec.config_overrides).patch, spec.trust_remote_code
    with _rope_complaints() as known_complaints:
        base = find_architecture(directory, head, trust_remote_code=trust)
    _refuse_unknown_keys(language_overrides(spec.config_overrides), base.config.get_text_config())
    before = _shapes(base)
    try:
        with _rope_complaints() as complaints, stock_code():
            after = _shapes(find_architecture(directory, head, trust_remote_code=trust, config_patch=patch))
    except CheckFailed as failure:
        raise invalid_override(f"transformers cannot build the model with these values: {failure}") from failure
    if new := [complaint for complaint in complaints if complaint not in known_complaints]:
        raise invalid_override(f"transformers objects to these values: {new[0]:.400}")
    for name in {**before, **after}:
        if before.get(name) != after.get(name):
            change = f"{name} would be {after.get(name, 'absent')} instead of {before.get(name, 'absent')}"
            part = "the width that RoPE rotates" if name.endswith(_FREQUENCIES) else "the model's weights"
            raise invalid_override(f"these values change {part}: {change}; remove the one that does")


def _shapes(architecture: Architecture) -> dict[str, list[int]]:
    """Includes RoPE's frequencies, since a model builds with any number of them but may then fail to run."""
    model = architecture.empty_with_towers()
    frequencies = {name: buffer for name, buffer in model.named_buffers() if name.endswith(_FREQUENCIES)}
    return {name: list(tensor.shape) for name, tensor in (model.state_dict() | frequencies).items()}


def _refuse_unknown_keys(overrides: Settings, config: Any) -> None:
    """A config keeps any key that it is given, so only its class tells which ones the model reads."""
    known = {*inspect.signature(type(config).__init__).parameters, *config.attribute_map} - {"self", "kwargs"}
    known.update(field.name for field in dataclasses.fields(config))
    if known.intersection(ROPE_KEYS):
        known.update(ROPE_KEYS)
    for key, value in overrides.items():
        if key not in known:
            names = ", ".join(sorted(known - {field.name for field in dataclasses.fields(PreTrainedConfig)}))
            raise invalid_override(f"{type(config).__name__} has no setting {key!r:.80}; choose from {names:.600}")
        if isinstance(value, dict) and isinstance(section := getattr(config, key, None), PreTrainedConfig):
            _refuse_unknown_keys(value, section)


@contextmanager
def _rope_complaints() -> Iterator[list[str]]:
    """Collects transformers' warnings about unknown or invalid RoPE parameters, which it would go on with."""
    logger, complaints = logging.getLogger(modeling_rope_utils.__name__), list[str]()

    def collect(record: logging.LogRecord) -> bool:
        # Its only `warning_once` says that the context is shorter than YaRN reaches, which is a valid setting.
        if record.levelno >= logging.WARNING and record.funcName != "warning_once":
            complaints.append(record.getMessage())
        return False

    level = logger.level
    logger.setLevel(logging.WARNING)
    logger.addFilter(collect)
    try:
        yield complaints
    finally:
        logger.removeFilter(collect)
        logger.setLevel(level)
