"""All-to-all exchanges between a rank's tokens with all heads, and all tokens with the rank's heads."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional

from finetune_api.recurrent_heads import rank_heads
from finetune_trainer.packing.packs import Pack


class HeadExchange:
    """Divides one layer's heads among the context-parallel ranks of a pack.

    Its inputs are [rows, heads or groups, ...]. The rows are this rank's tokens, or any other dimension of a weight.
    """

    def __init__(self, pack: Pack, heads: int, groups: int) -> None:
        assert pack.segments.group is not None
        self._pack, self._group, self._heads = pack, pack.segments.group, heads
        self._own = rank_heads(heads, groups, self._group.size())
        self._ranks_per_group = math.ceil(heads // groups / self._own.heads)

    def own_count(self, tensor: torch.Tensor) -> int:
        """Returns how many of the tensor's heads or groups each rank gets."""
        return self._own.heads if tensor.size(1) == self._heads else self._own.groups

    def own_weights(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """Returns this rank's heads of each part, side by side, as [rows, channels]."""
        return torch.cat([self._by_rank(part)[self._group.rank()] for part in parts], dim=-1)

    def to_heads(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """Returns this rank's heads of each part for the whole documents without padding, as [1, tokens, channels]."""
        received = self._all_to_all(torch.cat(list(map(self._by_rank, parts)), dim=-1))
        return received.flatten(0, 1).index_select(0, self._pack.pack_indices)[None]

    def to_tokens(self, own: torch.Tensor) -> torch.Tensor:
        """The inverse of `to_heads`, for [1, tokens, heads, size]. Padding gets zeros."""
        ranks, tokens = self._group.size(), len(self._pack.tokens)
        # Unlike `index_copy`, this does not save its source for the backward pass.
        padded = own.new_zeros(ranks * tokens, *own.shape[2:]).index_put_((self._pack.pack_indices,), own.squeeze(0))
        received = self._all_to_all(padded.unflatten(0, (ranks, tokens))).transpose(0, 1).flatten(1, 2)
        return (received if received.size(1) == self._heads else received[:, : self._heads])[None]

    def _by_rank(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns each rank's heads as [ranks, rows, channels]."""
        ranks, count = self._group.size(), self.own_count(tensor)
        tensor = tensor.reshape(*tensor.shape[:2], -1)
        if tensor.size(1) < self._heads and self._ranks_per_group > 1:
            tensor = tensor.repeat_interleave(self._ranks_per_group, dim=1)
        if missing := ranks * count - tensor.size(1):
            # Heads of zeros keep a rank in every collective of both passes, and give each of its weights a gradient.
            tensor = functional.pad(tensor, (0, 0, 0, missing))
        return tensor.reshape(len(tensor), ranks, -1).transpose(0, 1)

    def _all_to_all(self, by_rank: torch.Tensor) -> torch.Tensor:
        received: torch.Tensor = _AllToAll.apply(by_rank, self._group)  # type: ignore[no-untyped-call]
        return received


class _AllToAll(torch.autograd.Function):
    """An exchange of equal parts, which is its own inverse."""

    @staticmethod
    def forward(ctx: Any, by_rank: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
        ctx.group = group
        received = by_rank.new_empty(by_rank.shape)
        dist.all_to_all_single(received, by_rank.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _AllToAll.forward(ctx, gradients[0], ctx.group), None
