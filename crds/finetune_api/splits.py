"""Parses a `split` such as train[:20%]+test.

The grammar is that of the datasets library, which the commands that only plan or submit a job do not install.
"""

import re

from finetune_api.errors import JobError
from finetune_api.reasons import Reason

_NUMBER = r"(-?\d+(?:_\d+)*)%?"
_TERM = re.compile(rf"([^\[\]%:]+)(\[(?:{_NUMBER})?:(?:{_NUMBER})?\](\((?:closest|pct1_dropremainder)\))?)?")
_FORMS = "write it as train[:20%], train[10:20], train[-10%:] or train[:10%]+test, with whole numbers and no spaces"


def split_terms(text: str | None, uri_field: str) -> list[tuple[str | None, str]]:
    """Returns the name and the bounds of each term, such as ("train", "[:20%]"). A whole split has empty bounds."""
    if text is None:
        return [(None, "")]
    terms: list[tuple[str | None, str]] = []
    for term in text.split("+"):
        found = _TERM.fullmatch(term.strip())
        if found is None:
            raise invalid_slice(text, _FORMS, uri_field)
        name, bounds, start, end, rounding = found.groups("")
        if "%" in bounds and any(abs(int(bound or 0)) > 100 for bound in (start, end)):
            raise invalid_slice(text, "a percentage must lie between -100 and 100", uri_field)
        if rounding and "%" not in bounds:
            raise invalid_slice(text, f"{rounding} applies only to percentages", uri_field)
        terms.append((name, bounds))
    return terms


def split_field(uri_field: str) -> str:
    return f"{uri_field.rpartition('.')[0]}.split"


def invalid_slice(text: str, cause: str, uri_field: str) -> JobError:
    return JobError(Reason.INVALID_SPEC, f"{text!r} is not a valid slice; {cause}", split_field(uri_field))
