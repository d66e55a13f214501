"""Three ways to lay documents end to end (THD): plainly, with shared prefixes, or in shards across ranks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist

from finetune_trainer.data.examples import IGNORED, common_length, shared_when_split
from finetune_trainer.packing.documents import Document, Indices
from finetune_trainer.packing.images import PackImages, pack_images
from finetune_trainer.packing.segments import Segments

# Below this, copying the prefix's keys costs more than computing it again.
MIN_SHARED_PREFIX = 8
_MIN_KEY_BATCH_FRACTION = 1 / 16
"""The fraction of all keys that a batch of segments may always have, which limits the number of all-gathers."""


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


def common_prefixes(documents: Sequence[Document], *, is_split: bool = False) -> Indices:
    """Returns the length of the prefix that each document shares with the one before it, or 0 if that is too short.

    `is_split` says that the documents are split among context-parallel ranks.
    """
    shared = np.zeros(len(documents), np.int64)
    for index, (before, document) in enumerate(pairwise(documents), start=1):
        shared[index] = common_length(before.identity, document.identity)
    if is_split:
        shared = shared_when_split(shared, np.array([len(document) for document in documents]))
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


def tokens_when_split(lengths: Indices, shared: Indices | int, ranks: int) -> Indices:
    """Returns the tokens that all ranks together compute of each document, with the padding of `shard_documents`."""
    own = lengths - shared
    padded: Indices = own + -own % np.where(shared, ranks, 2 * ranks)
    return padded


def shard_documents(
    documents: Sequence[Document], group: dist.ProcessGroup, *, causal: bool, share_prefixes: bool = False
) -> Pack:
    """Returns this rank's shard of the documents, for context parallelism.

    A document is cut into two chunks for each rank. Rank r of n takes chunks r and 2n - 1 - r, of which the early one
    attends to few keys and the late one to many. What follows a shared prefix is cut into one chunk for each rank,
    because all its tokens attend to many keys, and a second chunk would need another copy of them.

    Padding goes at the end of each document, where no causal query sees it, and is left out of bidirectional keys.
    """
    rank, ranks = group.rank(), group.size()
    lengths = np.array([len(document) for document in documents])
    shared = common_prefixes(documents, is_split=True) if share_prefixes else np.zeros_like(lengths)
    sizes = tokens_when_split(lengths, shared, ranks) // ranks
    tokens_per_rank, ascending = int(sizes.sum()), np.arange(ranks)
    indices: list[Indices] = []
    chunks: list[Indices] = []
    keys: list[Indices] = []
    positions: list[Indices] = []
    for length, prefix, size, used, sharers in zip(
        lengths, shared, sizes, sizes.cumsum() - sizes, np.cumsum(shared > 0), strict=True
    ):
        # The ranks take turns at the last chunk after a shared prefix, which has the most keys.
        turns = [ascending, ascending[::-1]]
        owners = np.array([turns[sharers % 2]] if prefix else turns)
        slots = used + np.arange(size).reshape(len(owners), 1, size // len(owners))
        own_indices = (owners[:, :, None] * tokens_per_rank + slots).ravel()
        padded_indices = np.concatenate([indices[-1][:prefix], own_indices]) if prefix else own_indices
        indices.append(padded_indices[:length])
        positions.append(prefix + np.flatnonzero(own_indices // tokens_per_rank == rank))
        for chunk in np.split(positions[-1], len(owners)) if size else ():
            chunks.append(chunk)
            keys.append(padded_indices[: chunk[-1] + 1] if causal else indices[-1])
    segments = Segments.of(list(map(len, chunks)), list(map(len, keys)), np.concatenate(keys), group)
    if shared.any():
        computed = sizes > 0
        starts = _batch_starts(lengths[computed], np.where(shared, 1, 2)[computed], ranks * tokens_per_rank)
        segments = replace(segments, batch_starts=starts)
    return _assemble(documents, indices, positions, segments, first_index=rank * tokens_per_rank)


def _batch_starts(lengths: Indices, segment_counts: Indices, tokens: int) -> tuple[int, ...]:
    """Groups documents so that a group has no more keys than the pack has tokens, and returns each one's first segment.

    A rank needs about as many keys of a document as that is long. Using the length gives every rank the same groups.
    """
    limit = max(tokens, lengths.sum() * _MIN_KEY_BATCH_FRACTION)
    starts, keys = [], math.inf
    for length, first_segment in zip(lengths, segment_counts.cumsum() - segment_counts, strict=True):
        keys += length
        if keys > limit:
            starts.append(int(first_segment))
            keys = length
    return tuple(starts)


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
