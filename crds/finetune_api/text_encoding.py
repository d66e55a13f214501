"""Names the encoding of a user's text file, in the same way for manifests and data files."""

import re
from typing import IO

WINDOWS_1252 = "cp1252"

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_BLOCK_BYTES = 4096
_DECIDING_BYTES = 128
_NOT_ASCII = re.compile(rb"[\x80-\xff]")

# These classes describe decoded text. A continuation byte of UTF-8 decodes to one of _CONTINUATION.
_CONTINUATION = f"[{bytes(range(0x80, 0xC0)).decode(WINDOWS_1252, 'ignore')}]"
_PUNCTUATION = "\xa0\xad\u2018\u2019\u2013\u203a\u00d7«»„“”…—•·¡¿§€°²³®™"
_MOJIBAKE = {
    # An accented letter before punctuation, as in "Fuß“", is also valid UTF-8, but is ordinary text.
    "looks like UTF-8, but the file also has bytes that are not": re.compile(
        f"ï»¿|([ÂÃ]|â€){_CONTINUATION}|"
        f"(?<![^\0-\x7f])(?![Ä-ß][{_PUNCTUATION}]|[à-ô][{_PUNCTUATION}]{{2}})"
        f"([Ä-ß]{_CONTINUATION}|[à-ï]{_CONTINUATION}{{2}}|[ð-ô]{_CONTINUATION}{{3}})"
    ),
    # Western words have an accent here and there, while Cyrillic, Greek and Asian words have no ASCII in them at all.
    "looks like a word in a code page other than Windows-1252": re.compile(
        f"(?<![A-Za-z])[^\0-\x7f{_PUNCTUATION}]{{4,}}(?![A-Za-z])"
    ),
}


def detect_encoding(stream: IO[bytes]) -> str | None:
    """Returns the codec of a UTF-8, UTF-16, UTF-32 or Windows-1252 file, or None if chardet names none of them.

    Windows-1252 can decode nearly any bytes, so check the text that it gives with `find_mojibake`.
    """
    import chardet  # Imported here, because the operator and most commands read no file.

    sample = _sample(stream)
    # ASCII is UTF-8, even if it quotes a web page that declares Windows-1252.
    accepted = _UNICODE if sample.isascii() else (*_UNICODE, WINDOWS_1252)
    return chardet.detect(sample, include_encodings=accepted, no_match_encoding=None, compat_names=False)["encoding"]


def _sample(stream: IO[bytes]) -> bytes:
    """Returns the file's first block and its first bytes beyond ASCII, which may be in its last line.

    The sample ends soon after those, so that a damaged byte further down spoils its own row and not the whole file.
    """
    head = block = stream.read(_BLOCK_BYTES)
    while block and block.isascii():
        block = stream.read(_BLOCK_BYTES)
    sample = (head if block is head else head + block) + stream.read(_DECIDING_BYTES)
    if first := _NOT_ASCII.search(sample):
        sample = sample[: first.start() + _DECIDING_BYTES]
    # chardet needs ten bytes to recognize UTF-16 that has no byte order mark.
    return sample * 2 if len(sample) < 10 else sample


def find_mojibake(text: str) -> tuple[int, str] | None:
    """Returns the offset and the cause, if text that was decoded as Windows-1252 is really in another encoding."""
    for cause, pattern in _MOJIBAKE.items():
        if found := pattern.search(text):
            return found.start(), f"{found.group()[:20]!r} {cause}; save it as UTF-8"
    return None
