"""Turns the errors of disks and of S3 into a JobError with a reason and a fix."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from finetune_api.errors import JobError, RateLimited
from finetune_api.reasons import Reason

_S3_KEYS = "give AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY from a Secret in spec.pod.envFrom"
_S3_RATE_LIMITS = ("429", "SlowDown", "TooManyRequests")
_CANNOT_WRITE = (PermissionError, FileNotFoundError, FileExistsError, NotADirectoryError)


@contextmanager
def named_storage_errors(field: str, *, writing: bool = False) -> Iterator[None]:
    """Turns storage errors in the block into a JobError.

    `field` is the spec field whose URI the block reads or, with `writing`, writes to.
    """
    try:
        yield
    except Exception as error:
        if named := storage_error(error, field, writing=writing):
            raise named from error
        raise


def storage_error(error: BaseException, field: str, *, writing: bool) -> JobError | None:
    """Returns the JobError that describes a storage error, or None if storage did not cause it."""
    cause = s3_cause(error)
    if cause and (code := _s3_code(cause)) in _S3_RATE_LIMITS:
        return RateLimited(f"S3 is rate-limiting requests ({code}); try again later", field)
    classified = _classify_s3(cause, writing) if cause else _classify_disk(error, writing)
    return JobError(*classified, field) if classified else None


def is_transient(status: int) -> bool:
    """Returns whether an HTTP status says that the same request may succeed later."""
    return status >= 500 or status in (408, 429)


def s3_cause(error: BaseException) -> BaseException | None:
    """Returns the botocore error that `error` is or wraps, or None.

    The error is recognised by its module's name, because botocore may not be installed.
    """
    for candidate in (error, error.__cause__):
        if type(candidate).__module__.startswith("botocore"):
            return candidate
    return None


def _classify_disk(error: BaseException, writing: bool) -> tuple[Reason, str] | None:
    if not isinstance(error, OSError):
        return None
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Reason.DISK_FULL, f"{error}; free some space or use a larger volume"
    if writing and (isinstance(error, _CANNOT_WRITE) or error.errno == errno.EROFS):
        return Reason.OUTPUT_NOT_WRITABLE, f"{error}; name a folder that this user may write to"
    if isinstance(error, PermissionError):
        return Reason.ACCESS_DENIED, f"{error}; make it readable for this user"
    return None


def _s3_code(error: BaseException) -> str:
    return str((getattr(error, "response", None) or {}).get("Error", {}).get("Code", type(error).__name__))


def _classify_s3(error: BaseException, writing: bool) -> tuple[Reason, str]:
    """Returns a reason and a message. It quotes only the error code, since a reply can contain the access key."""
    kind, code = type(error).__name__, _s3_code(error)
    if "Credentials" in kind:
        return Reason.ACCESS_DENIED, f"found no S3 credentials; {_S3_KEYS}"
    if code in ("401", "403", "AccessDenied", "InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken"):
        return Reason.ACCESS_DENIED, f"S3 refused the credentials ({code}); check the keys and the bucket's policy"
    if code == "NoSuchBucket" and writing:
        return Reason.OUTPUT_NOT_WRITABLE, "the bucket does not exist; create it first"
    if kind == "SSLError" or "CERTIFICATE_VERIFY_FAILED" in str(error):
        return Reason.ACCESS_DENIED, "the S3 server's certificate is not trusted; set AWS_CA_BUNDLE to its CA's file"
    return Reason.STORAGE_UNAVAILABLE, f"S3 failed ({code}); check AWS_ENDPOINT_URL and the network"
