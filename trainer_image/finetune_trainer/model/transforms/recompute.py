"""Activation checkpointing, block by block, with no wrapper module that would show in a parameter's name."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils.checkpoint import checkpoint

from finetune_trainer.attention.function import current_attention_context, use_attention_context
from finetune_trainer.model.blocks import outermost
from finetune_trainer.model.build import ModelBuild


def checkpoint_activations(build: ModelBuild) -> None:
    if build.settings.plan.activation_checkpointing:
        for block in outermost(build.blocks):
            block.forward = partial(_checkpointed, block.forward)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The block runs again in the backward pass, and must then attend within the same pack."""
    current = current_attention_context()
    context = None if current is None else replace(current, checkpointed=True)

    def in_context(*args: Any, **kwargs: Any) -> Any:
        with use_attention_context(context):
            return forward(*args, **kwargs)

    return checkpoint(in_context, *args, use_reentrant=False, **kwargs)
