"""Reads plain text, as one document or as one row per line, and FASTA sequences."""

from collections.abc import Iterator
from typing import TextIO

from finetune_trainer.data.readers.decoding import lines, undecodable
from finetune_trainer.data.readers.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadFile, BadRow, Row

_PIECE_CHARACTERS = 2**20


def read_document(text: TextIO) -> Iterator[Row]:
    """Yields the text in pieces that end at a newline, so that a file of any size can be streamed."""
    line = 1
    piece = _piece(text)
    while piece:
        following = _piece(text)
        if problem := undecodable(piece):
            broken = next(index for index, part in enumerate(piece.split("\n")) if undecodable(part))
            raise BadFile(str(problem), line + broken)
        content = piece.lstrip("\n") if line == 1 else piece
        more = bool(following.strip())
        if content.strip():
            yield Row(line, {"text": content if more else content.rstrip()}, continues=more)
        line += piece.count("\n")
        piece = following


def _piece(text: TextIO) -> str:
    return text.read(_PIECE_CHARACTERS) + text.readline(_PIECE_CHARACTERS)


def read_lines(text: TextIO) -> Iterator[Row]:
    for number, line in enumerate(lines(text), start=1):
        if isinstance(line, BadRow):
            yield Row(number, line)
        elif line.strip():
            yield Row(number, undecodable(line) or {"text": line.strip()})


def read_fasta(text: TextIO) -> Iterator[Row]:
    start, size = 0, 0
    parts: list[str] = []
    for number, line in enumerate(lines(text), start=1):
        if isinstance(line, BadRow) or size + len(line) > MAX_ROW_CHARACTERS:
            raise BadFile(TOO_LARGE, start or number)
        size += len(line)
        if line.startswith(">"):
            if start:
                yield _sequence(start, parts)
            start, size, parts = number, 0, []
        elif line.strip() and not line.startswith(";"):
            if not start:
                raise BadFile("a FASTA file starts with a '>' line", number)
            parts += line.split()
    if start:
        yield _sequence(start, parts)


def _sequence(line: int, parts: list[str]) -> Row:
    # FASTA writes repeated regions in lower case and the stop codon as '*'. A protein tokenizer knows neither.
    sequence = "".join(parts).upper().removesuffix("*")
    return Row(line, undecodable(sequence) or {"text": sequence})
