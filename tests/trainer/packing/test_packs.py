"""Packing loses nothing, repeats nothing, and shows each token exactly its own document's past."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from finetune_trainer.data.examples import IGNORED
from finetune_trainer.packing.balancing import PackingBudget, balance_by_cost
from finetune_trainer.packing.documents import next_token_document
from finetune_trainer.packing.packer import Packer
from finetune_trainer.packing.packs import shard_documents


@dataclass
class Group:
    """Building a shard needs only a place in the group, and no communication."""

    place: int
    ranks: int

    def rank(self):
        return self.place

    def size(self):
        return self.ranks


@st.composite
def document(draw):
    # Few tokens, padding's usual 0 among them, so that prefixes and duplicates are common.
    ids = draw(st.sampled_from([[], [1] * 9, [1] * 9 + [2] * 9])) + draw(
        st.lists(st.integers(0, 2), min_size=2, max_size=12)
    )
    prompt = draw(st.integers(0, len(ids)))
    return next_token_document(ids, [IGNORED] * prompt + ids[prompt:])


documents = st.lists(document(), min_size=1, max_size=10)


def lessons(documents):
    """Each target with the tokens from which it is predicted."""
    return Counter(
        (tuple(document.tokens[: place + 1]), target)
        for document in documents
        for place, target in enumerate(document.targets)
        if target != IGNORED
    )


def lessons_in(pack, group_tokens):
    segments = pack.segments
    keys = group_tokens if segments.key_indices is None else group_tokens[segments.key_indices]
    seen = [
        tuple(own[: len(own) - after].tolist())
        for own, queries in zip(keys.split(segments.key_lengths), segments.query_lengths, strict=True)
        for after in reversed(range(queries))
    ]
    assert all(pack.positions[row] == len(seen[row]) - 1 for row in pack.predictor_indices)
    return Counter(
        (seen[row], target) for row, target in zip(pack.predictor_indices, pack.targets.tolist(), strict=True)
    )


@given(
    st.integers(1, 2).flatmap(lambda size: st.lists(st.tuples(*[document()] * size), min_size=1, max_size=10)),
    st.integers(1, 4),
    st.integers(5, 80),
    st.sampled_from([{}, {"share_prefixes": True}, {"packing": False}]),
)
def test_the_ranks_together_learn_exactly_the_examples_and_keep_each_whole(examples, ranks, capacity, options):
    lengths = np.array([[len(document) for document in example] for example in examples])
    budget = PackingBudget(ranks, capacity, query_key_cost=0.01)
    by_rank = [Packer(**options).micro_batches(lengths, examples.__getitem__, budget, rank) for rank in range(ranks)]

    micro_batches = [micro_batch for own in by_rank for micro_batch in own]
    assert len({tuple(len(micro_batch.packs) for micro_batch in own) for own in by_rank}) == 1
    assert Counter(id(example) for each in micro_batches for example in each.examples) == Counter(map(id, examples))
    for micro_batch in micro_batches:
        documents = [document for example in micro_batch.examples for document in example]
        assert sum(len(pack.tokens) for pack in micro_batch.packs) <= capacity or len(micro_batch.examples) <= 1
        assert sum((lessons_in(pack, pack.tokens) for pack in micro_batch.packs), Counter()) == lessons(documents)


@given(documents, st.integers(2, 5))
def test_shards_together_learn_exactly_the_documents_with_equal_work(documents, ranks):
    shards = [shard_documents(documents, Group(rank, ranks), causal=True) for rank in range(ranks)]

    tokens = torch.cat([shard.tokens for shard in shards])
    assert sum((lessons_in(shard, tokens) for shard in shards), Counter()) == lessons(documents)
    assert len({(len(shard.tokens), shard.segments.attention_area()) for shard in shards}) == 1
    for shard in shards:
        assert tokens[shard.pack_indices].tolist() == [token for document in documents for token in document.tokens]
        assert torch.equal(tokens[shard.pack_indices][shard.source_indices], shard.tokens)


@given(documents, st.integers(2, 5))
def test_shards_that_share_prefixes_learn_exactly_the_documents_and_gather_equally_often(documents, ranks):
    shards = [shard_documents(documents, Group(rank, ranks), causal=True, share_prefixes=True) for rank in range(ranks)]

    tokens = torch.cat([shard.tokens for shard in shards])
    assert sum((lessons_in(shard, tokens) for shard in shards), Counter()) == lessons(documents)
    assert len({(len(shard.tokens), shard.segments.batch_starts) for shard in shards}) == 1
    assert tokens[shards[0].pack_indices].tolist() == [token for document in documents for token in document.tokens]


@given(st.lists(st.tuples(document(), document()), min_size=1, max_size=10), st.integers(2, 5), st.integers(5, 80))
def test_packs_that_are_split_and_share_prefixes_keep_within_capacity(pairs, ranks, capacity):
    lengths = np.array([[len(document) for document in pair] for pair in pairs])
    packer = Packer(share_prefixes=True, context_group=Group(0, ranks))

    for micro_batch in packer.micro_batches(lengths, pairs.__getitem__, PackingBudget(1, capacity, 0.01), rank=0):
        assert ranks * len(micro_batch.packs[0].tokens) <= capacity or len(micro_batch.examples) <= 1


@pytest.mark.parametrize(("prompt", "tokens", "batches"), [(960, 304, 8), (24, 112, 1)], ids=["long", "short"])
def test_a_split_group_shares_only_a_long_prompt_and_holds_one_copy_of_its_keys(prompt, tokens, batches):
    group = [next_token_document([0] * prompt + [answer] * 32, [0] * (prompt + 32)) for answer in range(1, 9)]

    shard = shard_documents(group, Group(3, 4), causal=True, share_prefixes=True)

    assert (len(shard.tokens), len(shard.segments.batches())) == (tokens, batches)
    assert max(len(batch.key_indices) for batch in shard.segments.batches()) <= 4 * tokens * 9 / 8


def test_each_document_is_cut_in_zigzag():
    documents = [next_token_document(range(length), range(length)) for length in (8, 4)]

    positions = [shard_documents(documents, Group(rank, 2), causal=True).positions.tolist() for rank in (0, 1)]

    assert positions == [[0, 1, 6, 7, 0, 3], [2, 3, 4, 5, 1, 2]]


def test_a_long_document_counts_for_its_attention_in_the_balance():
    assignment = balance_by_cost(np.array([100, 50, 50, 50]), PackingBudget(ranks=2, capacity=200, query_key_cost=1))

    assert sorted(assignment) == [[0], [1, 2, 3]]
