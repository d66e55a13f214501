"""Tells apart the three things that model.chatTemplate may hold: a name, an address, or a template's text."""

import re
from contextlib import suppress

from finetune_api.uris import MAX_URI_LENGTH, parse_uri

TEMPLATE_FIELD = "spec.model.chatTemplate"
TEMPLATE_NAMES = ("alpaca", "chatml")
MAX_TEMPLATE_LENGTH = 49_152

_JINJA = re.compile(r"\{[{%]")


def is_jinja(text: str) -> bool:
    return bool(_JINJA.search(text))


def is_template_file(name: str) -> bool:
    return name.lower().endswith((".jinja", ".jinja2", ".j2"))


def template_address(value: str | None) -> str | None:
    """Returns the value if it is a valid address, and otherwise None."""
    if value and not is_jinja(value):
        with suppress(ValueError):  # `check_literal_fields` reports it.
            check_template_address(value)
            return value
    return None


def check_template_address(value: str) -> None:
    """Raises ValueError unless the value is an address. A bare word never is, so that a mistyped name is refused."""
    is_one_line = len(value) <= MAX_URI_LENGTH and value.isprintable()
    if not (is_one_line and ("/" in value or is_template_file(value))):
        raise ValueError(
            f"{value!r:.100} is not a known template; give {' or '.join(TEMPLATE_NAMES)}, the address of a model or of "
            "a .jinja file, such as hf://owner/name or ./folder, or the text of a Jinja template"
        )
    parse_uri(value, ("hf", "pvc", "s3", "configmap", "path"))
