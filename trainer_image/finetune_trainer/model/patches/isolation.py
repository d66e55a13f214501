"""The patches that keep packed documents apart outside attention."""

from collections.abc import Callable, Collection

import torch
from torch import nn

from finetune_trainer.model.patches import esm_token_dropout, recurrent_state, rope_length


def isolate(model: nn.Module, disabled: Collection[str], device: torch.device, dtype: torch.dtype) -> list[str]:
    """Returns the names of those that applied."""
    patches: dict[str, Callable[[], bool]] = {
        recurrent_state.NAME: lambda: recurrent_state.apply(model, device, dtype),
        esm_token_dropout.NAME: lambda: esm_token_dropout.apply(model),
        rope_length.NAME: lambda: rope_length.apply(model),
    }
    return [name for name, apply in patches.items() if name not in disabled and apply()]
