"""Three ways to lay documents end to end (THD): plainly, with shared prefixes, or in zigzag shards across ranks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist

from finetune_trainer.data.examples import IGNORED, common_length
from finetune_trainer.packing.documents import Document, Indices
from finetune_trainer.packing.images import PackImages, pack_images
from finetune_trainer.packing.segments import Segments

# Below this, copying the prefix's keys costs more than computing it again.
MIN_SHARED_PREFIX = 8


@dataclass(frozen=True)
class Pack:
    """One rank's input to one forward pass.

    Under context parallelism, a token's index in the pack runs through the ranks' shards in rank order.
    """

    tokens: torch.Tensor
    positions: torch.Tensor
    targets: torch.Tensor
    predictor_indices: torch.Tensor
    """The local index of the token that predicts each target. A token of a shared prefix can appear several times."""
    target_indices: torch.Tensor
    """The index of each target among all the documents' targets. Under context parallelism a rank has only some."""
    target_count: int
    """How many targets all the documents have."""
    segments: Segments
    document_lengths: tuple[int, ...]
    """The lengths without the padding that context parallelism adds."""
    pack_indices: torch.Tensor
    """For each token of the concatenated documents, its index in the pack across the context group."""
    source_indices: torch.Tensor
    """For each token that this rank holds, its index in the concatenated documents."""
    images: PackImages | None

    def map_tensors(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        """Returns a copy with `convert` applied to every tensor, to pin them or move them to a device."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        tensors: dict[str, Any] = {name: convert(value) for name, value in values.items() if torch.is_tensor(value)}
        images = self.images and self.images.map_tensors(convert)
        return replace(self, segments=self.segments.map_tensors(convert), images=images, **tensors)


def common_prefixes(documents: Sequence[Document]) -> Indices:
    """Returns the length of the prefix that each document shares with the one before it, or 0 if that is too short."""
    shared = np.zeros(len(documents), np.int64)
    for index, (before, document) in enumerate(pairwise(documents), start=1):
        shared[index] = common_length(before.identity, document.identity)
    return np.where(shared >= MIN_SHARED_PREFIX, shared, 0)


def prefix_order(documents: Sequence[Document]) -> list[int]:
    """Returns an order of the documents in which those with a common prefix are adjacent."""
    return sorted(range(len(documents)), key=lambda index: documents[index].identity.tobytes())


def pack_documents(documents: Sequence[Document], *, share_prefixes: bool = False) -> Pack:
    shared = common_prefixes(documents) if share_prefixes else np.zeros(len(documents), np.int64)
    indices: list[Indices] = []
    used = 0
    for document, prefix in zip(documents, shared, strict=True):
        own = np.arange(used, used + len(document) - prefix)
        indices.append(np.concatenate([indices[-1][:prefix], own]) if prefix else own)
        used += len(own)
    positions = [np.arange(prefix, len(document)) for document, prefix in zip(documents, shared, strict=True)]
    computed = [index for index, own in enumerate(positions) if len(own)]
    segments = Segments.of(
        query_lengths=[len(positions[index]) for index in computed],
        key_lengths=[len(indices[index]) for index in computed],
        key_indices=np.concatenate([indices[index] for index in computed]) if shared.any() else None,
    )
    return _assemble(documents, indices, positions, segments, first_index=0)


def zigzag_positions(length: int, rank: int, ranks: int) -> tuple[Indices, Indices]:
    """Returns the positions in chunks r and 2n - 1 - r of the padded document, for rank r of n.

    The early chunk attends to few keys and the late one to many, which balances the ranks.
    """
    chunk = math.ceil(length / (2 * ranks))
    early, late = rank * chunk, (2 * ranks - 1 - rank) * chunk
    return np.arange(early, early + chunk), np.arange(late, late + chunk)


def shard_documents(documents: Sequence[Document], group: dist.ProcessGroup, *, causal: bool) -> Pack:
    """Returns this rank's zigzag shard of the documents, for context parallelism.

    Padding goes at the end of each document, where no causal query sees it, and is left out of bidirectional keys.
    """
    rank, ranks = group.rank(), group.size()
    chunks = [zigzag_positions(len(document), rank, ranks) for document in documents]
    tokens_per_rank = sum(2 * len(early) for early, _ in chunks)
    indices: list[Indices] = []
    keys: list[Indices] = []
    used = 0
    for document, (early, late) in zip(documents, chunks, strict=True):
        chunk, offset = np.divmod(np.arange(2 * ranks * len(early)), len(early))
        owner = np.minimum(chunk, 2 * ranks - 1 - chunk)
        chunk_start = np.where(chunk < ranks, 0, len(early))  # A rank holds its late chunk after its early one.
        padded_indices = owner * tokens_per_rank + used + chunk_start + offset
        indices.append(padded_indices[: len(document)])
        keys += [padded_indices[: own[-1] + 1] if causal else indices[-1] for own in (early, late)]
        used += 2 * len(early)
    segments = Segments.of(
        query_lengths=[len(own) for own_chunks in chunks for own in own_chunks],
        key_lengths=[len(seen) for seen in keys],
        key_indices=np.concatenate(keys),
        group=group,
    )
    positions = [np.concatenate(own_chunks) for own_chunks in chunks]
    return _assemble(documents, indices, positions, segments, first_index=rank * tokens_per_rank)


def _assemble(
    documents: Sequence[Document],
    indices: list[Indices],
    positions: list[Indices],
    segments: Segments,
    first_index: int,
) -> Pack:
    """Builds the Pack from each document's layout.

    For each document, `indices` holds every token's index across the context group, and `positions` holds the positions
    that this rank computes.
    """
    lengths = np.array([len(document) for document in documents])
    # Padding repeats the last token and its position, so that it stays within any position embedding table.
    positions = [np.minimum(own, length - 1) for own, length in zip(positions, lengths, strict=True)]
    starts = lengths.cumsum() - lengths
    source_indices = np.concatenate([own + start for own, start in zip(positions, starts, strict=True)])
    pack_indices = np.concatenate(indices)
    targets = np.concatenate([document.targets for document in documents])
    local_indices = pack_indices - first_index
    trained = targets != IGNORED
    trained_here = trained & (local_indices >= 0) & (local_indices < len(source_indices))
    return Pack(
        tokens=torch.from_numpy(np.concatenate([document.tokens for document in documents])[source_indices]),
        positions=torch.from_numpy(np.concatenate(positions)),
        targets=torch.from_numpy(targets[trained_here]),
        predictor_indices=torch.from_numpy(local_indices[trained_here]),
        target_indices=torch.from_numpy(np.flatnonzero(trained_here[trained])),
        target_count=int(trained.sum()),
        segments=segments,
        document_lengths=tuple(lengths.tolist()),
        pack_indices=torch.from_numpy(pack_indices),
        source_indices=torch.from_numpy(source_indices),
        images=pack_images(documents, indices, source_indices, is_split=segments.group is not None),
    )
