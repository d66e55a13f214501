"""Takes the towers for images and sound out of a multimodal model, so that they need no memory and get no adapter."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import AutoModel

from finetune_trainer.data.sources.model_parts import is_tower
from finetune_trainer.model.overrides import with_override

_IMAGE_ONLY_CLASSES = ("MllamaCrossAttentionDecoderLayer", "GraniteSpeechCTCEncoder", "GraniteSpeechPlusCTCEncoder")
"""Tower classes whose attribute names do not distinguish them from parts of the language model."""
_NEEDED_CLASSES = ("Gemma3nMultimodalEmbedder", "Ernie4_5_VLMoeSparseMoeBlock")
"""Classes that look like towers but must stay.

Gemma 3n looks every token up in the first, and Ernie's image experts are loaded together with its text experts.
"""
_WRAPPER_PART = re.compile(r"(?:^|(?<=[./]))(language_model|text_model)\.")
_TIMM_TOWERS = ("timm_wrapper", "gemma3n_vision")


class AbsentTower(nn.Module):
    device = torch.device("cpu")
    """A placeholder device, which Qwen2-Audio reads before it checks whether the input has audio."""

    def forward(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("it runs a vision or audio tower even on text-only input")


@cache
def without_towers(model_class: Any) -> Any:
    """Returns a subclass that builds the original model and drops its towers before any weight is loaded."""

    def __init__(model: Any, *arguments: Any, **options: Any) -> None:
        with without_timm():
            model_class.__init__(model, *arguments, **options)
        drop_towers(model)

    return with_override(model_class, "__init__", __init__)


@contextmanager
def without_timm() -> Iterator[None]:
    """Builds placeholders for timm towers, which need timm and torchvision. The trainer images have neither."""
    from_config = AutoModel.from_config

    def unless_from_timm(config: Any, **options: Any) -> Any:
        return AbsentTower() if config.model_type in _TIMM_TOWERS else from_config(config, **options)

    AutoModel.from_config = unless_from_timm
    try:
        yield
    finally:
        AutoModel.from_config = from_config


def drop_towers(model: Any) -> None:
    paths = tower_paths(model)
    for path in paths:
        model.set_submodule(path, AbsentTower())
    prefixes = tuple(f"{path}." for path in paths)
    ties = model.all_tied_weights_keys.items()
    model.all_tied_weights_keys = {name: source for name, source in ties if not name.startswith(prefixes)}
    # The loader would otherwise list every tensor of the towers as unexpected.
    ignored = {rf"(^|\.){re.escape(path.rpartition('.')[2])}\." for path in paths}
    model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ignored}


def tower_paths(module: nn.Module, prefix: str = "") -> list[str]:
    paths = []
    for name, child in module.named_children():
        kind = type(child).__name__
        if (is_tower(name) or kind in _IMAGE_ONLY_CLASSES) and kind not in _NEEDED_CLASSES:
            paths.append(prefix + name)
        else:
            paths += tower_paths(child, f"{prefix}{name}.")
    return paths


def without_wrapper(name: str) -> str:
    """Returns a tensor's name in a model that is only the language model of a wrapper, such as Qwen3.5's."""
    return _WRAPPER_PART.sub("", name, count=1)


def absent_paths(model: nn.Module) -> list[str]:
    return [path for path, module in model.named_modules() if isinstance(module, AbsentTower)]
