"""Reads what pods report. A pod runs the user's code, so it may say anything."""

from typing import TypeVar

from pydantic import BaseModel, ValidationError

Report = TypeVar("Report", bound=BaseModel)

_LARGEST_NUMBER = 2**53
_LONGEST_MESSAGE = 1500


def read_report(model: type[Report], text: str | bytes) -> Report | None:
    """None unless the text is such a report. Unknown fields pass, as the image may be newer than the operator."""
    try:
        report = model.model_validate_json(text, extra="ignore")
    except ValidationError:
        return None
    return report if _storable(report.model_dump()) else None


def _storable(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_storable, value.values()))
    return not isinstance(value, int) or abs(value) <= _LARGEST_NUMBER


def one_line(text: str) -> str:
    """Short, and without the control characters that a terminal would obey."""
    line = " ".join("".join(character if character.isprintable() else " " for character in text).split())
    return line if len(line) <= _LONGEST_MESSAGE else f"{line[:_LONGEST_MESSAGE]}..."
