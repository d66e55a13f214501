"""The URIs of models, data and output."""

import re
from dataclasses import dataclass
from typing import Literal

from finetune_api.images import parse_image

Scheme = Literal["hf", "pvc", "s3", "configmap", "job", "oci", "path"]

MAX_URI_LENGTH = 1024
_FORMS: dict[Scheme, str] = {
    "hf": "hf://owner/name",
    "pvc": "pvc://claim/path",
    "s3": "s3://bucket/key",
    "configmap": "configmap://name/key",
    "job": "job://name",
    "oci": "oci://registry/repository:tag",
    "path": "a plain path",
}
OBJECT_NAME = r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?"
DOWNLOADED = ("hf://", "oci://")
"""How the address of a model begins if a job pins it and downloads it into a cache."""


@dataclass(frozen=True)
class Uri:
    scheme: Scheme
    root: str
    """The claim, bucket, ConfigMap or job, or the first segment of a hub URI. Empty for a plain path."""
    path: str


def parse_uri(text: str, allowed: tuple[Scheme, ...] = tuple(_FORMS)) -> Uri:
    """Splits a URI. Raises ValueError with the forms that would be accepted."""
    scheme, separator, rest = text.partition("://")
    if not separator:
        return Uri("path", "", text)
    if scheme == "path" or scheme not in allowed:
        raise ValueError(f"{scheme}:// is not supported here; use {', '.join(_FORMS[s] for s in allowed)}")
    if scheme == "oci":
        parse_image(text)
    form = _FORMS[scheme]
    root, _, path = rest.partition("/")
    if not root or (scheme in ("pvc", "configmap", "job") and not re.fullmatch(OBJECT_NAME, root)):
        raise ValueError(f"{text!r} does not start with a valid name; write {form}")
    if scheme == "job" and path.strip("/"):
        raise ValueError(f"{text!r} may name only a job; for a folder in its output, write that folder's own address")
    if ".." in rest.split("/"):
        raise ValueError(f"{text!r} must not contain '..'")
    return Uri(scheme, root, path.strip("/"))
