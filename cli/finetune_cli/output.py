"""Prints results and failures. Text from users and pods is printed as text, never as markup or terminal codes."""

import json
import logging
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from finetune_api import GROUP, KIND
from finetune_api.errors import JobError
from finetune_api.printable import printable
from finetune_cli.options import Format


class RunFailed(Exception):
    """A run that started and then failed. It exits with code 1, whereas bad input exits with 2."""

    def __init__(self, error: JobError | str) -> None:
        super().__init__(error)
        self.error = error


def emit(data: object, output: Format) -> None:
    if output == Format.YAML:
        import yaml

        print(yaml.safe_dump(data, sort_keys=False, width=120), end="")
    else:
        print(json.dumps(data, indent=2))


def print_fields(fields: Mapping[str, object]) -> None:
    print_table([(f"{label}:", value) for label, value in fields.items() if value is not None])


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """Aligns the columns as kubectl does. A line break in a cell becomes a space, so that it cannot start a row."""
    cells = [[re.sub(r"[\n\t]", " ", printable(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_error(error: JobError | str) -> None:
    text = f"{error.reason}: {error}" if isinstance(error, JobError) else error
    print_note(f"error: {text}")


def print_warning(text: str) -> None:
    print_note(f"warning: {text}")


def print_note(text: str) -> None:
    print(printable(text), file=sys.stderr)


def print_change(name: str, change: str) -> None:
    print(f"{KIND.lower()}.{GROUP}/{name} {change}", flush=True)


def emit_objects(objects: Sequence[Mapping[str, Any]], output: Format, *, as_list: bool) -> None:
    emit({"apiVersion": "v1", "kind": "List", "items": list(objects)} if as_list else objects[0], output)


@contextmanager
def print_client_notes(show: Callable[[logging.LogRecord], None] | None = None) -> Iterator[None]:
    """Shows what the client logs while the block runs."""
    logger = logging.getLogger("finetune_client")
    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [_Notes(show or _print_record)], False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = before


def print_trainer_notes() -> None:
    """Prints the trainer's log records on standard error, for commands that run parts of the trainer."""
    logging.basicConfig(handlers=[_Notes(_print_record)])
    logging.getLogger("finetune_trainer").setLevel(logging.INFO)


class _Notes(logging.Handler):
    def __init__(self, show: Callable[[logging.LogRecord], None]) -> None:
        super().__init__()
        self._show = show

    def emit(self, record: logging.LogRecord) -> None:
        self._show(record)


def _print_record(record: logging.LogRecord) -> None:
    show = print_warning if record.levelno >= logging.WARNING else print_note
    show(record.getMessage())
