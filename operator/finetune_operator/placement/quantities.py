"""Kubernetes quantities and byte counts. The official client's parser would pull the client into `finetune run`."""

import re

MIB = 2**20
GIB = 2**30

_QUANTITY = re.compile(r"(\d+(?:\.\d*)?(?:[eE][-+]?\d{1,2})?)([KMGTPE]i|[mkMGTPE])?")
_SCALES = {None: 1, "m": 1e-3} | {
    suffix: base**power
    for base, suffixes in ((1000, "kMGTPE"), (1024, ("Ki", "Mi", "Gi", "Ti", "Pi", "Ei")))
    for power, suffix in enumerate(suffixes, start=1)
}


def parse_quantity(quantity: object) -> float:
    """0 for a value that is absent or is no quantity."""
    match = _QUANTITY.fullmatch(str(quantity))
    return float(match[1]) * _SCALES[match[2]] if match else 0


def gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
