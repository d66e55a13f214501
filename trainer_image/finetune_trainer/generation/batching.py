"""Divides prompts into the batches that are decoded together."""

from collections.abc import Sequence
from dataclasses import dataclass

from finetune_api.plan import MAX_ANSWERS_PER_BATCH

_EXPECTED_STEPS = 64


@dataclass(frozen=True)
class BatchLimits:
    tokens: int
    """The most tokens in a batch, counting every answer as long as the longest prompt and answer."""
    pads: bool
    step_cost: int
    """The fixed cost of one decoding step, as the number of prompt tokens that take as long."""

    def max_answers(self, prompt_length: int, new_tokens: int) -> int:
        return max(1, min(MAX_ANSWERS_PER_BATCH, self.tokens // (prompt_length + new_tokens)))


def form_batches(
    lengths: Sequence[int], answers: Sequence[int], new_tokens: int, limits: BatchLimits
) -> list[list[int]]:
    """Returns the indices of the prompts in each batch, from the longest prompts to the shortest.

    Padding wastes work on the prompts, and each further batch repeats the decoding steps. So a new batch begins where
    the padding that it saves outweighs its steps.
    """
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    cost_of_a_batch = limits.step_cost * min(new_tokens, _EXPECTED_STEPS)
    batches: list[list[int]] = []
    longest = room = 0
    for done, index in enumerate(order):
        padding = longest - lengths[index]
        followers = min(len(order) - done, room // answers[index])
        if not followers or (padding and not limits.pads) or padding * followers > cost_of_a_batch:
            batches.append([])
            longest, room = lengths[index], max(limits.max_answers(lengths[index], new_tokens), answers[index])
        batches[-1].append(index)
        room -= answers[index]
    return batches
