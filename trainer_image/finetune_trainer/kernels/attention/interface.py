"""What a kernel is given."""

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
    """How many positions away a key may be: 3 for a sliding window of 4 tokens."""
    softcap: float | None = None
    sinks: torch.Tensor | None = None
    """One logit for each head, which takes weight but has no value."""
    dropout: float = 0.0

    def window(self) -> tuple[int, int]:
        """(left, right) with -1 for no limit, as flash kernels take it."""
        if self.window_left is None:
            return -1, -1
        return self.window_left, 0 if self.causal else self.window_left


AttentionKernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Segments, AttentionOptions], torch.Tensor]
"""Queries [Tq, H, D], keys [Tk, Hkv, D] and values [Tk, Hkv, Dv] give an output [Tq, H, Dv]."""
