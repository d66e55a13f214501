"""Which DRA devices can be allocated together, where they overlap.

A driver may list a whole GPU and each of its possible partitions as devices. They all draw on one set of counters,
and the scheduler allocates a device only while enough is left of every counter that the device consumes.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from finetune_operator.placement.quantities import parse_quantity

Amounts = dict[tuple[str, str], int]
"""Amounts in thousandths, by the name of a counter set and the name of a counter in it."""


def read_amounts(counter_sets: Iterable[Mapping[str, Any]] | None, name_field: str) -> Amounts:
    """Reads a slice's `sharedCounters` or a device's `consumesCounters`, which name a set in different fields."""
    return {
        (counter_set[name_field], name): round(1000 * parse_quantity(counter["value"]))
        for counter_set in counter_sets or ()
        for name, counter in (counter_set.get("counters") or {}).items()
    }


def count_that_fit(wanted: Iterable[Amounts], capacity: Amounts, consumed: Iterable[Amounts]) -> int:
    """Returns how many of the wanted devices can be allocated, in order, from the counters that `consumed` leaves."""
    left: Counter[tuple[str, str]] = Counter(capacity)
    for amounts in consumed:
        left.subtract(amounts)
    fitting = 0
    for amounts in wanted:
        if all(left[counter] >= amount for counter, amount in amounts.items()):
            left.subtract(amounts)
            fitting += 1
    return fitting
