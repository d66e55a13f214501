"""Tests whether the scores of the same rows differ between two models by more than chance."""

import itertools
import math
from collections.abc import Sequence

SIGNIFICANCE_LEVEL = 0.05
_RESAMPLES = 9999
_SIGNS_AT_ONCE = 2**21
_ROUNDING = 1e-9
"""The relative slack within which two sums count as equal, since they are added up in different orders."""


def paired_p_value(differences: Sequence[float]) -> float:
    """Returns the two-sided p-value of a paired permutation test on each row's change of score.

    If neither model is better, each change is as likely to be a gain as a loss. The p-value is the share of all choices
    of signs whose sum is at least as far from 0 as the observed one. For right-or-wrong scores that is the exact
    McNemar test. It is exact for a few other scores too, and is otherwise estimated from a seeded sample.
    """
    sizes = [abs(difference) for difference in differences if difference]
    if len(set(sizes)) <= 1:
        return _sign_test(gains=sum(difference > 0 for difference in differences), changes=len(sizes))
    threshold = abs(math.fsum(differences)) - _ROUNDING * math.fsum(sizes)
    if 2 ** len(sizes) > _RESAMPLES:
        return _sampled_p_value(sizes, threshold)
    sums = map(sum, itertools.product(*((size, -size) for size in sizes)))
    return sum(abs(total) >= threshold for total in sums) / (1 << len(sizes))


def _sign_test(gains: int, changes: int) -> float:
    def probability(count: int) -> float:
        ways = math.lgamma(changes + 1) - math.lgamma(count + 1) - math.lgamma(changes - count + 1)
        return math.exp(ways - changes * math.log(2))

    return min(1.0, 2 * math.fsum(map(probability, range(min(gains, changes - gains) + 1))))


def _sampled_p_value(sizes: Sequence[float], threshold: float) -> float:
    import numpy as np  # `finetune report` imports this module, and must work without numpy.

    random, values = np.random.RandomState(0), np.array(sizes)
    batch = max(1, _SIGNS_AT_ONCE // len(values))
    as_extreme = 0
    for start in range(0, _RESAMPLES, batch):
        is_gain = random.randint(2, size=(min(batch, _RESAMPLES - start), len(values)), dtype=bool)
        as_extreme += int((np.abs(2 * (is_gain @ values) - values.sum()) >= threshold).sum())
    # The observed signs count as one more sample, so that the estimate is never 0.
    return (as_extreme + 1) / (_RESAMPLES + 1)
