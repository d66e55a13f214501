"""What a command and its pod send each other: a line of JSON, and then as many bytes as that line announces."""

import json
from typing import IO, Any

VERSION = "2"
KEEP_ALIVE = b"\n"


def encode(header: dict[str, Any], payload: bytes = b"") -> bytes:
    return json.dumps(header | {"size": len(payload)}).encode() + b"\n" + payload


def receive(stream: IO[bytes]) -> tuple[dict[str, Any], bytes]:
    """Reads one message, and returns its header and payload. Raises EOFError once the other side has gone."""
    while (line := stream.readline()) == KEEP_ALIVE:
        pass
    if not line.endswith(b"\n"):
        raise EOFError
    header = json.loads(line)
    payload = stream.read(header["size"])
    if len(payload) < header["size"]:
        raise EOFError
    return header, payload
