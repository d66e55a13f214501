"""Resolves a URI from the spec to a path that can be read and written."""

import base64
import hashlib
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from upath import UPath

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError, NotMounted
from finetune_api.reasons import Reason
from finetune_api.uris import parse_uri

WORK_FOLDER = ".work"
POD_PROTOCOL = "pod"
"""The fsspec protocol of a PVC that the CLI reads through a pod. Like S3, it gives each file an ETag."""


def resolve(uri: str, assignment: Assignment) -> UPath:
    """Returns the path for a URI of any scheme except hf://, whose files `sources.hub` fetches."""
    return resolve_mounted(uri, assignment.claims, assignment.config_maps)


def resolve_mounted(uri: str, claims: Mapping[str, str], config_maps: Mapping[str, str]) -> UPath:
    address = parse_uri(uri, ("pvc", "s3", "configmap", "path"))
    if address.scheme == "path":
        return UPath(Path(uri).absolute())
    if address.scheme == "s3":
        path: UPath = UPath(f"s3://{address.root}/{address.path}", **_s3_options())
        return path
    mounts = claims if address.scheme == "pvc" else {**claims, **config_maps}
    if address.root not in mounts:
        error = NotMounted(uri, address.root)
        raise error if address.scheme == "pvc" else JobError(Reason.DATASET_NOT_FOUND, error.message)
    return (UPath(mounts[address.root]) / address.path).absolute()


def work_folder(assignment: Assignment) -> UPath:
    return resolve(assignment.spec.output.uri, assignment) / WORK_FOLDER


def runs_on_users_machine(assignment: Assignment) -> bool:
    """Returns whether this is `finetune run`, whose downloads go to the user's Hub cache for other runs to reuse."""
    return assignment.owner.startswith("local")


def is_local(path: UPath) -> bool:
    return path.protocol not in ("s3", POD_PROTOCOL)


def _s3_options() -> dict[str, Any]:
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or None
    options: dict[str, Any] = {
        "endpoint_url": endpoint,
        "use_listings_cache": False,  # Other pods write to the same bucket, so a cached listing would be stale.
        "fixed_upload_size": True,  # Cloudflare R2 refuses an upload whose parts differ in size.
    }
    if endpoint and "AWS_REQUEST_CHECKSUM_CALCULATION" not in os.environ:
        # GCS and other stores refuse the checksums that botocore adds by default.
        options["config_kwargs"] = {"request_checksum_calculation": "when_required"}
    if endpoint:
        _send_md5_with_deletions()
    return options


@cache
def _send_md5_with_deletions() -> None:
    """Adds a Content-MD5 header to DeleteObjects requests, which many stores require.

    botocore no longer sends it, and has no setting that restores it.
    """
    from botocore.handlers import BUILTIN_HANDLERS

    def add_header(params: dict[str, Any], **_: object) -> None:
        digest = hashlib.md5(params["body"], usedforsecurity=False).digest()
        params["headers"]["Content-MD5"] = base64.b64encode(digest).decode()

    BUILTIN_HANDLERS.append(("before-call.s3.DeleteObjects", add_header))
