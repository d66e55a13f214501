"""Where a result can be published, and where it has been."""

import re

from finetune_api.base import ApiModel
from finetune_api.images import TAGGED_IMAGE, refuse_credentials

MAX_TARGETS = 8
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
