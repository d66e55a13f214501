"""The grouped matmuls that experts are made of, and their implementation by torch's own operations."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers.integrations import moe

_MOST_COPIED_BYTES = 2**28
_ALIGNED_COLUMNS = 64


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
        # Each step below needs a second matrix of the output's size, for which the memory estimate has no room. So a
        # large output is finished a few columns at a time.
        width = max(_MOST_COPIED_BYTES // (len(output) * output.itemsize * _ALIGNED_COLUMNS), 1) * _ALIGNED_COLUMNS
        is_whole = width >= output.size(1)
        for start in range(0, output.size(1), width):
            columns = slice(start, start + width)
            part = output[:, columns]
            if low_rank:
                low, up = low_rank  # The start-up check gives the kernel only dense stacks, so a slice is copied.
                part += moe._grouped_mm(low, up if is_whole else up[:, :, columns].contiguous(), routing.ends)
            if bias is not None:
                ids = torch.searchsorted(routing.ends, torch.arange(len(part), device=part.device), right=True)
                part += bias[ids, columns]
            if unsort and is_whole:
                return torch.empty_like(output).index_copy_(0, routing.slots, output)
            if unsort:
                part.index_copy_(0, routing.slots, part.clone())
        return output

    def outer(self, left: Rows, right: Rows, routing: Routing) -> Tensor:
        if not len(left.values):
            return left.values.new_zeros(len(routing.ends), left.values.size(1), right.values.size(1))
        return functional.grouped_mm(left.values.T, right.values, offs=routing.ends)
