"""Activation checkpointing, block by block, with no wrapper module that would show in a parameter's name."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from finetune_trainer.attention.function import current_attention_context, use_attention_context
from finetune_trainer.model.blocks import outermost
from finetune_trainer.model.build import ModelBuild


def checkpoint_activations(build: ModelBuild) -> None:
    plan = build.settings.plan
    if plan.activation_checkpointing:
        for block in blocks_to_recompute(outermost(build.blocks), plan.recomputed_percent):
            block.forward = partial(_checkpointed, block.forward)


def blocks_to_recompute(blocks: Sequence[nn.Module], percent: int | None) -> list[nn.Module]:
    """Returns the first `percent` of the blocks of each kind, rounded up, or all blocks if it is None.

    A hybrid's blocks differ in activation memory, and the planner knows only how many there are of each kind, so the
    same fraction is taken from every kind. The first blocks are chosen because the backward pass reaches them last,
    when the other blocks have freed their activations.
    """
    if percent is None:
        return list(blocks)
    by_kind: defaultdict[frozenset[str], list[nn.Module]] = defaultdict(list)
    for block in blocks:
        by_kind[frozenset(type(module).__name__ for module in block.modules())].append(block)
    chosen = [block for alike in by_kind.values() for block in alike[: math.ceil(len(alike) * percent / 100)]]
    if len(chosen) == len(blocks) > 1:
        # The start-up check's miniature has so few blocks that rounding up can take them all. It must run a plain
        # block too, as the real model will.
        chosen.remove(blocks[-1])
    return chosen


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Checkpoints a block's forward, and restores the same pack's attention context when it is recomputed."""
    if not torch.is_grad_enabled():  # Nothing is saved, and the checkpoint's bookkeeping would slow down decoding.
        return forward(*args, **kwargs)
    current = current_attention_context()
    context = None if current is None else replace(current, checkpointed=True)

    def in_context(*args: Any, **kwargs: Any) -> Any:
        with use_attention_context(context):
            return forward(*args, **kwargs)

    return checkpoint(in_context, *args, use_reentrant=False, **kwargs)
