"""How a step's examples divide into the micro-batches of its busiest rank."""

import math
from typing import NamedTuple

_EQUAL_LENGTH_RATIO = 0.75
"""The ratio of mean to longest length from which examples count as equally long."""
_PACK_FILL = 0.85
"""The fraction of a micro-batch that packing fills, when examples differ in length."""
_LONGEST_IN_A_STEP = 2
"""The assumed length of a step's longest example, as a multiple of the mean, when examples differ in length."""


class Batch(NamedTuple):
    """A typical optimizer step."""

    examples: int
    mean_length: int
    longest: int
    """Tokens in the longest example of all steps."""
    most_tokens: int
    """The most tokens that any step can hold."""
    sequences_per_example: int

    @property
    def has_equal_lengths(self) -> bool:
        return self.mean_length >= _EQUAL_LENGTH_RATIO * self.longest

    def busiest_examples(self, groups: int) -> float:
        """Returns the work of the busiest data-parallel group, in examples of mean length.

        The other groups wait for it.
        """
        if self.has_equal_lengths:
            return math.ceil(self.examples / groups)
        longest_in_step = min(_LONGEST_IN_A_STEP, self.longest / self.mean_length, self.examples)
        return max(self.examples / groups, longest_in_step)

    def micro_batches(self, groups: int, longest_examples: float) -> int:
        """Returns the number of micro-batches that each rank runs in a step.

        `longest_examples` is the size of a micro-batch, as a multiple of the longest example.
        """
        if self.has_equal_lengths:
            examples = float(math.floor(longest_examples))
        else:
            examples = _PACK_FILL * longest_examples * self.longest / self.mean_length
        return math.ceil(math.ceil(self.examples / groups) / max(1, examples))
