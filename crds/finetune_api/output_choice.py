"""The question that a command asks the trainer before it starts a job, and the answer: which output to use."""

import re

from finetune_api.base import ApiModel
from finetune_api.outcome import Failure


class OutputQuestion(ApiModel):
    may_move: bool
    """Whether URI-2, URI-3 and so on may stand in for the job's output."""
    taken: list[str] = []
    """The outputs of other jobs, which may not have written anything yet."""
    prepared_by: str | None = None
    """The UID of a job that has read its model and data for this output, and has not trained yet."""


class OutputAnswer(ApiModel):
    uri: str
    """The output to use, unless there is a failure."""
    is_finished: bool = False
    """Whether it holds this job's run, exported and whole."""
    is_prepared_otherwise: bool = False
    """Whether the job of `prepared_by` may have read another model or other data than this job would."""
    failure: Failure | None = None


def numbered(uri: str, number: int) -> str:
    """Returns an output of the series URI, URI-2, URI-3 and so on. Number 1 is the URI itself."""
    return uri.rstrip("/") if number == 1 else f"{uri.rstrip('/')}-{number}"


def number_in_series(uri: str, other: str) -> int | None:
    """Returns the number for which `numbered` gives `other`, if there is one."""
    match = re.fullmatch(rf"{re.escape(uri.rstrip('/'))}(?:-([2-9]|[1-9][0-9]+))?", other.rstrip("/"))
    return int(match[1] or 1) if match else None
