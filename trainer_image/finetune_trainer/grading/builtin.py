"""The graders that need no code. Each says whether one answer is right.

A grader's process imports this module, so it imports only the standard library until a job asks for math-verify.
"""

import json
import logging
import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

_NUMBER = re.compile(
    r"""
    (?: (?<![\w)\]}-]) (?P<minus>[-\u2212]) \\?[$€£¥]? )?  # The hyphen in 5-3 or COVID-19 is not a sign.
    (?P<digits> (?: \d{1,3}(?:,\d{3})+(?!\d) | \d+ ) (?:\.\d+)? | (?<![\w.])\.\d+ )
    (?P<exponent> [eE][-+]?\d{1,3}(?!\d) )?
    (?: /(?P<divisor>[1-9]\d*)(?!\d|[.,]\d) )?
    """,
    re.VERBOSE,
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_LATEX_SEPARATOR = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,|\u202f)(?=\d{3})")
_FENCE = re.compile(r"```(?:json)?(.*?)```", re.DOTALL | re.IGNORECASE)
_MARKED_MATH = re.compile(r"\$|\\boxed|\\\(|\\\[")
_LATEX_NAMES = re.compile(r"\\(?:text\w*|math\w+|mbox|begin|end)\{[^}]*\}|\\[A-Za-z]+|\b(?:sqrt|sin|cos|tan|log|exp)\b")
_PROSE = re.compile(r"\b[^\W\d_]{3,}|\b[^\W\d_]{2},? +\w|[^\W\d]: |^\*\*|\n")


class UnusableExpectedAnswer(Exception):
    """The row's expected answer gives the grader nothing to compare with."""


def is_right(builtin: str, pattern: str | None, answer: str, expected: str | None) -> bool:
    # A pattern that mentions the tags checks the format of the reasoning, so it has to see them.
    if not (pattern and "think>" in pattern):
        answer, expected = after_reasoning(answer), expected and after_reasoning(expected)
    expected = (expected or "").strip()
    if pattern:
        return _matches(re.compile(pattern), answer, expected)
    if builtin == "json":
        return _same_json(answer, expected)
    return _COMPARISONS[builtin](answer, _required(expected))


def after_reasoning(text: str) -> str:
    """Returns what follows <think>...</think>. A text that ends inside its reasoning has given no answer.

    The opening tag may be missing, because some chat templates write it into the prompt.
    """
    _, closed, rest = text.rpartition("</think>")
    if closed:
        return rest.lstrip()
    return "" if text.lstrip().startswith("<think>") else text


def _required(expected: str) -> str:
    if not expected:
        raise UnusableExpectedAnswer("the row has no expected answer")
    return expected


def _unusable(expected: str, problem: str) -> UnusableExpectedAnswer:
    shown = expected if len(expected) <= 60 else f"{expected[:60]}..."
    return UnusableExpectedAnswer(f"the expected answer {shown!r} {problem}")


def _same_number(answer: str, expected: str) -> bool:
    if (wanted := _last_number(expected)) is None:
        raise _unusable(expected, "holds no number")
    return _last_number(answer) == wanted


def _last_number(text: str) -> Fraction | None:
    matches = list(_NUMBER.finditer(_LATEX_FRACTION.sub(r"\1/\2", _LATEX_SEPARATOR.sub(",", text))))
    if not matches:
        return None
    last = matches[-1]
    # Decimal reads any number of digits, while int refuses more than a few thousand.
    value = Fraction(Decimal(last["digits"].replace(",", "") + (last["exponent"] or "")))
    return (-value if last["minus"] else value) / Fraction(Decimal(last["divisor"] or 1))


def _same_math(answer: str, expected: str) -> bool:
    from math_verify import verify  # It imports sympy, which takes a second.

    # math-verify's own time limits count a timeout as a wrong answer. We turn them off, and with them its warning that
    # they are off, because the grader's time limit reports a timeout as a failure.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    wanted = _parse_math(expected)
    if all(isinstance(form, str) for form in wanted):  # A string is math-verify's fallback for what it cannot parse.
        raise _unusable(expected, "holds no mathematical expression that math-verify can parse")
    return bool(verify(wanted, _parse_math(answer), timeout_seconds=None))


def _parse_math(text: str) -> list[Any]:
    """math-verify looks for a formula between dollar signs, and would read a bare x^2+1 as a number, so we add them."""
    from math_verify import parse

    if "\\boxed" not in text:
        text = re.split(r"(?<!#)####(?= *[-$\d])", text)[-1].strip()  # GSM8K's final answer follows this mark.
    is_bare = not _MARKED_MATH.search(text) and not _PROSE.search(_LATEX_NAMES.sub("", text))
    return list(parse(f"${text.removesuffix('.')}$" if is_bare else text, parsing_timeout=None))


def _same_json(answer: str, expected: str) -> bool:
    """Without an expected answer, any valid JSON is right."""
    given = _json_values(answer)
    if not expected:
        return bool(given)
    if not (wanted := _json_values(expected)):
        raise _unusable(expected, "is not JSON")
    return given == wanted


def _json_values(text: str) -> list[object]:
    """Returns a list with the value of the whole text or else of its last Markdown fence, or an empty list."""
    for candidate in (text, *_FENCE.findall(text)[-1:]):
        try:
            return [json.loads(candidate, parse_int=_json_number, parse_float=_json_number, parse_constant=_not_json)]
        except (ValueError, ArithmeticError, RecursionError):
            continue
    return []


def _json_number(text: str) -> tuple[Decimal]:
    """The tuple keeps 1 distinct from true, which Python would take as equal. 1 still equals 1.0."""
    return (Decimal(text),)


def _not_json(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def _matches(pattern: re.Pattern[str], answer: str, expected: str) -> bool:
    if not pattern.groups:
        return pattern.search(answer) is not None
    wanted = (_required(expected), _captured(pattern, expected))
    return (found := _captured(pattern, answer)) is not None and found in wanted


def _captured(pattern: re.Pattern[str], text: str) -> str | None:
    """Returns the first group that took part in the first match."""
    match = pattern.search(text)
    return next((group.strip() for group in match.groups() if group is not None), None) if match else None


_COMPARISONS: dict[str, Callable[[str, str], bool]] = {
    "exact-match": lambda answer, expected: answer.strip() == expected,
    "contains": lambda answer, expected: expected in answer,
    "number": _same_number,
    "math": _same_math,
}
