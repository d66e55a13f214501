"""The oci:// address of an image that holds a model."""

import ipaddress
import re
from dataclasses import dataclass

# These follow the grammar of the OCI distribution specification. The API server runs them too, so they are valid RE2.
_REGISTRY = r"(?:[a-zA-Z0-9](?:[-a-zA-Z0-9.]*[a-zA-Z0-9])?|\[[0-9a-fA-F:]+\])(?::[0-9]{1,5})?"
_COMPONENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REPOSITORY = rf"{_COMPONENT}(?:/{_COMPONENT})*"
_TAG = r"[a-zA-Z0-9_][-a-zA-Z0-9._]{0,127}"
DIGEST = r"sha256:[0-9a-f]{64}"
TAGGED_IMAGE = rf"oci://{_REGISTRY}/{_REPOSITORY}:{_TAG}"
IMAGE = rf"oci://{_REGISTRY}/{_REPOSITORY}(?::{_TAG}|(?::{_TAG})?@{DIGEST})"
IMAGE_FORM = "write oci://registry/repository:tag or oci://registry/repository@sha256:..., with a lower-case repository"
NO_CREDENTIALS = "must not hold credentials; keep them in spec.registrySecret, Docker's config.json or HF_TOKEN"


@dataclass(frozen=True)
class ImageAddress:
    registry: str
    """The host, with its port if the address has one."""
    repository: str
    tag: str | None
    digest: str | None

    @property
    def name(self) -> str:
        return f"{self.registry}/{self.repository}"

    @property
    def is_on_loopback(self) -> bool:
        return is_loopback(re.sub(r":\d+$", "", self.registry).strip("[]"))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_image(uri: str) -> bool:
    return uri.startswith("oci://")


def refuse_credentials(uri: str) -> None:
    """Raises a ValueError that does not quote the address."""
    if re.search(r"^[a-z]+://[^/]*@|@.*/", uri):
        raise ValueError(f"the address {NO_CREDENTIALS}")


def parse_image(uri: str) -> ImageAddress:
    """Splits the address, or raises ValueError with the forms that would be accepted."""
    refuse_credentials(uri)
    if not re.fullmatch(IMAGE, uri):
        raise ValueError(f"{uri!r} is not the address of an image; {IMAGE_FORM}")
    registry, _, rest = uri.removeprefix("oci://").partition("/")
    rest, _, digest = rest.partition("@")
    repository, _, tag = rest.partition(":")
    return ImageAddress(registry, repository, tag or None, digest or None)
