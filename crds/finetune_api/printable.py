"""Users' text, made safe for a terminal or a page."""

import re

# This matches control characters other than tab and newline, bidirectional overrides, and the surrogates that stand for
# the bytes of an undecodable file name.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    return _UNPRINTABLE.sub("?", str(text))


def shortened(text: str, length: int) -> str:
    """Cuts the middle out of a long text, because addresses, prompts and answers tend to differ at their ends."""
    half = length // 2
    return text if len(text) <= length else f"{text[: half - 1]}\u2026{text[-half:]}"
