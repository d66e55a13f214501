"""A pod's log, which is JSON: readable on a terminal, and byte for byte in a pipe."""

import json
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import TextIO

from finetune_cli.output import printable


def print_log(chunks: Iterable[bytes], stream: TextIO) -> None:
    if stream.isatty():
        for line in _lines(chunks):
            print(printable(_readable(line.decode(errors="replace"))), file=stream, flush=True)
        return
    for chunk in chunks:
        stream.buffer.write(chunk)
        stream.buffer.flush()


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        *whole, rest = (rest + chunk).split(b"\n")
        yield from whole
    if rest:
        yield rest


def _readable(line: str) -> str:
    try:
        entry = json.loads(line)
        moment = datetime.fromisoformat(entry["timestamp"]).astimezone()
        rank = f"rank {entry['rank']}: " if entry.get("rank") else ""
        level = "" if entry["level"] == "INFO" else f"{entry['level']}: ".lower()
        traceback = f"\n{entry['exc_info']}" if "exc_info" in entry else ""
        return f"{moment:%H:%M:%S} {rank}{level}{entry['message']}{traceback}"
    except (ValueError, KeyError, TypeError):
        return line  # Libraries print plain text.
