"""Reads what pods report. A pod runs the user's code, so nothing in its report can be trusted."""

from typing import Any, TypeVar

from pydantic import BaseModel

Report = TypeVar("Report", bound=BaseModel)

_LARGEST_NUMBER = 2**53
_MAX_MESSAGE_LENGTH = 1500


def read_report(model: type[Report], text: str | bytes) -> Report | None:
    """Returns the report in a form that is safe to store and print, or None if the text is not such a report.

    Unknown fields are ignored, because a pod that keeps running through an upgrade or a rollback has another version.
    """
    try:
        report = model.model_validate_json(text, extra="ignore")
        return model.model_validate(_sanitized(report.model_dump(mode="json")))
    except ValueError:
        return None


def _sanitized(value: Any) -> Any:
    """Returns a JSON value without control characters. Raises ValueError for a number too large for the API server."""
    if isinstance(value, dict):
        return {one_line(key): _sanitized(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_sanitized(item) for item in value]
    if isinstance(value, str):
        return one_line(value)
    if isinstance(value, int) and abs(value) > _LARGEST_NUMBER:
        raise ValueError("the number is too large")
    return value


def one_line(text: str) -> str:
    """Returns the text as one line of limited length, without the control characters that a terminal would obey."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    line = " ".join(printable.split())
    return line if len(line) <= _MAX_MESSAGE_LENGTH else f"{line[:_MAX_MESSAGE_LENGTH]}..."
