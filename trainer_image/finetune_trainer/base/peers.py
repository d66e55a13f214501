"""Small messages between ranks. They go over the host network, so they never wait for a GPU."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

T = TypeVar("T")

_TIMEOUT = timedelta(days=1)
"""The launcher's watchdog bounds every wait, and names the cause better."""


class Peers:
    """All ranks. Building one, and every method, is collective."""

    def __init__(self) -> None:
        self.group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=_TIMEOUT))
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.is_first = self.rank == 0

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether some rank has raised it."""
        votes = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(votes, group=self.group)
        return [count > 0 for count in votes.tolist()]

    def from_first(self, compute: Callable[[], T]) -> T:
        values = [compute() if self.is_first else None]
        dist.broadcast_object_list(values, src=0, group=self.group)
        return cast(T, values[0])

    def to_first(self, value: T) -> list[T]:
        """Empty on the other ranks."""
        values: list[Any] = [None] * self.size if self.is_first else []
        dist.gather_object(value, values if self.is_first else None, dst=0, group=self.group)
        return values

    def to_all(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def barrier(self) -> None:
        self.any(False)
