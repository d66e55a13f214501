"""Reads what pods report. A pod runs the user's code, so nothing in its report can be trusted."""

import re
from typing import Any, TypeVar

from pydantic import BaseModel

from finetune_api.assignment import image_too_old
from finetune_api.outcome import Failure, Outcome

Report = TypeVar("Report", bound=BaseModel)

_LARGEST_NUMBER = 2**53
_LONGEST_MESSAGE = 1500
_REFUSED_ASSIGNMENT = re.compile(r"validation errors? for Assignment\n(?P<location>\S+)\n(?P<problem>.*)")


def read_report(model: type[Report], text: str | bytes) -> Report | None:
    """The report in a form that is safe to store and print, or None if the text is not such a report.

    Unknown fields are ignored, because the image may be newer than the operator.
    """
    try:
        report = model.model_validate_json(text, extra="ignore")
        return model.model_validate(_sanitized(report.model_dump(mode="json")))
    except ValueError:
        return None


def read_outcome(termination_message: str) -> Outcome | None:
    """The outcome of a container. If it wrote none, the kubelet has put the end of its log into the message."""
    if outcome := read_report(Outcome, termination_message):
        return outcome
    # An image of version 0.1.0 does not report a field that it lacks. It dies with pydantic's error in its log.
    refusal = _REFUSED_ASSIGNMENT.search(termination_message)
    if refusal is None:
        return None
    location = tuple(one_line(refusal["location"]).split("."))
    error = image_too_old(location, unknown_value="extra_forbidden" not in refusal["problem"])
    return Outcome(result="failed", failure=Failure(reason=error.reason, message=error.message, field=error.field))


def _sanitized(value: Any) -> Any:
    """A JSON value without control characters. Raises ValueError for a number that the API server could not store."""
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
    """The text as one line of limited length, without the control characters that a terminal would obey."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    line = " ".join(printable.split())
    return line if len(line) <= _LONGEST_MESSAGE else f"{line[:_LONGEST_MESSAGE]}..."
