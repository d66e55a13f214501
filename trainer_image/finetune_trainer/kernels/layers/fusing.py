"""Giving layers a fused forward, once it has matched their own on this device."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from finetune_trainer.base.comparison import gradients_of, mismatch, randomize, tolerance_for

logger = logging.getLogger(__name__)

SAMPLE_WIDTH = 48


@dataclass(frozen=True)
class Fusion:
    applies: Callable[[Any], bool]
    forward: Callable[[Any, torch.Tensor], torch.Tensor]
    sample: Callable[[], nn.Module]
    """A small stock layer that it applies to, for inputs of SAMPLE_WIDTH."""


def fuse(fusion: Fusion, modules: Iterable[nn.Module], device: torch.device, dtype: torch.dtype) -> None:
    layers = [module for module in modules if "forward" not in vars(module) and fusion.applies(module)]
    if layers and (fault := _fault(fusion, device, dtype)):
        logger.warning("%s keeps its own forward. Fused, %s", type(layers[0]).__name__, fault)
        return
    for layer in layers:
        layer.forward = partial(fusion.forward, layer)


def has_forward_of(stock: type[nn.Module], module: nn.Module) -> bool:
    """transformers copies a layer's code into each model that uses it, and one name can stand for different code."""
    own, wanted = (getattr(kind.forward, "__code__", None) for kind in (type(module), stock))
    parts = ("co_code", "co_consts", "co_names", "co_varnames")
    return own is not None and all(getattr(own, part) == getattr(wanted, part) for part in parts)


def _fault(fusion: Fusion, device: torch.device, dtype: torch.dtype) -> str | None:
    with torch.random.fork_rng(devices=[]):
        layer = fusion.sample()
        x = torch.randn(1, 9, SAMPLE_WIDTH).to(device, dtype).requires_grad_()
    randomize(layer)
    trained = {name: weight for name, weight in layer.to(device, dtype).named_parameters() if weight.requires_grad}
    fused, stock = (
        gradients_of(output, {"its input": x, **trained}) for output in (fusion.forward(layer, x), layer(x))
    )
    return mismatch(fused, stock, tolerance_for(dtype))
