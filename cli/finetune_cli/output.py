"""Prints results and failures. Text from users and pods is printed as text, never as markup or terminal codes."""

import json
import sys
from collections.abc import Mapping, Sequence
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
    """Aligns the columns as kubectl does."""
    cells = [[printable(cell) for cell in row] for row in rows]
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


def print_change(job: Mapping[str, Any], change: str, output: Format) -> None:
    if output == Format.TEXT:
        print(f"{KIND.lower()}.{GROUP}/{job['metadata']['name']} {change}", flush=True)
    else:
        emit(job, output)
