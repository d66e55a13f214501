"""The URIs of models, data and output."""

import re
from dataclasses import dataclass
from typing import Literal

Scheme = Literal["hf", "pvc", "s3", "configmap", "path"]

MAX_URI_LENGTH = 1024
_FORMS: dict[Scheme, str] = {
    "hf": "hf://owner/name",
    "pvc": "pvc://claim/path",
    "s3": "s3://bucket/key",
    "configmap": "configmap://name/key",
    "path": "a plain path",
}
_OBJECT_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")


@dataclass(frozen=True)
class Uri:
    scheme: Scheme
    root: str
    """The claim, bucket or ConfigMap, or the first segment of a hub URI. Empty for a plain path."""
    path: str


def parse_uri(text: str, allowed: tuple[Scheme, ...] = tuple(_FORMS)) -> Uri:
    """Splits a URI. Raises ValueError with the forms that would be accepted."""
    scheme, separator, rest = text.partition("://")
    if not separator:
        return Uri("path", "", text)
    if scheme == "path" or scheme not in allowed:
        raise ValueError(f"{scheme}:// is not supported here; use {', '.join(_FORMS[s] for s in allowed)}")
    form = _FORMS[scheme]
    root, _, path = rest.partition("/")
    if not root or (scheme in ("pvc", "configmap") and not _OBJECT_NAME.fullmatch(root)):
        raise ValueError(f"{text!r} does not start with a valid name; write {form}")
    if ".." in rest.split("/"):
        raise ValueError(f"{text!r} must not contain '..'")
    return Uri(scheme, root, path.strip("/"))
