"""Gathers per-token tensors from other documents or ranks, and sends the gradients back to their owners."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from finetune_trainer.base.mesh import all_gather_into, reduce_scatter_into


def gather_tokens(own: torch.Tensor, indices: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
    """All-gathers `own` over the group, and selects the tokens at the indices `indices`, which may repeat."""
    selected: torch.Tensor = _GatherTokens.apply(own, indices, group)  # type: ignore[no-untyped-call]
    return selected


@contextmanager
def gathered_without_saving(
    own: torch.Tensor, indices: torch.Tensor, group: dist.ProcessGroup | None
) -> Iterator[torch.Tensor]:
    """Yields the result of `gather_tokens` without saving it for the backward pass, which gathers it again.

    Otherwise every rank would hold every layer's keys for the whole document, and memory would not fall with context
    parallelism. Unlike activation checkpointing, this does not run the kernel twice.
    """
    selected = gather_tokens(own, indices, group)
    identity = id(selected)  # The hooks outlive this call, so they must not refer to the tensor itself.
    gather_again = cache(lambda: gather_tokens(own.detach(), indices, group))

    def pack(tensor: torch.Tensor) -> Any:
        if id(tensor._base) == identity:
            return tensor.size(), tensor.stride(), tensor.storage_offset()
        return tensor.detach()

    def unpack(saved: Any) -> Any:
        return saved if isinstance(saved, torch.Tensor) else gather_again().as_strided(*saved)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield selected


class _GatherTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, indices: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
        gathered = own
        if group is not None:
            gathered = own.new_empty(group.size() * own.size(0), *own.shape[1:])
            all_gather_into(gathered, own.contiguous(), group)
        ctx.indices, ctx.group, ctx.own_shape, ctx.gathered_shape = indices, group, own.shape, gathered.shape
        return gathered.index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (gradient,) = gradients
        # One token's gradient can be a sum of hundreds of terms, which is too many to add in half precision.
        own = gathered = gradient.new_zeros(ctx.gathered_shape, dtype=torch.float32)
        gathered.index_add_(0, ctx.indices, gradient.float())
        if ctx.group is not None:
            own = gathered.new_empty(ctx.own_shape)
            reduce_scatter_into(own, gathered, group=ctx.group)
        return own.to(gradient.dtype), None, None
