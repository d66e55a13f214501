"""The interface that every attention kernel implements."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from finetune_trainer.packing.segments import Segments


@dataclass(frozen=True)
class AttentionOptions:
    """How one layer turns queries and keys into weights."""

    scale: float
    causal: bool = True
    window_left: int | None = None
    """The largest distance from a query to a key that it sees, such as 3 for a sliding window of 4 tokens."""
    softcap: float | None = None
    sinks: torch.Tensor | None = None
    """The attention sinks: one extra logit per head, which takes part in the softmax but has no value vector."""
    dropout: float = 0.0

    def window(self) -> tuple[int, int]:
        """Returns the window as flash kernels take it: (left, right), with -1 for no limit."""
        if self.window_left is None:
            return -1, -1
        return self.window_left, 0 if self.causal else self.window_left


AttentionKernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Segments, AttentionOptions], torch.Tensor]
"""A function from queries [Tq, H, D], keys [Tk, Hkv, D] and values [Tk, Hkv, Dv] to an output [Tq, H, Dv]."""
