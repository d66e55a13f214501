"""The ways in which an adapter changes a weight."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class LowRank:
    down: Tensor
    up: Tensor
    scaling: float
    transposed: bool
    """Whether the weight is [inputs, outputs], as in embeddings and GPT-2's layers."""

    @property
    def rank(self) -> int:
        return len(self.down)

    def fits(self, shape: torch.Size) -> bool:
        product = (len(self.up), self.down.size(1))
        matrix = (*shape[:1], math.prod(shape[1:]))
        return self.up.size(1) == len(self.down) and matrix == (product[::-1] if self.transposed else product)

    def applied_to(self, weight: Tensor) -> Tensor:
        change = self.up.to(weight) @ self.down.to(weight) * self.scaling
        return weight + (change.T if self.transposed else change).reshape(weight.shape)

    def untransposed(self) -> "LowRank":
        return LowRank(self.up.T, self.down.T, self.scaling, transposed=False) if self.transposed else self

    def as_token_rows(self) -> "TokenRows | None":
        """Returns the same change as TokenRows if one factor only selects embedding rows, as in our own exports."""
        selector, changes = (self.down, self.up.T) if self.transposed else (self.up.T, self.down)
        ranks, ids = selector.nonzero(as_tuple=True)
        if not (selector[ranks, ids] == 1).all() or len(ids) > min(len(ranks.unique()), len(ids.unique())):
            return None
        return TokenRows(ids.tolist(), changes[ranks] * self.scaling, are_differences=True)


@dataclass(frozen=True)
class ExpertLowRank:
    """An update for each expert of a stack, as PEFT lays them out."""

    down: Tensor
    """LoRA's A, as [experts x rank, inputs]."""
    up: Tensor
    """LoRA's B, as [outputs, rank x experts]."""
    scaling: float
    experts: int
    transposed: bool
    """Whether the stack is [experts, inputs, outputs]."""

    @property
    def rank(self) -> int:
        return len(self.down) // self.experts

    def fits(self, shape: torch.Size) -> bool:
        product = (len(self.up), self.down.size(1))
        has_one_rank = self.up.size(1) == len(self.down) == self.rank * self.experts
        return has_one_rank and tuple(shape[1:]) == (product[::-1] if self.transposed else product)

    def applied_to(self, weight: Tensor) -> Tensor:
        down = self.down.to(weight).unflatten(0, (self.experts, -1))
        up = self.up.to(weight).unflatten(1, (-1, self.experts)).permute(2, 0, 1)
        change: Tensor = up @ down * self.scaling
        return weight + (change.mT if self.transposed else change)


@dataclass(frozen=True)
class PerExpertLowRank:
    """Updates for experts that were linear layers of their own, and are now a stack of [experts, outputs, inputs]."""

    updates: dict[tuple[int, int], LowRank]
    """The updates, keyed by (expert, part)."""
    parts: int
    """The number of layers whose outputs the stack concatenates, such as two for gate and up."""

    def fits(self, shape: torch.Size) -> bool:
        part = torch.Size([shape[1] // self.parts, shape[2]])
        return all(expert < shape[0] and update.fits(part) for (expert, _), update in self.updates.items())

    def applied_to(self, weight: Tensor) -> Tensor:
        parts: Tensor = weight.unflatten(1, (self.parts, -1)).clone()
        for index, update in self.updates.items():
            parts[index] = update.applied_to(parts[index])
        return parts.flatten(1, 2)


@dataclass(frozen=True)
class Magnitudes:
    """DoRA scales each output's weights to a learned length, once the low-rank update has been added."""

    lengths: Tensor
    transposed: bool

    def fits(self, shape: torch.Size) -> bool:
        return len(self.lengths) == shape[1 if self.transposed else 0]

    def applied_to(self, weight: Tensor) -> Tensor:
        outputs = weight.T if self.transposed else weight.flatten(1)
        scaled: Tensor = outputs * (self.lengths.to(weight) / outputs.norm(dim=1))[:, None]
        return scaled.T if self.transposed else scaled.reshape(weight.shape)


@dataclass(frozen=True)
class TokenRows:
    ids: list[int]
    values: Tensor
    are_differences: bool

    def fits(self, shape: torch.Size) -> bool:
        return max(self.ids, default=0) < shape[0] and self.values.shape == (len(self.ids), *shape[1:])

    def applied_to(self, weight: Tensor) -> Tensor:
        ids = torch.tensor(self.ids, dtype=torch.int64, device=weight.device)
        put = weight.index_add if self.are_differences else weight.index_copy
        return put(0, ids, self.values.to(weight))


@dataclass(frozen=True)
class Replacement:
    """A bias, a weight of PEFT's `modules_to_save`, or a table that PEFT saved because the vocabulary was resized."""

    value: Tensor
    is_own_copy: bool = field(compare=False)
    """Whether it is one of `modules_to_save`, which PEFT trains apart from any weight that it is tied to."""

    def fits(self, shape: torch.Size) -> bool:
        return self.value.shape == shape

    def applied_to(self, weight: Tensor) -> Tensor:
        return self.value.to(weight)


Change = LowRank | ExpertLowRank | PerExpertLowRank | Magnitudes | TokenRows | Replacement
