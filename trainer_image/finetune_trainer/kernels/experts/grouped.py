"""The grouped matmuls that experts are made of, and their implementation by torch's own operations."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers.integrations import moe


class Routing(NamedTuple):
    """The slots, sorted by expert. Those of one expert keep their order, so every sum over them is reproducible."""

    slots: Tensor
    tokens: Tensor
    """The token of each sorted slot."""
    ends: Tensor
    """Where each expert's rows end, as int32."""
    token_count: int


class Rows(NamedTuple):
    """A matrix with a row for each sorted slot. With `picks` it stands for `values[picks]`, which is never made."""

    values: Tensor
    picks: Tensor | None = None


class GroupedMatmuls(ABC):
    """Nothing here is differentiable. A stack is [experts, inputs, outputs], in either memory layout."""

    @abstractmethod
    def route(self, top_k_index: Tensor, experts: int) -> Routing: ...

    @abstractmethod
    def gather(self, tokens: Tensor, routing: Routing) -> Rows:
        """Returns the row of each sorted slot's token."""

    @abstractmethod
    def multiply(
        self,
        rows: Rows,
        stack: Tensor,
        routing: Routing,
        *,
        scale: float = 1,
        low_rank: tuple[Tensor, Tensor] | None = None,
        bias: Tensor | None = None,
        unsort: bool = False,
    ) -> Tensor:
        """Returns `scale * rows @ stack + low_rank[0] @ low_rank[1] + bias`, each row with its own expert's weights.

        With `unsort` the result is in the order of the slots.
        """

    @abstractmethod
    def outer(self, left: Rows, right: Rows, routing: Routing) -> Tensor:
        """Returns the stack of `left.T @ right` over each expert's rows, which is zero for an idle expert."""


class TorchMatmuls(GroupedMatmuls):
    """torch has a grouped kernel only for bf16 on Hopper and data-centre Blackwell.

    Elsewhere it reads `ends` back from the device, and launches a matmul for each expert.
    """

    def route(self, top_k_index: Tensor, experts: int) -> Routing:
        ids, slots = top_k_index.flatten().sort(stable=True)
        ends = torch.searchsorted(ids, torch.arange(experts, device=ids.device), right=True, out_int32=True)
        return Routing(slots, slots // top_k_index.size(1), ends, len(top_k_index))

    def gather(self, tokens: Tensor, routing: Routing) -> Rows:
        return Rows(tokens.index_select(0, routing.tokens))

    def multiply(
        self,
        rows: Rows,
        stack: Tensor,
        routing: Routing,
        *,
        scale: float = 1,
        low_rank: tuple[Tensor, Tensor] | None = None,
        bias: Tensor | None = None,
        unsort: bool = False,
    ) -> Tensor:
        if not len(rows.values):
            return rows.values.new_empty(0, stack.size(2))
        output: Tensor = moe._grouped_mm(rows.values, stack, routing.ends)
        if scale != 1:
            output *= scale
        if low_rank:
            output += moe._grouped_mm(*low_rank, routing.ends)
        if bias is not None:
            output += bias[torch.searchsorted(routing.ends, torch.arange(len(output), device=bias.device), right=True)]
        return torch.empty_like(output).index_copy_(0, routing.slots, output) if unsort else output

    def outer(self, left: Rows, right: Rows, routing: Routing) -> Tensor:
        if not len(left.values):
            return left.values.new_zeros(len(routing.ends), left.values.size(1), right.values.size(1))
        return functional.grouped_mm(left.values.T, right.values, offs=routing.ends)
