"""Publishes a result as a plain image, with the model under /models and its provenance in the annotations."""

import json
import logging

from finetune_api import GROUP
from finetune_api.errors import JobError
from finetune_api.images import parse_image
from finetune_api.publishing import Published
from finetune_trainer.base.registry.manifests import IMAGE_MANIFEST, Descriptor, Manifest, digest_of
from finetune_trainer.base.registry.repository import Blob, ImageRepository
from finetune_trainer.output.record import RunRecord
from finetune_trainer.publishing.layers import group_files, layer_of
from finetune_trainer.publishing.provenance import provenance
from finetune_trainer.publishing.result import PUBLISH_FIELD, Result, conflict, result_key

logger = logging.getLogger(__name__)

_CONFIG_TYPE = "application/vnd.oci.image.config.v1+json"


class ImageTarget:
    def __init__(self, uri: str) -> None:
        image = parse_image(uri)
        self._uri = uri
        self._tag = str(image.tag)
        self._repository = ImageRepository(image, PUBLISH_FIELD, pushing=True)

    def check(self, finished: RunRecord | None, *, overwrite: bool) -> None:
        """It recognises the run's own image by an annotation, because the digests of layers take minutes to compute."""
        self._repository.try_pushing()
        found = self._repository.manifest(self._tag)
        if found and not overwrite and not (finished and _annotation(found[1], "result") == result_key(finished)):
            raise self._conflict(*found)

    def publish(self, result: Result, *, overwrite: bool) -> Published:
        self._repository.try_pushing()
        groups = group_files(result.files)
        layers = [layer_of(files) for files in groups]
        if digest := self._digest_if_published(layers, overwrite=overwrite):
            return Published(uri=self._uri, digest=digest)
        for files, layer in zip(groups, layers, strict=True):
            is_new = self._repository.push_blob(layer)
            logger.info("%s %s", "Uploaded" if is_new else "The registry has", ", ".join(file.name for file in files))
        config = _config(layers)
        self._repository.push_blob(config)
        # A registry cannot set a tag on a condition, and someone else may have set it during the upload.
        if digest := self._digest_if_published(layers, overwrite=overwrite):
            return Published(uri=self._uri, digest=digest)
        manifest = _manifest(config, layers, result.record)
        self._repository.push_manifest(self._tag, manifest)
        return Published(uri=self._uri, digest=digest_of(manifest))

    def _digest_if_published(self, layers: list[Blob], *, overwrite: bool) -> str | None:
        """Returns the tag's digest if it has these layers, and None if the tag may be written."""
        found = self._repository.manifest(self._tag)
        if found and found[1].layers == [layer.descriptor for layer in layers]:
            return found[0]
        if found and not overwrite:
            raise self._conflict(*found)
        return None

    def _conflict(self, digest: str, manifest: Manifest) -> JobError:
        job = _annotation(manifest, "job")
        return conflict(self._uri, f"another image ({digest}" + (f", from the job {job!r:.100})" if job else ")"))


def _annotation(manifest: Manifest, name: str) -> str | None:
    return (manifest.annotations or {}).get(f"{GROUP}/{name}")


def _config(layers: list[Blob]) -> Blob:
    rootfs = {"type": "layers", "diff_ids": [layer.descriptor.digest for layer in layers]}
    content = _canonical({"architecture": "amd64", "os": "linux", "config": {}, "rootfs": rootfs})
    descriptor = Descriptor(media_type=_CONFIG_TYPE, digest=digest_of(content), size=len(content))
    return Blob(descriptor, lambda: iter([content]))


def _manifest(config: Blob, layers: list[Blob], record: RunRecord) -> bytes:
    return _canonical(
        {
            "schemaVersion": 2,
            "mediaType": IMAGE_MANIFEST,
            "config": config.descriptor.to_wire(),
            "layers": [layer.descriptor.to_wire() for layer in layers],
            "annotations": {f"{GROUP}/{name}": value for name, value in provenance(record).items()},
        }
    )


def _canonical(document: object) -> bytes:
    return json.dumps(document, sort_keys=True, separators=(",", ":")).encode()
