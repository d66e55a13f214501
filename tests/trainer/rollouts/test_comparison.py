"""How large a gap between the sampler and the trainer counts as rounding."""

import numpy as np
import pytest

from finetune_trainer.generation.requests import Answer, prompt_document
from finetune_trainer.rollouts.comparison import tolerance
from finetune_trainer.rollouts.samples import sampled_document
from support.models import tiny_model

# Each of these 16 answers has 64 positions, of which the first is the same in all.
LONG = [[first] * 64 for first in range(16)]


@pytest.mark.parametrize(
    ("prompts", "answers", "temperature", "limit"),
    [
        (1, [[token] for token in range(8)], 1, 0.4),
        (1, [[token] for token in range(8)], 0.3, 0.5),
        (1, [[token] for token in range(8)], 2, 0.4),
        (3, [[7, 2], [7, 2], [8, 2], [7]], 1, 0.2),
        (9, LONG, 1, 0.103),
        (9, LONG, 0.7, 0.104),
    ],
)
def test_few_distinct_positions_may_differ_by_more_than_many(prompts, answers, temperature, limit):
    """In bf16, the first token of a small real model's answer is off by more than 0.1 for one prompt in ten."""
    model = tiny_model()
    documents = [
        sampled_document(
            prompt_document([5, prompt, 6]), Answer(ids, [0] * len(ids)), np.ones(len(ids), bool), 0, model
        )
        for ids in answers
        for prompt in range(prompts)
    ]

    assert tolerance(documents, "bf16", temperature) == pytest.approx(limit, abs=1e-3)
