"""Streams rows from JSON Lines, JSON arrays and pretty-printed objects, which it tells apart by content.

ijson is not used, because it gives no line number for a row or an error, and refuses the NaN that pandas writes.
"""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import TextIO

from finetune_trainer.data.readers.decoding import lines, undecodable
from finetune_trainer.data.readers.json_values import TOO_DEEP
from finetune_trainer.data.readers.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadFile, BadRow, Row

_CHUNK = 2**18
_NOT_SPACE = re.compile(r"\S")
_WRAPPER_START = re.compile(r'\{\s*"(?:data|rows|examples|records|items|train)"\s*:\s*(?=\[\s*\{)')
_VALUE_SCANNER = json.JSONDecoder(strict=False, parse_int=str)
"""A decoder that is used only to find where a value ends. A worker parses the row later."""


def read_json(text: TextIO) -> Iterator[Row]:
    first_lines = iter(lambda: text.readline(_CHUNK), "")
    head = list(islice((line for line in first_lines if line.strip()), 2))
    text.seek(0)
    return _line_rows(text) if _is_json_lines(head) else _RowSplitter(text).rows()


def _is_json_lines(head: list[str]) -> bool:
    """Decides from the first two non-blank lines whether the file is JSON Lines."""
    if not head:
        return True
    first, second = head[0].strip(), "".join(head[1:])
    if first.startswith("["):
        return first.endswith("]") and head[0].endswith("\n") and second.startswith("[")
    if first.startswith("{"):
        if first.endswith(("}", "},")) and second.startswith("{"):
            return True
        spans_lines = not first.endswith(("}", "},")) and second.startswith(('"', " ", "\t"))
        return not spans_lines and not _WRAPPER_START.match(first)
    return True


def _line_rows(text: TextIO) -> Iterator[Row]:
    for number, line in enumerate(lines(text), start=1):
        if isinstance(line, BadRow):
            yield Row(number, line)
        # Files joined with cat keep their byte order marks, and rows cut from an array keep their commas.
        elif content := line.lstrip("\ufeff").strip().removesuffix(","):
            yield Row(number, undecodable(content) or content)


class _RowSplitter:
    """Cuts a JSON document into the text of each row and its line number, without holding the whole document."""

    def __init__(self, text: TextIO) -> None:
        self._text = text
        self._buffer = ""
        self._at = 0
        self._line = 1

    def rows(self) -> Iterator[Row]:
        while first := self._peek():
            if wrapper := _WRAPPER_START.match(self._buffer, self._at):
                self._advance(wrapper.end())
                yield from self._array()
                self._expect("}", "the list of rows is followed by other fields; save the list alone")
            elif first == "[":
                yield from self._array()
            else:
                yield self._value()

    def _array(self) -> Iterator[Row]:
        self._expect("[", "expected '['")
        while self._peek() != "]":
            yield self._value()
            if self._peek() != "]":
                self._expect(",", "not valid JSON: expected ',' or ']' after a row; the file may be truncated")
        self._advance(self._at + 1)

    def _value(self) -> Row:
        while True:
            try:
                _, end = _VALUE_SCANNER.raw_decode(self._buffer, self._at)
                break
            except RecursionError as error:
                raise BadFile(TOO_DEEP, self._line) from error
            except json.JSONDecodeError as error:
                line = self._line + self._buffer.count("\n", self._at, error.pos)
                # An error at the buffer's end may only mean that the rest of the row has not been read yet.
                is_incomplete = error.msg.startswith("Unterminated") or len(self._buffer) - error.pos < 16
                if not is_incomplete or not self._fill():
                    raise BadFile(f"not valid JSON: {error.msg.removesuffix(' at')}", line) from error
        content = self._buffer[self._at : end]
        row = Row(self._line, undecodable(content) or content)
        self._advance(end)
        return row

    def _expect(self, character: str, problem: str) -> None:
        if self._peek() != character:
            raise BadFile(problem, self._line)
        self._advance(self._at + 1)

    def _peek(self) -> str:
        """Skips white space and returns the next character, or "" at the end of the file."""
        while not (found := _NOT_SPACE.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._fill():
                return ""
        self._advance(found.start())
        return found.group()

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> bool:
        """Reads more into the buffer. Returns False at the end of the file."""
        held = len(self._buffer) - self._at
        if held >= MAX_ROW_CHARACTERS:
            raise BadFile(TOO_LARGE, self._line)
        more = self._text.read(min(max(_CHUNK, held), MAX_ROW_CHARACTERS - held))
        self._buffer = self._buffer[self._at :] + more
        self._at = 0
        return bool(more)
