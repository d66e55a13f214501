"""The sequence head's forward pass, once on packs for training and once with stock transformers for the checks.

A pack goes through the stock class too. Hooks give its backbone the pack, and reduce each document's hidden states to
one, so that the model's own head sees a batch of one-token sequences. No architecture needs code of its own here.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from finetune_trainer.attention.gathering import gather_tokens
from finetune_trainer.base.comparison import CheckFailed, stock_code, under_test
from finetune_trainer.base.mesh import Axis
from finetune_trainer.model.forward import Forward, ModelWithLoss, Pooling, logits_of, model_options
from finetune_trainer.packing.documents import FILLER, Document, Indices
from finetune_trainer.packing.packer import MicroBatch
from finetune_trainer.packing.packs import Pack, pack_documents
from finetune_trainer.packing.values import NamedValues


class PackedScores(Forward):
    """The Forward for training. Under context parallelism, `sequence_scores` is a collective."""

    def __init__(self, root: ModelWithLoss, micro_batch: MicroBatch) -> None:
        super().__init__(micro_batch.examples, micro_batch.sequences_per_example, micro_batch.values)
        self._root = root
        self._packs = micro_batch.packs

    def sequence_scores(self) -> Tensor:
        documents = [document for example in self.examples for document in example]
        packed = iter(documents or [FILLER] * self.sequences_per_example)
        scores = torch.cat([self._scores(pack, [next(packed) for _ in pack.document_lengths]) for pack in self._packs])
        return scores[: len(documents)].float().view(len(self.examples), self.sequences_per_example, scores.size(1))

    def _scores(self, pack: Pack, documents: Sequence[Document]) -> Tensor:
        root, context = self._root, Axis(pack.segments.group)
        if len(documents) == 1 and pack.segments.group is None:
            return root.logits(pack)[None]
        if root.pooling is None:
            raise NotImplementedError("its head reads neither the first token, nor the last, nor the mean of all")
        with root.attending(pack):
            scores = _pooled_scores(root.model, root.pooling, pack, documents)
        if context.size == 1:
            return scores
        # Every rank of the group runs the head on all documents, and their gradients are summed.
        return scores.detach().float() + (scores - scores.detach()).float() / context.size


class StockScores(Forward):
    """Runs one document at a time. Raises CheckFailed if stock transformers cannot run the model."""

    def __init__(self, model: Any, examples: Sequence[Sequence[Document]]) -> None:
        self._device = next(model.parameters()).device
        values = NamedValues.of(examples).map_tensors(lambda tensor: tensor.to(self._device))
        super().__init__(examples, len(examples[0]), values)
        self._model = model

    def sequence_scores(self) -> Tensor:
        tokens = (torch.from_numpy(own.tokens).to(self._device) for example in self.examples for own in example)
        with stock_code():
            scores = torch.stack([logits_of(self._model, own[None]) for own in tokens])
        return scores.float().view(len(self.examples), self.sequences_per_example, -1)


@torch.no_grad()
def find_pooling(model: Any, document: Document) -> Pooling | None:
    """Returns the pooling that reproduces a stock model's scores of a document, or None."""
    expected = StockScores(model, [[document]]).sequence_scores()[0]
    for pooling in get_args(Pooling):
        # A head that needs more than one hidden state for each document may raise. It then runs unpacked.
        with suppress(CheckFailed), under_test():
            found = _pooled_scores(model, pooling, pack_documents([document]), [document])
            if found.shape == expected.shape and torch.allclose(found, expected, rtol=1e-4, atol=1e-5):
                return pooling  # type: ignore[no-any-return]
    return None


def hidden_states(model: Any, tokens: Tensor) -> Tensor:
    """Takes tokens as [1, T], and returns the backbone's output as [T, hidden]."""
    backbone = model.base_model
    states: Tensor = backbone(input_ids=tokens, **model_options(backbone, tokens))[0]
    return states.squeeze(0)


def _pooled_scores(model: Any, pooling: Pooling, pack: Pack, documents: Sequence[Document]) -> Tensor:
    backbone, tokens = model.base_model, pack.tokens[None]
    inputs = {"input_ids": tokens, "position_ids": _position_ids(backbone, pack, documents)[None]}
    inputs |= model_options(backbone, tokens)
    config = model.config.get_text_config()
    pad = getattr(config, "pad_token_id", None)
    pool = partial(_pooled, pack, [read_positions(pooling, document.tokens, pad) for document in documents])
    placeholders = tokens.new_zeros(len(documents), 1)
    with (
        backbone.register_forward_pre_hook(lambda _, __, kwargs: ((), kwargs | inputs), with_kwargs=True),
        _pooling_hook(backbone, pool),
        _taking_batches(config) if pad is None else nullcontext(),
    ):
        scores: Tensor = model(input_ids=placeholders, attention_mask=torch.ones_like(placeholders)).logits
    return scores


def read_positions(pooling: Pooling, tokens: Indices, pad: int | None) -> Indices:
    """Returns the positions of a document whose hidden states the head averages."""
    if pooling == "mean":
        return np.arange(len(tokens))
    if pooling == "first":
        return np.zeros(1, np.int64)
    # As in stock transformers, pad tokens at the end are skipped, even if the pad token is also the end token.
    return np.array([np.flatnonzero(tokens != pad).max(initial=0)])


def _pooled(pack: Pack, positions: list[Indices], hidden: Tensor) -> Tensor:
    """Takes this rank's hidden states as [1, T, hidden], and returns each document's as [documents, 1, hidden]."""
    context, counts = Axis(pack.segments.group), np.array([len(own) for own in positions])
    starts = np.cumsum(pack.document_lengths) - pack.document_lengths
    owners = np.repeat(np.arange(len(positions)), counts)
    table = np.stack([np.concatenate(positions) + starts[owners], owners, counts[owners]])
    sources, documents, divisors = torch.from_numpy(table).to(hidden.device, non_blocking=True)
    indices = pack.pack_indices[sources] - context.rank * len(pack.tokens)
    held = indices.clamp(0, len(pack.tokens) - 1)
    terms = hidden.squeeze(0).index_select(0, held).float() * ((held == indices) / divisors)[:, None]
    pooled: Tensor = terms.new_zeros(len(positions), terms.size(1)).index_add(0, documents, terms)
    if context.size > 1:
        ranks = torch.arange(context.size, device=hidden.device)
        pooled = gather_tokens(pooled[None], ranks, pack.segments.group).sum(dim=0)
    return pooled.to(hidden.dtype)[:, None]


def _pooling_hook(backbone: Any, pool: Callable[[Tensor], Tensor]) -> RemovableHandle:
    """Pools the backbone's output. BERT's backbone ends in a pooler, which has to see the documents apart too."""
    pooler: nn.Module | None = getattr(backbone, "pooler", None)
    if pooler is not None and not hasattr(backbone, "encoder"):
        return pooler.register_forward_pre_hook(lambda _, inputs: pool(inputs[0]))
    last_layer: nn.Module = backbone if pooler is None else backbone.encoder
    return last_layer.register_forward_hook(partial(_replace_hidden_states, pool))


@contextmanager
def _taking_batches(config: Any) -> Iterator[None]:
    """Lends a pad token to a decoder without one, which would otherwise refuse a batch."""
    config.pad_token_id = 0
    try:
        yield
    finally:
        config.pad_token_id = None


def _replace_hidden_states(pool: Callable[[Tensor], Tensor], _: nn.Module, __: Any, output: Any) -> Any:
    if isinstance(output, tuple):
        return pool(output[0]), *output[1:]
    output["last_hidden_state"] = pool(output["last_hidden_state"])
    return output


def _position_ids(backbone: nn.Module, pack: Pack, documents: Sequence[Document]) -> Tensor:
    """RoBERTa and its relatives keep one position for the pad token, and count the other tokens from there."""
    table = getattr(getattr(backbone, "embeddings", None), "position_embeddings", None)
    pad = getattr(table, "padding_idx", None)
    if pad is None:
        return pack.positions
    counted = (document.tokens != pad for document in documents)
    positions = torch.from_numpy(np.concatenate([own.cumsum() * own + pad for own in counted]))
    return positions.to(pack.positions.device, non_blocking=True)[pack.source_indices]
