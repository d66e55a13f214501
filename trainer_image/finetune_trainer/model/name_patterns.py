"""Matches a user's regular expressions against the names of a model's modules or parameters."""

import json
import re
import signal
import subprocess
import sys
from collections.abc import Iterable, Sequence

from finetune_api.errors import JobError
from finetune_api.reasons import Reason

FREEZE_FIELD, PATTERN_FIELD = "spec.training.freeze", "spec.lora.targetPattern"
MAX_SECONDS = 10
# Patterns mean what they mean to `re`, as in PEFT. That module has no time limit and cannot be stopped from another
# thread, so it runs in a child process. An alarm ends the child even if its parent has been killed.
_MATCHER = """
import json, re, signal, sys
patterns, names, seconds = json.load(sys.stdin)
signal.signal(signal.SIGALRM, signal.SIG_DFL)
signal.alarm(seconds)
json.dump([list(filter(re.compile(pattern).fullmatch, names)) for pattern in patterns], sys.stdout)
"""


def full_matches(patterns: Sequence[str], names: Iterable[str], field: str) -> list[list[str]]:
    """Returns, for each pattern, the names that it matches as a whole. `field` is blamed for a bad pattern."""
    if not patterns:
        return []
    for pattern in patterns:
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise JobError(
                Reason.INVALID_SPEC, f"'{pattern:.200}' is not a regular expression: {error}", field
            ) from error
    request = json.dumps([list(patterns), list(names), MAX_SECONDS])
    matcher = subprocess.run([sys.executable, "-IS", "-c", _MATCHER], input=request, capture_output=True, text=True)
    if matcher.returncode == -signal.SIGALRM:
        message = f"matching takes more than {MAX_SECONDS} s; avoid nested repetition such as (.*)*"
        raise JobError(Reason.INVALID_SPEC, message, field)
    matcher.check_returncode()
    matches: list[list[str]] = json.loads(matcher.stdout)
    return matches
