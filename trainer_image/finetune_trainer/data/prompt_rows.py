"""Rows as the model answers them and as graders see them, in the files that preparation writes."""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

from finetune_api.base import ApiModel

HELD_OUT_ROWS_FILE = "held_out.jsonl"
TRAINING_ROWS_FILE = "training_rows.jsonl"
TRAINING_OFFSETS_FILE = "training_rows.npy"
"""For each training example, the byte at which its row starts. A source that is repeated has its rows only once."""


class PromptRow(ApiModel):
    format_version: Literal[1] = 1
    file: str
    line: int
    """The line on which the row starts or, in a file without lines, the row's number."""
    place: str
    """The file and the line in words, for messages."""
    example: int
    """For a held-out row, the index of the example that holds its last answer, and so the images of its prompt."""
    prompt_ids: list[int]
    """The tokens that a server would give the model to get the row's last answer, generation prompt included."""
    prompt: str | list[dict[str, Any]]
    """The prompt in the form that TRL gives to a reward function: text for a row of text, and messages for a chat."""
    expected: str | None
    """The row's answer column, or else its own last answer."""
    columns: dict[str, Any]
    """The row's other columns, under the names that the file gives them."""


def read_held_out_rows(folder: Path) -> list[PromptRow]:
    """Returns the rows in their order, or none for a job without graders."""
    file = folder / HELD_OUT_ROWS_FILE
    return list(map(PromptRow.model_validate_json, file.read_bytes().splitlines())) if file.exists() else []


class TrainingRows:
    """The row of each training example, in a job that samples its answers. A row is read only when it is needed."""

    def __init__(self, folder: Path) -> None:
        self._offsets = np.load(folder / TRAINING_OFFSETS_FILE)
        with (folder / TRAINING_ROWS_FILE).open("rb") as file:
            self._content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def __getitem__(self, index: int) -> PromptRow:
        start = int(self._offsets[index])
        return PromptRow.model_validate_json(self._content[start : self._content.find(b"\n", start)])

    def __iter__(self) -> Iterator[PromptRow]:
        """Yields each row once, in the order of the files."""
        return (self[index] for index in np.unique(self._offsets, return_index=True)[1])


def open_training_rows(folder: Path) -> TrainingRows | None:
    return TrainingRows(folder) if (folder / TRAINING_ROWS_FILE).exists() else None
