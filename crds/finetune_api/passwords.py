"""Keeps the passwords in addresses, such as that of a hub's mirror or of a proxy, out of messages and logs."""

import logging
import os
import re
import sys
import traceback
from typing import Any

_USER_INFO = re.compile(r"(?<=://)[^/\s]+@")
_ADDRESS_WITH_PASSWORD = re.compile(r"(?:[\w+.-]+://)?([^:/\s]*:(?!//).+@)[^@\s]+")
_HIDDEN = "***@"


def without_passwords(text: str) -> str:
    if "@" not in text:
        return text
    # A variable may have no scheme, as a proxy's often has, or a password with a slash that was not escaped.
    for match in filter(None, map(_ADDRESS_WITH_PASSWORD.fullmatch, os.environ.values())):
        text = text.replace(match[1], _HIDDEN)
    return _USER_INFO.sub(_HIDDEN, text)


class _RecordWithoutPasswords(logging.LogRecord):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if self.exc_info:
            self.exc_text, self.exc_info = without_passwords(logging.Formatter().formatException(self.exc_info)), None

    def getMessage(self) -> str:
        return without_passwords(super().getMessage())


def print_crash(_kind: object, error: BaseException, _traceback: object) -> None:
    """For `sys.excepthook`."""
    print(without_passwords("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def hide_passwords_in_logs() -> None:
    """It changes the records, not a formatter, because libraries such as the hub's client add handlers of their own."""
    logging.setLogRecordFactory(_RecordWithoutPasswords)
