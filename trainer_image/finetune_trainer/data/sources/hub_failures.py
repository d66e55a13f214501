"""What the hub's errors mean for a job."""

import httpx2
from huggingface_hub import errors, get_token

from finetune_api.errors import JobError
from finetune_api.reasons import Reason

_TOKEN_ADVICE = "set HF_TOKEN, in a cluster from a Secret in spec.pod.env"
# These are about the local cache, and wrap the reply that matters.
_WRAPPERS = (errors.LocalEntryNotFoundError, errors.RevisionResolutionError)

ERRORS = (httpx2.HTTPError, errors.HFValidationError, errors.OfflineModeIsEnabled, *_WRAPPERS)


def cause_of(error: BaseException) -> BaseException:
    return (error.__cause__ or error) if isinstance(error, _WRAPPERS) else error


def is_offline_mode(error: BaseException) -> bool:
    return isinstance(error, errors.OfflineModeIsEnabled)


def refusal(error: BaseException, name: str, kind: str, field: str) -> JobError | None:
    """The hub's answer about the repository `name`. None when it gave none, so that asking again may help."""
    missing = Reason.MODEL_NOT_FOUND if kind == "model" else Reason.DATASET_NOT_FOUND
    if isinstance(error, errors.HFValidationError):
        return JobError(missing, f"{name!r} is not a repository's name; write owner/name", field)
    status = _status(error)
    if status is None or status >= 500 or status in (408, 429):
        return None
    if isinstance(error, errors.RevisionNotFoundError):
        revision_field = "spec.model.revision" if kind == "model" else field
        return JobError(missing, f"{name} has no such branch, tag or commit", revision_field)
    if status == 401 and get_token():
        return JobError(Reason.ACCESS_DENIED, "the hub rejected HF_TOKEN; it is wrong or has expired", field)
    if isinstance(error, errors.GatedRepoError):
        advice = "the token's account must accept its terms on the hub" if get_token() else _TOKEN_ADVICE
        return JobError(Reason.ACCESS_DENIED, f"{name} is gated; {advice}", field)
    if status == 403:
        return JobError(Reason.ACCESS_DENIED, f"the hub forbids reading {name}; check HF_TOKEN", field)
    return JobError(missing, f"the hub has no {kind} {name}; if it is private, {_TOKEN_ADVICE}", field)


def summary(error: BaseException) -> str:
    """Without the error's text, which can hold a signed address or a proxy's password."""
    return f"HTTP {status}" if (status := _status(error)) else type(error).__name__


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
