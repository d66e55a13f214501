"""Which blocks activation checkpointing covers. numerics/test_layouts.py compares the gradients with stock's."""

from collections import Counter

import pytest
from torch import nn

from finetune_trainer.model.transforms.recompute import blocks_to_recompute
from support.engines import Case
from support.models import save_tiny_model
from support.ranks import run_ranks
from support.stock import random_rows

KINDS = {"a": nn.ReLU, "b": nn.Tanh}


@pytest.mark.parametrize(
    ("pattern", "percent", "expected"),
    [
        ("aaaa", None, "AAAA"),
        ("aaaa", 50, "AAaa"),
        ("aaaa", 51, "AAAa"),
        ("aaaabb", 50, "AAaaBb"),
        ("aa", 1, "Aa"),
        ("aa", 99, "Aa"),
        ("ab", 1, "Ab"),
        ("a", 1, "A"),
    ],
)
def test_each_kind_gives_its_share_and_a_miniature_keeps_a_plain_block(pattern, percent, expected):
    blocks = [nn.Sequential(KINDS[letter]()) for letter in pattern]
    chosen = blocks_to_recompute(blocks, percent)

    marked = (letter.upper() if block in chosen else letter for letter, block in zip(pattern, blocks, strict=True))
    assert "".join(marked) == expected


def forward_passes_by_block(case):
    trainer, passes = case.trainer(), Counter()
    for number, block in enumerate(trainer.engine.model.model.layers):
        block.input_layernorm.register_forward_pre_hook(lambda *_, number=number: passes.update([number]))
    trainer.step(1)
    return passes


def test_only_the_chosen_blocks_run_twice(tmp_path):
    plan = {"activationCheckpointing": True, "recomputedPercent": 50}
    case = Case(save_tiny_model(tmp_path), random_rows([9]), plan=plan)

    assert run_ranks(1, lambda: forward_passes_by_block(case)) == [{0: 2, 1: 1}]
