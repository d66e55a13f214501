"""Decompresses and decodes a file, and splits it into lines."""

import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TextIO, cast

from upath import UPath

from finetune_api.text_encoding import OtherCodePage, detect_encoding
from finetune_trainer.data.readers.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadFile, BadRow

_CHUNK_BYTES = 2**20
_SIGNATURE_BYTES = 32
_HEAD_CHARACTERS = 4096
_NUL_PADDING = "\0" * 16
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive; unpack it, or if it is an Excel workbook, end its name in .xlsx",
    b"\xd0\xcf\x11\xe0": "an Excel workbook of the old kind, or with a password; save it as .xlsx or CSV",
    b"\xfd7zXZ": "compressed with xz; unpack it, or use gzip or zstd",
    b"%PDF-": "a PDF; extract its text first",
    b"version https://git-lfs": "a Git LFS pointer; run git lfs pull",
}
_GZIP = b"\x1f\x8b"
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")
"""The magic numbers of a zstd frame, and of the index that pzstd puts before it."""
_UNDECODED = re.compile("[\udc80-\udcff]")


@contextmanager
def open_bytes(path: UPath) -> Iterator[IO[bytes]]:
    with path.open("rb") as stream:
        head = stream.read(4)
        stream.seek(0)
        if head.startswith(_GZIP):
            with _decompression_errors("gzip", gzip.BadGzipFile, zlib.error):
                yield cast(IO[bytes], gzip.GzipFile(fileobj=stream))
        elif head in _ZSTD:
            if sys.version_info >= (3, 14):
                from compression import zstd
            else:
                from backports import zstd  # Imported here, so that offline machines need it only for zstd files.

            # Large corpora are compressed with a window of 2 GiB, which zstd refuses unless asked.
            options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
            with _decompression_errors("zstd", zstd.ZstdError):
                yield cast(IO[bytes], zstd.ZstdFile(stream, options=options))
        else:
            yield stream


@contextmanager
def _decompression_errors(compression: str, *errors: type[Exception]) -> Iterator[None]:
    damage: tuple[type[Exception], ...] = (EOFError, *errors)
    try:
        yield
    except damage as error:
        raise BadFile(f"the {compression} data is damaged or truncated ({error})") from error


@contextmanager
def open_text(path: UPath, encoding: str) -> Iterator[TextIO]:
    """Opens a file as text with universal newlines. Invalid bytes are kept as surrogates, for `undecodable` to find."""
    with open_bytes(path) as stream, io.TextIOWrapper(stream, encoding, errors="surrogateescape") as text:
        yield text


def text_encoding(path: UPath) -> str:
    """Detects the encoding. It refuses a file that is not text, and names its format if that is a common one."""
    with open_bytes(path) as stream:
        head = stream.read(_SIGNATURE_BYTES)
        for signature, kind in _OTHER_FORMATS.items():
            if head.startswith(signature):
                raise BadFile(f"this is {kind}")
        stream.seek(0)
        try:
            detected = detect_encoding(stream)
        except OtherCodePage as error:
            raise BadFile(str(error), error.line) from error
    # chardet names no encoding for text with many control characters, or that starts like a binary format.
    encoding = detected or "utf-8"
    with open_text(path, encoding) as text:
        if (_NUL_PADDING if detected else "\0") in text.read(_HEAD_CHARACTERS):
            raise BadFile("this is not a text file in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    return encoding


def lines(text: TextIO) -> Iterator[str | BadRow]:
    """Yields each line. For a line over the size limit it yields a BadRow, without holding that line in memory."""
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
