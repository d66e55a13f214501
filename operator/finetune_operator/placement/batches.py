"""How a step's examples divide into the micro-batches of its busiest rank."""

import math
from typing import NamedTuple

_ALIKE = 0.75
"""Examples count as equally long if their mean is at least this share of the longest."""
_PACK_FILL = 0.85
"""How full the micro-batches of a step can be made, where examples differ in length."""
_LONGEST_IN_A_STEP = 2
"""Where examples differ in length, a step is taken to have one of this many times the mean."""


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
        return self.mean_length >= _ALIKE * self.longest

    def busiest_examples(self, groups: int) -> float:
        """The work of the busiest data-parallel group, in mean examples. The other groups wait for it."""
        if self.has_equal_lengths:
            return math.ceil(self.examples / groups)
        longest_in_step = min(_LONGEST_IN_A_STEP, self.longest / self.mean_length, self.examples)
        return max(self.examples / groups, longest_in_step)

    def micro_batches(self, groups: int, longest_examples: float) -> int:
        """The micro-batches of each rank, if one has room for `longest_examples` times the longest example."""
        if self.has_equal_lengths:
            examples = float(math.floor(longest_examples))
        else:
            examples = _PACK_FILL * longest_examples * self.longest / self.mean_length
        return math.ceil(math.ceil(self.examples / groups) / max(1, examples))
