"""Reads and writes the manifests and blobs of one repository, with retries, and turns failures into job errors.

The transfers of oras are not used, because they need each blob as a local file, and read it into memory to upload it.
"""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import urljoin

import oras.container
import requests
from pydantic import ValidationError

from finetune_api.errors import JobError
from finetune_api.images import ImageAddress
from finetune_api.reasons import Reason
from finetune_trainer.base.liveness import report_alive
from finetune_trainer.base.registry.credentials import LOGIN_ADVICE
from finetune_trainer.base.registry.manifests import IMAGE_MANIFEST, MANIFEST_TYPES, Descriptor, Manifest, digest_of
from finetune_trainer.base.registry.session import RegistrySession
from finetune_trainer.base.storage.failures import is_transient

logger = logging.getLogger(__name__)

RETRY_SECONDS: tuple[float, ...] = (1, 2, 4, 8, 16)
MAX_MANIFEST_BYTES = 4 * 2**20
_MAX_REQUESTED_SECONDS = 60
_CHUNK_BYTES = 2**16

T = TypeVar("T")


@dataclass(frozen=True)
class Blob:
    descriptor: Descriptor
    chunks: Callable[[], Iterator[bytes]]
    """Yields the content from its start, each time that it is called."""

    # With these two, requests streams the blob and states its length.
    def __iter__(self) -> Iterator[bytes]:
        return self.chunks()

    def __len__(self) -> int:
        return self.descriptor.size


class ImageRepository:
    def __init__(self, image: ImageAddress, field: str, *, pushing: bool) -> None:
        """`field` is the field of the spec that names the image."""
        self.image = image
        self._field = field
        self._pushing = pushing
        self._session = RegistrySession(image)
        self._container = oras.container.Container(image.name)
        # oras would take a host without a dot or a port for the first part of the repository.
        self._container.registry = self._session.hostname
        self._container.namespace, _, self._container.repository = image.repository.rpartition("/")

    def manifest(self, reference: str) -> tuple[str, Manifest] | None:
        """Returns the digest and the manifest that a tag or a digest names, or None if there is none."""

        def read() -> bytes | None:
            url, accepted = self._url(self._container.manifest_url(reference)), {"Accept": ", ".join(MANIFEST_TYPES)}
            with self._session.do_request(url, headers=accepted, stream=True) as response:
                if response.status_code == 404:
                    return None
                content = b""
                for chunk in self._checked(response).iter_content(_CHUNK_BYTES):
                    if len(content := content + chunk) > MAX_MANIFEST_BYTES:
                        raise self._failure(f"sent a manifest of more than {MAX_MANIFEST_BYTES:,} bytes")
                return content

        content = self.with_retries(read)
        if content is None:
            return None
        if reference.startswith("sha256:") and digest_of(content) != reference:
            raise self._failure(f"sent a manifest that does not have the digest {reference}")
        try:
            return digest_of(content), Manifest.model_validate_json(content)
        except ValidationError as error:
            raise self._failure("sent something other than an image's manifest") from error

    @contextmanager
    def read_blob(self, digest: str) -> Iterator[Iterator[bytes]]:
        """Gives the chunks of a blob. The caller checks the digest, and runs the whole block `with_retries`."""
        with self._session.get_blob(self._container, digest, stream=True) as response:
            yield self._checked(response).iter_content(_CHUNK_BYTES)

    def try_pushing(self) -> None:
        """Starts an upload and cancels it."""
        upload = self.with_retries(self._start_upload)
        # Cancelling may need the right to delete. A registry discards an abandoned upload by itself.
        with suppress(requests.RequestException):
            self._session.do_request(upload, "DELETE")

    def push_blob(self, blob: Blob) -> bool:
        """Uploads the blob unless the repository has it. Returns whether it was uploaded."""
        digest = blob.descriptor.digest

        def push() -> bool:
            if self._session.blob_exists({"digest": digest}, self._container):
                return False
            # It is one request, because registries disagree on whether a blob may come in parts, and of what size.
            headers = {"Content-Type": "application/octet-stream"}
            upload = self._start_upload()
            self._checked(self._session.do_request(upload, "PUT", headers, params={"digest": digest}, data=blob))
            return True

        return self.with_retries(push)

    def push_manifest(self, tag: str, content: bytes) -> None:
        url, headers = self._url(self._container.manifest_url(tag)), {"Content-Type": IMAGE_MANIFEST}
        self.with_retries(lambda: self._checked(self._session.do_request(url, "PUT", headers, data=content)))

    def with_retries(self, request: Callable[[], T]) -> T:
        """Retries while the registry is down or overloaded, but never after it has refused the request."""
        waits = iter(RETRY_SECONDS)
        while True:
            try:
                return request()
            except requests.RequestException as error:
                # Its text can hold a signed URL or a proxy's password, so it is neither shown nor kept as the cause.
                self._refuse_bad_tls(error)
                answer = error.response
                summary = type(error).__name__ if answer is None else f"HTTP {answer.status_code}"
                if (wait := next(waits, None)) is None:
                    raise self._failure(f"cannot be reached ({summary})") from None
                requested = "" if answer is None else answer.headers.get("Retry-After", "")
            wait = max(wait, min(int(requested), _MAX_REQUESTED_SECONDS) if requested.isdecimal() else 0)
            logger.warning("%s failed (%s); trying again in %s s", self.image.registry, summary, wait)
            time.sleep(wait)
            report_alive()

    def _start_upload(self) -> str:
        response = self._checked(self._session.do_request(self._url(self._container.upload_blob_url()), "POST"))
        if "Location" not in response.headers:
            raise self._failure("did not say where to upload")
        return urljoin(response.url, response.headers["Location"])

    def _url(self, without_scheme: str) -> str:
        return f"{self._session.prefix}://{without_scheme}"

    def _checked(self, response: requests.Response) -> requests.Response:
        status = response.status_code
        if is_transient(status):
            response.raise_for_status()
        if status in (401, 403):
            action = f"{'push to' if self._pushing else 'pull'} {self.image.name}"
            problem = (
                f"the login was refused, or may not {action}"
                if self._session.has_login
                else f"no login was found to {action}"
            )
            raise JobError(Reason.ACCESS_DENIED, f"{problem} (HTTP {status}); {LOGIN_ADVICE}", self._field)
        if status >= 300:
            # Only the error's code is quoted, because the rest of an answer may repeat the request's headers.
            code = re.search(rb'"code"\s*:\s*"([A-Z_]{1,40})"', next(response.iter_content(_CHUNK_BYTES), b""))
            answer = f"HTTP {status}" + (f", {code[1].decode()}" if code else "")
            fix = "check that the repository exists, and its quota and its rules for tags" if self._pushing else None
            raise self._failure(f"refused a request for {self.image.repository} ({answer})", fix)
        return response

    def _refuse_bad_tls(self, error: requests.RequestException) -> None:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            message = f"the certificate of {self.image.registry} is not trusted; set SSL_CERT_FILE to its CA's file"
            raise JobError(Reason.ACCESS_DENIED, message, self._field) from None
        if "WRONG_VERSION_NUMBER" in str(error):
            raise self._failure(
                "does not speak HTTPS", "give it a certificate: plain HTTP is only for loopback"
            ) from None

    def _failure(self, problem: str, fix: str | None = None) -> JobError:
        reason = Reason.PUBLISH_FAILED if self._pushing else Reason.STORAGE_UNAVAILABLE
        message = f"the registry {self.image.registry} {problem}; {fix or 'check the address and the network'}"
        return JobError(reason, message, self._field)
