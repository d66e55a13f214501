"""The logs that an output keeps. Each node of an attempt writes its own, in parts, since S3 cannot append."""

import re
from collections.abc import Iterable
from typing import NamedTuple

LOGS_FOLDER = "logs"
_NAME = re.compile(r"attempt-(\d+)-node-(\d+)-part-(\d+)\.jsonl")


class LogPart(NamedTuple):
    attempt: int
    node: int
    part: int

    @property
    def name(self) -> str:
        return f"attempt-{self.attempt}-node-{self.node}-part-{self.part:04d}.jsonl"


def is_log_part(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def log_parts(names: Iterable[str], node: int) -> list[LogPart]:
    """Returns the parts of one node's log, in the order in which they were written."""
    parts = (LogPart(*map(int, match.groups())) for match in map(_NAME.fullmatch, names) if match)
    return sorted(part for part in parts if part.node == node)
