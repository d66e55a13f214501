"""Collectives on small Python values. They use gloo on the host, so they never wait for a GPU."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

T = TypeVar("T")

_TIMEOUT = timedelta(days=1)
"""Long, because the launcher's watchdog ends a stalled run and says more about the cause than a timeout would."""


class Peers:
    """A process group of all ranks. Building one is collective, and so is every method."""

    def __init__(self) -> None:
        self.group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=_TIMEOUT))
        self.rank = self.group.rank()
        self.size = self.group.size()
        self.is_rank_zero = self.rank == 0

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether it is true on at least one rank."""
        counts = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(counts, group=self.group)
        return [count > 0 for count in counts.tolist()]

    def compute_on_rank_zero(self, compute: Callable[[], T]) -> T:
        """Call `compute` on rank 0 only, and return its result on every rank."""
        values = [compute() if self.is_rank_zero else None]
        dist.broadcast_object_list(values, src=0, group=self.group)
        return cast(T, values[0])

    def gather_on_rank_zero(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and an empty list on the others."""
        values: list[Any] | None = [None] * self.size if self.is_rank_zero else None
        dist.gather_object(value, values, dst=0, group=self.group)
        return values or []

    def all_gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def barrier(self) -> None:
        self.any(False)
