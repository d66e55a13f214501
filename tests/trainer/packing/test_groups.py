"""Keeping the answers to one prompt in one pack."""

import numpy as np
import pytest

from finetune_trainer.packing.balancing import PackingBudget
from finetune_trainer.packing.documents import Document
from finetune_trainer.packing.packer import Packer

PROMPT = 20


def packs_by_rank(answer_lengths, ranks, capacity):
    """Packs four answers to each prompt, and returns the prompts of each pack's answers."""
    groups = np.repeat(np.arange(len(answer_lengths)), 4)
    tokens = [np.repeat([group, 50 + index], [PROMPT, answer_lengths[group]]) for index, group in enumerate(groups)]
    lengths, budget = np.array([[len(own)] for own in tokens]), PackingBudget(ranks, capacity, 0)
    packer = Packer(share_prefixes=True)
    batches = [
        packer.micro_batches(lengths, lambda index: [Document(tokens[index], tokens[index])], budget, rank, groups)
        for rank in range(ranks)
    ]
    indices = [list(own.example_indices) for of_rank in batches for own in of_rank]
    assert sorted(index for own in indices for index in own) == list(range(len(groups)))
    assert len(set(map(len, batches))) == 1
    assert all(len(own.packs[0].tokens) <= capacity for of_rank in batches for own in of_rank)
    return [set(groups[own].tolist()) for own in indices]


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_uneven_groups_are_not_cut_to_even_out_the_packs(ranks):
    packs = packs_by_rank([40, 3, 25, 40, 1], ranks, capacity=200)

    assert sorted(group for pack in packs for group in pack) == list(range(5))


@pytest.mark.parametrize(("ranks", "capacity"), [(1, 110), (2, 1000)])
def test_a_group_is_cut_if_it_fits_no_pack_or_would_leave_a_rank_idle(ranks, capacity):
    assert packs_by_rank([40], ranks, capacity) == [{0}, {0}]
