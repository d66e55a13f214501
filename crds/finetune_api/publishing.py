"""Where a result can be published, and where it has been."""

import re
from collections.abc import Mapping
from typing import Any

from finetune_api.base import ApiModel
from finetune_api.images import TAGGED_IMAGE, refuse_credentials
from finetune_api.labels import OVERWRITE_ANNOTATION, PUBLISH_ANNOTATION

MAX_TARGETS = 8
_MAX_ANNOTATION_LENGTH = 100
_HUB_NAME = r"[a-zA-Z0-9_](?:[-a-zA-Z0-9._]{0,94}[a-zA-Z0-9_])?"
TARGET = rf"{TAGGED_IMAGE}|hf://{_HUB_NAME}/{_HUB_NAME}"
TARGET_FORM = "write oci://registry/repository:tag, with a lower-case repository and no digest, or hf://owner/name"


def valid_target(target: str) -> str:
    """Returns the address, or raises ValueError if nothing can be published there."""
    refuse_credentials(target)
    if not re.fullmatch(TARGET, target):
        raise ValueError(f"cannot publish to {target!r:.200}; {TARGET_FORM}")
    return target


class Published(ApiModel):
    """An address that holds the tuned model."""

    uri: str
    """The address, as spec.output.publish has it."""
    digest: str | None = None
    """For an oci:// address, the digest of the image's manifest."""
    commit: str | None = None
    """For an hf:// address, the commit that holds the model."""

    @property
    def described(self) -> str:
        return f"{self.uri} ({self.digest or self.commit})"


def publish_request(metadata: Mapping[str, Any]) -> str:
    """Returns a text that changes when a job's spec is edited, or its user asks for another try at publishing."""
    annotation = (metadata.get("annotations") or {}).get(PUBLISH_ANNOTATION, "")
    return f"{metadata.get('generation', 0)}/{annotation[:_MAX_ANNOTATION_LENGTH]}"


def overwritable_addresses(metadata: Mapping[str, Any]) -> tuple[str, ...]:
    """Returns the addresses for which `kubectl finetune publish --overwrite` has given consent."""
    return tuple((metadata.get("annotations") or {}).get(OVERWRITE_ANNOTATION, "").split())
