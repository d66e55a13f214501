"""Rounds a merged weight to the dtype of the base's files without losing the adapter's update.

A bf16 base is exactly representable in bf16, so rounding to nearest erases every update of less than half a unit in the
last place. After a short run, or one at a low learning rate, that is most of the updates.
"""

from functools import cache

import torch
from torch import Tensor

_MAX_LOST_FRACTION = 0.1
_CHUNK = 2**22


def add_and_round(base: Tensor, update: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `base + update` in `dtype`. The result is the same in every run and layout."""
    result = torch.empty(base.shape, dtype=dtype, device=base.device)
    chunks = (tensor.reshape(-1).split(_CHUNK) for tensor in (result, base, update))
    for rounded, own_base, given_update in zip(*chunks, strict=True):
        own_update = given_update.float()  # PEFT gives the update of a stack of experts in the stack's type.
        exact = own_base.float() + own_update
        rounded.copy_(exact)
        lost = exact - rounded
        if lost @ own_update > _MAX_LOST_FRACTION * (own_update @ own_update):
            # Stochastic rounding keeps the update on average. It picks the other neighbouring value with a probability
            # that grows as the exact sum gets closer to it.
            other = torch.nextafter(rounded, (lost.sign() * torch.inf).to(dtype))
            draws = _uniform_draws()[: len(exact)].to(exact.device)
            rounded.copy_(torch.where(draws < lost / (other.float() - rounded), other, rounded))
    return result


@cache
def _uniform_draws() -> Tensor:
    return torch.rand(_CHUNK, generator=torch.Generator().manual_seed(0))
