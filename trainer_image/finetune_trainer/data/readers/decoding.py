"""A file's bytes as text: gzip, byte order marks, UTF-16, Windows-1252 and line ends."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TextIO, cast

from upath import UPath

from finetune_trainer.data.readers.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadFile, BadRow

WINDOWS_1252 = "cp1252"

_CHUNK_BYTES = 2**20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz; unpack it, or use gzip",
    b"%PDF-": "a PDF; extract its text first",
    b"\xff\xff\xff\xff": "an Arrow file; write it with Dataset.to_parquet",
    b"version https://git-lfs": "a Git LFS pointer; run git lfs pull",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_UNDECODED_WORD = re.compile(rb"[\x80-\xff]{4}")


@contextmanager
def open_bytes(path: UPath) -> Iterator[IO[bytes]]:
    with path.open("rb") as stream:
        compressed = stream.read(2) == b"\x1f\x8b"
        stream.seek(0)
        yield cast(IO[bytes], gzip.GzipFile(fileobj=stream)) if compressed else stream


@contextmanager
def open_text(path: UPath, encoding: str) -> Iterator[TextIO]:
    """Every line ends in \\n. Bytes that the encoding does not know are kept, for `undecodable` to find."""
    with open_bytes(path) as stream, io.TextIOWrapper(stream, encoding, errors="surrogateescape") as text:
        yield text


def detect_encoding(path: UPath) -> str:
    with open_bytes(path) as stream:
        head = stream.read(4096)
        for signature, kind in _OTHER_FORMATS.items():
            if head.startswith(signature):
                raise BadFile(f"this is {kind}")
        if marked := next((encoding for mark, encoding in _MARKS.items() if head.startswith(mark)), None):
            return marked
        even, odd = head[::2].count(0), head[1::2].count(0)
        if max(even, odd) > max(len(head) // 20, 4 * min(even, odd)):
            return "utf-16-be" if even > odd else "utf-16-le"
        if even + odd > len(head) // 100 + 1:
            raise BadFile("this is not a text file")
        stream.seek(0)
        return _utf8_or_windows(stream)


def _utf8_or_windows(stream: IO[bytes]) -> str:
    """A few broken bytes among good characters are damage to report, and no reason to read it all another way."""
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    good = broken = in_words = 0
    while (chunk := stream.read(_CHUNK_BYTES)) and good + broken < 1000:
        text = decoder.decode(chunk)
        if not text.isascii():
            undecoded = len(_UNDECODED.findall(text))
            broken += undecoded
            good += len(text) - len(text.encode("ascii", "ignore")) - undecoded
            in_words += 4 * len(_UNDECODED_WORD.findall(chunk)) if undecoded else 0
    if good >= broken or (broken < 20 * good and in_words < broken / 2):
        return "utf-8"
    # Western words have an accent here and there; Cyrillic, Greek and Asian ones have nothing else.
    if in_words > broken / 4:
        raise BadFile("its encoding is neither UTF-8, UTF-16 nor Windows-1252; save it as UTF-8")
    return WINDOWS_1252


def lines(text: TextIO) -> Iterator[str | BadRow]:
    """A line beyond the limit is passed over without being held in memory."""
    while line := text.readline(MAX_ROW_CHARACTERS):
        if len(line) < MAX_ROW_CHARACTERS or line.endswith("\n"):
            yield line
            continue
        yield BadRow(TOO_LARGE)
        while line and not line.endswith("\n"):
            line = text.readline(_CHUNK_BYTES)


def undecodable(text: str) -> BadRow | None:
    if text.isascii() or not (found := _UNDECODED.search(text)):
        return None
    return BadRow(f"byte 0x{ord(found.group()) & 0xFF:02X} does not fit the file's encoding; save all of it as UTF-8")
