"""Turns the examples of a step into this rank's micro-batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
import torch.distributed as dist

from finetune_trainer.base.mesh import Axis
from finetune_trainer.packing.balancing import (
    MicroBatchIndices,
    PackingBudget,
    assign_singly,
    balance_by_cost,
    balance_by_prefix,
    balance_whole_groups,
)
from finetune_trainer.packing.documents import FILLER, Document, Indices
from finetune_trainer.packing.packs import (
    Pack,
    common_prefixes,
    pack_documents,
    prefix_order,
    shard_documents,
    tokens_when_split,
)
from finetune_trainer.packing.values import NamedValues

ReadExample = Callable[[int], Sequence[Document]]
"""A function that returns the documents of the example at an index."""


@dataclass(frozen=True)
class MicroBatch:
    """The examples that go through one backward pass together."""

    examples: Sequence[Sequence[Document]]
    """The documents of each example. This is empty on an idle rank."""
    sequences_per_example: int
    packs: Sequence[Pack]
    """One pack of all documents, or one for each document if the model cannot be packed."""
    values: NamedValues
    example_indices: Sequence[int] = ()
    """The index of each example in the step's batch."""

    def map_tensors(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        packs = [pack.map_tensors(convert) for pack in self.packs]
        return replace(self, packs=packs, values=self.values.map_tensors(convert))


@dataclass(frozen=True)
class Packer:
    """How documents are laid into packs."""

    causal: bool = True
    """Whether the model's attention is causal, which decides the keys that a context-parallel chunk needs."""
    packing: bool = True
    share_prefixes: bool = False
    context_group: dist.ProcessGroup | None = None

    def micro_batches(
        self, lengths: Indices, read: ReadExample, budget: PackingBudget, rank: int, groups: Indices | None = None
    ) -> list[MicroBatch]:
        """Returns this rank's micro-batches. `lengths` is [examples, sequences].

        Every rank computes the same assignment, and builds only its own micro-batches. Examples with the same number in
        `groups` have one prompt, and stay in one pack where they can.
        """
        own = self._assign(lengths, read, budget, groups)[rank :: budget.ranks]
        return [
            replace(self.micro_batch(list(map(read, indices)), lengths.shape[1]), example_indices=indices)
            for indices in own
        ]

    def micro_batch(self, examples: Sequence[Sequence[Document]], sequences_per_example: int) -> MicroBatch:
        # Under FSDP every rank must make the same number of forward passes, so an idle rank gets a filler
        # document for each sequence of an example.
        documents = [document for example in examples for document in example] or [FILLER] * sequences_per_example
        groups = [documents] if self.packing else [[document] for document in documents]
        return MicroBatch(
            examples, sequences_per_example, [self._pack(group) for group in groups], NamedValues.of(examples)
        )

    def _pack(self, documents: Sequence[Document]) -> Pack:
        if self.context_group is not None:
            return shard_documents(
                documents, self.context_group, causal=self.causal, share_prefixes=self.share_prefixes
            )
        return pack_documents(documents, share_prefixes=self.share_prefixes)

    def _assign(
        self, lengths: Indices, read: ReadExample, budget: PackingBudget, groups: Indices | None
    ) -> MicroBatchIndices:
        if not self.packing:
            return assign_singly(lengths.sum(axis=1), budget.ranks)
        ranks = Axis(self.context_group).size
        if ranks > 1:
            lengths = tokens_when_split(lengths, 0, ranks)
        if self.share_prefixes:
            return _assign_by_prefix(lengths.sum(axis=1), read, budget, groups, ranks)
        return balance_by_cost(lengths.sum(axis=1), budget)


def _assign_by_prefix(
    lengths: Indices, read: ReadExample, budget: PackingBudget, groups: Indices | None, context_ranks: int
) -> MicroBatchIndices:
    examples = [read(index) for index in range(len(lengths))]
    order = prefix_order([example[0] for example in examples])
    # In a pack, an example's first document follows the last one of the example before it.
    documents = [document for index in order for document in examples[index]]
    shared = common_prefixes(documents, is_split=context_ranks > 1)
    if context_ranks > 1:  # What sharing saves includes the difference in padding.
        unpadded = np.array([len(document) for document in documents])
        shared = tokens_when_split(unpadded, 0, context_ranks) - tokens_when_split(unpadded, shared, context_ranks)
    shared = shared.reshape(len(examples), -1)
    computed_alone = lengths[order] - shared[:, 1:].sum(axis=1)
    packs = None if groups is None else balance_whole_groups(computed_alone, shared[:, 0], groups[order], budget)
    return [
        [order[position] for position in pack]
        for pack in packs or balance_by_prefix(computed_alone, shared[:, 0], budget)
    ]
