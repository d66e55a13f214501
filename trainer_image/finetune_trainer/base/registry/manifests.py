"""The parts of an image's manifest, and of an index of images, that are read here."""

import hashlib
from typing import Annotated

from pydantic import ConfigDict, Field

from finetune_api.base import ApiModel
from finetune_api.images import DIGEST

IMAGE_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
MANIFEST_TYPES = (
    IMAGE_MANIFEST,
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
PLAIN_LAYER = "application/vnd.oci.image.layer.v1.tar"
MODELS_FOLDER = "models"
"""The folder at the root of an image in which KServe expects the model."""


class _Part(ApiModel):
    model_config = ConfigDict(extra="ignore")


class Platform(_Part):
    os: str
    architecture: str


class Descriptor(_Part):
    media_type: str
    digest: Annotated[str, Field(pattern=f"^{DIGEST}$")]
    size: int
    platform: Platform | None = None


class Manifest(_Part):
    """An image has `layers`, and an index has `manifests`."""

    layers: list[Descriptor] = []
    manifests: list[Descriptor] = []
    annotations: dict[str, str] | None = None


def digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"
