"""Rounding a merged weight to the type of the base's files without losing the adapter's update.

A base in bf16 lies exactly on that type's grid, so rounding to the nearest value erases every update of less than half
a grid step. After a short run, or one at a low learning rate, that is most of them.
"""

from functools import cache

import torch
from torch import Tensor

_LARGEST_LOST_SHARE = 0.1
_CHUNK = 2**22


def add_and_round(base: Tensor, update: Tensor, dtype: torch.dtype) -> Tensor:
    """`base + update` in `dtype`. The result is the same in every run and layout."""
    result = torch.empty(base.shape, dtype=dtype, device=base.device)
    chunks = (tensor.reshape(-1).split(_CHUNK) for tensor in (result, base, update))
    for rounded, own_base, given_update in zip(*chunks, strict=True):
        own_update = given_update.float()  # PEFT gives the update of a stack of experts in the stack's type.
        exact = own_base.float() + own_update
        rounded.copy_(exact)
        lost = exact - rounded
        if lost @ own_update > _LARGEST_LOST_SHARE * (own_update @ own_update):
            # Stochastic rounding keeps the update on average: the nearer the other neighbour is, the likelier it is.
            other = torch.nextafter(rounded, (lost.sign() * torch.inf).to(dtype))
            draws = _uniform_draws()[: len(exact)].to(exact.device)
            rounded.copy_(torch.where(draws < lost / (other.float() - rounded), other, rounded))
    return result


@cache
def _uniform_draws() -> Tensor:
    return torch.rand(_CHUNK, generator=torch.Generator().manual_seed(0))
