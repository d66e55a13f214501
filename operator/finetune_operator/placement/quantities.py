"""Parses Kubernetes quantities, and formats sizes and counts for messages.

The kubernetes client has a parser too, but `finetune run` uses this package on machines that lack the client.
"""

import re

MIB = 2**20
GIB = 2**30

_QUANTITY = re.compile(r"(\d+(?:\.\d*)?(?:[eE][-+]?\d{1,2})?)([KMGTPE]i|[mkMGTPE])?")
_DECIMAL = {suffix: 1000**power for power, suffix in enumerate("kMGTPE", start=1)}
_BINARY = {f"{prefix}i": 1024**power for power, prefix in enumerate("KMGTPE", start=1)}
_SCALES: dict[str, float] = {"": 1, "m": 1e-3, **_DECIMAL, **_BINARY}


def parse_quantity(quantity: object) -> float:
    """Parses a quantity such as 500m or 2Gi. Returns 0, which callers treat as unknown, if it is absent or invalid."""
    match = _QUANTITY.fullmatch(str(quantity))
    return float(match[1]) * _SCALES[match[2] or ""] if match else 0


def gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB"


def size_text(size: float) -> str:
    return gib(size) if size >= GIB else f"{size / MIB:,.1f} MiB"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
