"""Names the encoding of a user's text file, in the same way for manifests and data files."""

import re
from typing import IO

WINDOWS_1252 = "cp1252"

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_BLOCK_BYTES = 4096
_CHUNK_BYTES = 2**20
_DECIDING_BYTES = 128
_NOT_ASCII = re.compile(rb"[\x80-\xff]")

# These classes describe decoded text. A continuation byte of UTF-8 decodes to one of _CONTINUATION.
_CONTINUATION = f"[{bytes(range(0x80, 0xC0)).decode(WINDOWS_1252, 'ignore')}]"
_PUNCTUATION = "\xa0\xad\u2018\u2019\u2013\u203a\u00d7«»„“”…—•·¡¿§€°²³®™"
# An accented letter before punctuation, as in "Fuß“" or "AMANHÃ…", is also valid UTF-8, but is ordinary text.
_MISREAD_UTF_8 = re.compile(
    f"ï»¿|([Ä-ß]{_CONTINUATION}){{2}}|"
    f"(?!(?<=[A-ZÇ]{{2}})Ã[{_PUNCTUATION}](?![A-Za-z]))([ÂÃ]|â€){_CONTINUATION}|"
    f"(?<![^\0-\x7f])(?![Ä-ß][{_PUNCTUATION}]|[à-ô][{_PUNCTUATION}]{{2}})"
    f"([Ä-ß]{_CONTINUATION}|[à-ï]{_CONTINUATION}{{2}}|[ð-ô]{_CONTINUATION}{{3}})"
)
_ACCENT = re.compile(f"[^\0-\x7f{_PUNCTUATION}]")
# Western words have an accent here and there, while Cyrillic, Greek and Asian words have no ASCII in them at all.
_FOREIGN_WORD = re.compile(f"(?<![A-Za-z]){_ACCENT.pattern}{{4,}}(?![A-Za-z])")


class OtherCodePage(Exception):
    def __init__(self, word: str, line: int) -> None:
        super().__init__(f"{word[:20]!r} looks like a word in a code page other than Windows-1252; save it as UTF-8")
        self.line = line


def detect_encoding(stream: IO[bytes]) -> str | None:
    """Returns the codec of a UTF-8, UTF-16, UTF-32 or Windows-1252 file, or None if chardet names none of them."""
    import chardet  # Imported here, because the operator and most commands read no file.

    sample = _sample(stream)
    # ASCII is UTF-8, even if it quotes a web page that declares Windows-1252.
    accepted = _UNICODE if sample.isascii() else (*_UNICODE, WINDOWS_1252)
    found = chardet.detect(sample, include_encodings=accepted, no_match_encoding=None, compat_names=False)["encoding"]
    return _check_windows_1252(stream) if found == WINDOWS_1252 else found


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


def _check_windows_1252(stream: IO[bytes]) -> str:
    """Windows-1252 decodes nearly any bytes, so chardet also names it for damaged UTF-8 and for other code pages.

    A file that holds UTF-8 is read as UTF-8, so that each byte which does not fit is reported with its own line.
    """
    stream.seek(0)
    accents, in_foreign_words, line, first = 0, 0, 1, None
    while piece := (stream.read(_CHUNK_BYTES) + stream.readline(_CHUNK_BYTES)).decode(WINDOWS_1252, "replace"):
        if not piece.isascii():
            if _MISREAD_UTF_8.search(piece):
                return "utf-8"
            accents += len(_ACCENT.findall(piece))
            for word in _FOREIGN_WORD.finditer(piece):
                in_foreign_words += len(word[0])
                first = first or OtherCodePage(word[0], line + piece.count("\n", 0, word.start()))
        line += piece.count("\n")
    # A Western text may have a few such words too, such as a price of "££££" or a list of vowels.
    if first and in_foreign_words > accents / 4:
        raise first
    return WINDOWS_1252
