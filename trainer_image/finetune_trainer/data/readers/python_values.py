"""Parses lists and dicts in Python's repr format, which is how pandas and `datasets` write them into a table's cell."""

import ast
import re
from typing import Any

from finetune_trainer.data.readers.rows import MAX_NESTING

_STRING = r"""'[^'\\\n]*+(?:\\.[^'\\\n]*+)*+'|"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+\""""
_TOKEN = re.compile(rf"\s*+(?:({_STRING}|-?\d[\d.e+-]*+|True|False|None|nan)|array\(|,\s*dtype=\w+\)|([\[\]{{}},:)]))")
_CLOSING = {"[": "]", "{": "}"}
_CONSTANTS = {"True": True, "False": False, "None": None, "nan": None}


def parse_python(text: str) -> Any:
    """Parses the text, or returns None if it is not such a value. Only single strings and numbers are evaluated.

    NumPy, through which `datasets` prints, puts no comma between the items of a list and wraps inner ones in
    `array(...)`. Python's own parser would refuse the second, and join neighbouring strings into one.
    """
    opened: list[tuple[str, list[Any]]] = [("", [])]
    at, end = 0, len(text.rstrip())
    while at < end:
        if not (token := _TOKEN.match(text, at)) or len(opened) > MAX_NESTING:
            return None
        at = token.end()
        scalar, sign = token.groups()
        if scalar:
            try:
                opened[-1][1].append(_CONSTANTS[scalar] if scalar in _CONSTANTS else ast.literal_eval(scalar))
            except (SyntaxError, ValueError):
                return None
        elif sign in _CLOSING:
            opened.append((sign, []))
        elif sign in _CLOSING.values():
            opening, items = opened.pop()
            if _CLOSING.get(opening) != sign or (sign == "}" and not _are_keys_and_values(items)):
                return None
            opened[-1][1].append(items if sign == "]" else dict(zip(items[::2], items[1::2], strict=True)))
    return opened[0][1][0] if len(opened) == len(opened[0][1]) == 1 else None


def _are_keys_and_values(items: list[Any]) -> bool:
    return len(items) % 2 == 0 and all(isinstance(key, str) for key in items[::2])
