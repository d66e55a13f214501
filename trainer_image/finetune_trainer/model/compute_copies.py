"""Whole copies, in the type that they compute in, of the trained weights that FSDP does not gather and cast.

Those are all trained weights on a single rank without FSDP, and under FSDP the few that must stay in fp32. Between
steps the modules hold the fp32 masters, which are what the optimizer, checkpoints and the export see.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from finetune_trainer.base.mesh import Axis
from finetune_trainer.model.parameters import Slot, own_share


class ComputeCopies:
    def __init__(self) -> None:
        self.dtypes: Mapping[Slot, torch.dtype] = {}
        """The weights to copy, and the type of each copy."""
        self._copies: dict[nn.Parameter, nn.Parameter] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Spans a step's forward and backward passes, or an evaluation. Collective."""
        masters = {slot: getattr(*slot) for slot in self.dtypes}
        for slot, master in masters.items():
            if master not in self._copies:
                self._copies[master] = _empty_copy(master, self.dtypes[slot])
        self._refresh()
        for slot, master in masters.items():
            setattr(*slot, self._copies[master])
        try:
            yield
        finally:
            for slot, master in masters.items():
                setattr(*slot, master)

    def reduce_gradients(self, world: Axis) -> None:
        """Gives each sharded master its share of the ranks' mean gradient, as FSDP does for the other weights."""
        sharded = {master: copy for master, copy in self._copies.items() if isinstance(master, DTensor)}
        if not sharded:
            return
        # A weight that no rank used gets no gradient, as on a single rank. Weight decay would otherwise move it.
        used_by_rank = world.all_gather([copy.grad is not None for copy in sharded.values()])
        for (master, copy), used in zip(sharded.items(), zip(*used_by_rank, strict=True), strict=True):
            if any(used):
                own = torch.zeros_like(copy) if copy.grad is None else copy.grad
                master.grad = own_share(world.sum_(own) / world.size, master.device_mesh)
                copy.grad = None

    @torch.no_grad()
    def _refresh(self) -> None:
        if self._copies:
            whole = [master.full_tensor() if isinstance(master, DTensor) else master for master in self._copies]
            torch._foreach_copy_(list(self._copies.values()), whole)


def _empty_copy(master: nn.Parameter, dtype: torch.dtype) -> nn.Parameter:
    copy = nn.Parameter(torch.empty(master.shape, dtype=dtype, device=master.device))
    if not isinstance(master, DTensor):
        copy.register_post_accumulate_grad_hook(partial(_move_gradient, master))
    return copy


def _move_gradient(master: nn.Parameter, copy: torch.Tensor) -> None:
    """Micro-batches are summed in fp32, and each half-precision gradient is freed as soon as it exists."""
    assert copy.grad is not None
    if master.grad is None:
        master.grad = copy.grad.float()
    else:
        master.grad += copy.grad
    copy.grad = None
