"""The held-out rows as the model answers them and as graders see them, in the file that preparation writes."""

from pathlib import Path
from typing import Any, Literal

from finetune_api.base import ApiModel

HELD_OUT_ROWS_FILE = "held_out.jsonl"


class HeldOutRow(ApiModel):
    format_version: Literal[1] = 1
    file: str
    line: int
    """The line on which the row starts or, in a file without lines, the row's number."""
    place: str
    """The file and the line in words, for messages."""
    example: int
    """The index of the held-out example that holds the row's last answer, and so the images of its prompt."""
    prompt_ids: list[int]
    """The tokens that a server would give the model to get the row's last answer, generation prompt included."""
    prompt: str | list[dict[str, Any]]
    """The prompt in the form that TRL gives to a reward function: text for a row of text, and messages for a chat."""
    expected: str | None
    """The row's answer column, or else its own last answer."""
    columns: dict[str, Any]
    """The row's other columns, under the names that the file gives them."""


def read_held_out_rows(folder: Path) -> list[HeldOutRow]:
    """Returns the rows in their order, or none for a job without graders."""
    file = folder / HELD_OUT_ROWS_FILE
    return list(map(HeldOutRow.model_validate_json, file.read_bytes().splitlines())) if file.exists() else []
