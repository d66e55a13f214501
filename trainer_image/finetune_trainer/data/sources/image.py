"""Downloads a model from an OCI registry, where it is the /models folder of an image."""

import logging
import re
import tempfile
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import constants
from upath import UPath

from finetune_api.errors import JobError
from finetune_api.images import DIGEST, parse_image
from finetune_api.reasons import Reason
from finetune_trainer.base.registry.manifests import Descriptor, Manifest, Platform
from finetune_trainer.base.storage.entries import ensure_entry
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.scratch import check_disk_request
from finetune_trainer.data.sources.image_layers import Files, Layer, apply_layer, is_compressed, place_files, read_layer
from finetune_trainer.data.sources.model_files import MODEL_FIELD

if TYPE_CHECKING:
    from finetune_trainer.base.registry.repository import ImageRepository

logger = logging.getLogger(__name__)

_USUAL_PLATFORM = Platform(os="linux", architecture="amd64")
_USUAL_EXPANSION = 1.5
"""A generous estimate of how much a compressed layer of weights grows when it is unpacked."""


def image_entry(digest: str) -> str:
    """Returns the path of an image's model inside a cache."""
    return f"models/oci/{digest.removeprefix('sha256:')}"


def user_image_cache() -> UPath:
    """Returns a folder beside the user's hub cache, so that HF_HOME moves both."""
    return UPath(constants.HF_ASSETS_CACHE) / "finetune-operator"


class ModelImage:
    def __init__(self, uri: str, revision: str) -> None:
        """If `revision` is a digest, it takes the place of the address's tag."""
        self._uri = uri
        self._address = parse_image(uri)
        self._pinned = self._address.digest or (revision if re.fullmatch(DIGEST, revision) else None)

    @cached_property
    def digest(self) -> str:
        """The registry is asked only for a tag, so a pinned image that is in a cache needs no login."""
        return self._pinned or self._manifest(str(self._address.tag))[0]

    def fetch(self, cache: UPath, *, weights: bool) -> UPath:
        """Returns the model's folder in `cache`. Without `weights`, a whole model's weight files have only a header."""
        entry = cache / (image_entry(self.digest) + ("" if weights else "-headers"))
        ensure_entry(entry, partial(self._unpack, weights=weights))
        return entry

    def peek(self) -> UPath:
        with named_storage_errors(MODEL_FIELD, writing=True):
            return self.fetch(user_image_cache(), weights=False)

    @cached_property
    def _repository(self) -> "ImageRepository":
        from finetune_trainer.base.registry.repository import ImageRepository  # Most jobs need not import oras.

        return ImageRepository(self._address, MODEL_FIELD, pushing=False)

    def _manifest(self, reference: str) -> tuple[str, Manifest]:
        if found := self._repository.manifest(reference):
            return found
        message = (
            f"the registry has no {reference} in {self._address.name}; check the address, or push that image again"
        )
        raise JobError(Reason.MODEL_NOT_FOUND, message, MODEL_FIELD)

    def _layers(self) -> list[Descriptor]:
        _, manifest = self._manifest(self.digest)
        # Build tools add attestations to an index, under the system "unknown".
        images = [own for own in manifest.manifests if not (own.platform and own.platform.os == "unknown")]
        if images:  # The choice does not depend on this machine, so that one digest always means the same files.
            chosen = next((own for own in images if own.platform == _USUAL_PLATFORM), images[0])
            _, manifest = self._manifest(chosen.digest)
        return manifest.layers

    def _unpack(self, folder: Path, *, weights: bool) -> None:
        layers = self._layers()
        size = sum(int(layer.size * (_USUAL_EXPANSION if is_compressed(layer) else 1)) for layer in layers)
        if weights:
            check_disk_request(folder, size)
            logger.info("Downloading %s at %s", self._uri, self.digest)
        files: Files = {}
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
            for index, descriptor in enumerate(layers):
                read = partial(self._read_layer, descriptor, Path(scratch, str(index)), weights)
                files = apply_layer(files, self._repository.with_retries(read))
            place_files(files, folder)

    def _read_layer(self, descriptor: Descriptor, scratch: Path, weights: bool) -> Layer:
        scratch.mkdir(exist_ok=True)
        with self._repository.read_blob(descriptor.digest) as chunks:
            return read_layer(chunks, descriptor, scratch, weights=weights)
