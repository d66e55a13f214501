"""From the documents of a step to this rank's packs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch.distributed as dist

from finetune_trainer.packing.assignment import PackAssignment, Table, assign_singly, balance_by_cost, balance_by_prefix
from finetune_trainer.packing.documents import FILLER, Document, Indices
from finetune_trainer.packing.packs import Pack, common_prefixes, pack_documents, prefix_order, shard_documents


@dataclass(frozen=True)
class Layout:
    causal: bool = True
    packing: bool = True
    share_prefixes: bool = False
    context_group: dist.ProcessGroup | None = None

    def pack(self, documents: Sequence[Document]) -> Pack:
        documents = documents or [FILLER]
        if self.context_group is not None:
            return shard_documents(documents, self.context_group, causal=self.causal)
        return pack_documents(documents, share_prefixes=self.share_prefixes)

    def packs(self, lengths: Indices, read: Callable[[int], Document], table: Table, rank: int) -> list[Pack]:
        """Every rank computes the same deal, and builds only its own packs."""
        return [
            self.pack([read(index) for index in hand]) for hand in self._deal(lengths, read, table)[rank :: table.ranks]
        ]

    def _deal(self, lengths: Indices, read: Callable[[int], Document], table: Table) -> PackAssignment:
        if not self.packing:
            return assign_singly(lengths, table.ranks)
        if self.share_prefixes:
            documents = [read(index) for index in range(len(lengths))]
            order = prefix_order(documents)
            shared = common_prefixes([documents[index] for index in order])
            return [[order[place] for place in hand] for hand in balance_by_prefix(lengths[order], shared, table)]
        if self.context_group is not None:
            lengths = lengths + -lengths % (2 * self.context_group.size())
        return balance_by_cost(lengths, table)
