"""Detects the encoding of a user's text file, in the same way for manifests and data files.

charset_normalizer and chardet are not used, because they misread files that must be refused. Windows-1252 can decode
nearly any bytes, so both choose it for UTF-8 with one damaged byte, and for a Russian word among English rows.
"""

import codecs
import re
from typing import IO

WINDOWS_1252 = "cp1252"

_HEAD_BYTES = 4096
_CHUNK_BYTES = 2**20
_ENOUGH_BYTES = 4000
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ASCII_RUN = re.compile(rb"[\x00-\x7f]+")


def detect_encoding(stream: IO[bytes]) -> str | None:
    """Returns the codec of a UTF-8, UTF-16, UTF-32 or Windows-1252 file.

    Returns None for binary data, and for text that is clearly in another code page.
    """
    head = stream.read(_HEAD_BYTES)
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    # In UTF-16 each ASCII character has a zero byte, always on the same side.
    even_zeros, odd_zeros = head[::2].count(0), head[1::2].count(0)
    fewer, more = sorted((even_zeros, odd_zeros))
    if more > len(head) // 20 and more > 4 * fewer:
        return "utf-16-be" if even_zeros > odd_zeros else "utf-16-le"
    if fewer + more > len(head) // 100 + 1:
        return None
    stream.seek(0)
    return _utf8_or_windows_1252(_non_ascii_runs(stream))


def _non_ascii_runs(stream: IO[bytes]) -> list[bytes]:
    """Returns a sample of the file's runs of non-ASCII bytes.

    A file's only accent may be in its last line, so this keeps reading until the sample is large enough.
    """
    # Each stretch of ASCII becomes one space. A character that lies across two chunks stays in one piece.
    sample = b""
    while len(sample) - sample.count(b" ") < _ENOUGH_BYTES and (chunk := stream.read(_CHUNK_BYTES)):
        sample += b" " if chunk.isascii() else _ASCII_RUN.sub(b" ", chunk)
    return sample.split(b" ")


def _utf8_or_windows_1252(runs: list[bytes]) -> str | None:
    valid_text = b" ".join(runs).decode("utf-8", "ignore").replace(" ", "")
    valid = len(valid_text)
    invalid = sum(map(len, runs)) - len(valid_text.encode())
    # Western words have an accent here and there, while Cyrillic, Greek and Asian words have no ASCII in them at all.
    in_foreign_words = sum(len(run) // 4 * 4 for run in runs)
    if valid >= invalid or (valid > invalid / 20 and in_foreign_words < invalid / 2):
        return "utf-8"  # The invalid bytes are damage, which the reader reports with its line.
    return None if in_foreign_words > invalid / 4 else WINDOWS_1252
