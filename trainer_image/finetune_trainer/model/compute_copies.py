"""Unsharded copies, in the compute dtype, of the trained weights that FSDP does not gather and cast.

Without FSDP that means all trained weights, and under FSDP the few that must stay in fp32. Between steps the modules
hold the fp32 master weights, which are what the optimizer, checkpoints and the export see.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from finetune_trainer.base.mesh import Axis
from finetune_trainer.model.parameters import Slot, gathered, local_shard

_BUCKET_VALUES = 2**21
"""The bucket size in elements. Smaller gradients, such as those of adapters and norms, are accumulated together."""


class ComputeCopies:
    def __init__(self) -> None:
        self.dtypes: Mapping[Slot, torch.dtype] = {}
        """The weights to copy, and the type of each copy."""
        self._copies: dict[nn.Parameter, nn.Parameter] = {}
        self._bucket: dict[nn.Parameter, torch.Tensor] = {}
        """The copies' gradients that have not yet been added to the master weights' gradients."""
        self._bucket_values = 0

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Collective. Swaps the copies into the model for a step's forward and backward passes, or an evaluation."""
        masters = {slot: getattr(*slot) for slot in self.dtypes}
        for slot, master in masters.items():
            if master not in self._copies:
                self._copies[master] = self._empty_copy(master, self.dtypes[slot])
        self._refresh()
        for (module, name), master in masters.items():
            module._parameters[name] = self._copies[master]  # `setattr` is slow for hundreds of weights a step.
        try:
            yield
        finally:
            self._empty_bucket()
            for (module, name), master in masters.items():
                module._parameters[name] = master

    def reduce_gradients(self, world: Axis) -> None:
        """Gives each sharded master weight its shard of the mean gradient over ranks, as FSDP does for the others."""
        sharded = {master: copy for master, copy in self._copies.items() if isinstance(master, DTensor)}
        if not sharded:
            return
        # A weight that no rank used gets no gradient, as on a single rank. Weight decay would otherwise move it.
        used_by_rank = world.all_gather([copy.grad is not None for copy in sharded.values()])
        for (master, copy), used in zip(sharded.items(), zip(*used_by_rank, strict=True), strict=True):
            if any(used):
                own = torch.zeros_like(copy) if copy.grad is None else copy.grad
                master.grad = local_shard(world.sum_(own) / world.size, master.device_mesh)
                copy.grad = None

    @torch.no_grad()
    def _refresh(self) -> None:
        if self._copies:
            whole = [gathered(master) if isinstance(master, DTensor) else master for master in self._copies]
            torch._foreach_copy_(list(self._copies.values()), whole)

    def _empty_copy(self, master: nn.Parameter, dtype: torch.dtype) -> nn.Parameter:
        copy = nn.Parameter(torch.empty(master.shape, dtype=dtype, device=master.device))
        if not isinstance(master, DTensor):
            copy.register_post_accumulate_grad_hook(partial(self._take_gradient, master))
        return copy

    def _take_gradient(self, master: nn.Parameter, copy: torch.Tensor) -> None:
        """Moves a copy's gradient to its master weight, so that micro-batches are summed in fp32.

        A large half-precision gradient is freed at once, and small ones wait in the bucket.
        """
        gradient, copy.grad = copy.grad, None
        assert gradient is not None
        if gradient.numel() >= _BUCKET_VALUES:
            _add_gradients({master: gradient})
            return
        if master in self._bucket or self._bucket_values >= _BUCKET_VALUES:
            self._empty_bucket()
        self._bucket[master] = gradient
        self._bucket_values += gradient.numel()

    def _empty_bucket(self) -> None:
        bucket, self._bucket, self._bucket_values = self._bucket, {}, 0
        if bucket:
            _add_gradients(bucket)


def _add_gradients(gradients: Mapping[nn.Parameter, torch.Tensor]) -> None:
    """Adds each gradient to its master weight's gradient, batching the work into few kernel launches."""
    terms = list(gradients.values())
    # On a GPU, `_foreach_add_` launches a kernel for each tensor unless the types agree, so the terms are cast first.
    if len(terms) > 1:
        cast = [torch.empty_like(master) for master in gradients]
        torch._foreach_copy_(cast, terms)
        terms = cast
    sums, added = [], []
    for master, term in zip(gradients, terms, strict=True):
        if master.grad is None:
            master.grad = term.float()
        else:
            sums.append(master.grad)
            added.append(term)
    if sums:
        torch._foreach_add_(sums, added)
