"""Keeps the passwords in URLs, such as that of a hub mirror or a proxy, out of messages and logs."""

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
    # The general pattern misses a URL without a scheme, as a proxy's often is, and a password with an unescaped slash.
    # So the credentials found in environment variables are also replaced literally.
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
    """Prints a traceback with its passwords hidden. It has the signature of `sys.excepthook`."""
    print(without_passwords("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def hide_passwords_in_logs() -> None:
    """Hides passwords in all log records of this process.

    It replaces the record factory and not a formatter, because libraries such as the hub's client add their own
    handlers.
    """
    logging.setLogRecordFactory(_RecordWithoutPasswords)
