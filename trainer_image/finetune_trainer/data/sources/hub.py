"""Lists and downloads from the Hugging Face Hub, with retries, and turns its errors into job errors.

`snapshot_download` is not used. When the hub is unreachable it may return an incomplete folder, where a job must retry.
"""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar

import httpx2
from huggingface_hub import HfApi, RepoFile, errors, get_token
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from finetune_api.errors import JobError, RateLimited
from finetune_api.paths import is_confined
from finetune_api.reasons import Reason
from finetune_trainer.base.storage.failures import is_transient

logger = logging.getLogger(__name__)

RETRY_SECONDS: tuple[float, ...] = (1, 2, 4, 8)
MAX_REQUESTED_SECONDS = 900
"""The longest wait that is honoured when the hub asks for one. The hub's rate limits reset every five minutes."""
_PARALLEL_FILES = 8
TOKEN_ADVICE = "set HF_TOKEN, in a cluster from a Secret in spec.pod.env"
_CACHE_ERRORS = (errors.LocalEntryNotFoundError, errors.RevisionResolutionError)
"""Errors that only say that the local cache has no copy either. Their cause is the error that matters."""
_HUB_ERRORS = (httpx2.HTTPError, errors.HFValidationError, errors.OfflineModeIsEnabled, *_CACHE_ERRORS)

T = TypeVar("T")


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository."""

    repository: "Repository"
    commit: str
    sizes: dict[str, int]
    """The size of every file, or 0 where a mirror does not give it."""
    hashes: dict[str, str]
    """The SHA-256 of each large file, where the hub gives it."""

    @property
    def files(self) -> list[str]:
        return list(self.sizes)

    def download(self, names: Sequence[str], folder: Path | None = None) -> list[Path]:
        """Downloads the files into `folder`, or else into the user's hub cache."""
        repo, api = self.repository, HfApi()

        def fetch(name: str) -> Path:
            try:
                path = api.hf_hub_download(repo.name, name, repo_type=repo.kind, revision=self.commit, local_dir=folder)
            except (RuntimeError, ConnectionError, TimeoutError) as error:  # The Xet client has retried already.
                message = (
                    f"cannot download {name} from the hub's Xet storage; allow its hosts, or set HF_HUB_DISABLE_XET=1"
                )
                raise JobError(Reason.STORAGE_UNAVAILABLE, message, repo.field) from error
            return Path(str(path))

        return self._for_each(names, fetch)

    def tensor_shapes(self, names: Sequence[str]) -> dict[str, list[int]]:
        """Reads the tensor shapes from the headers of safetensors files, without downloading the files."""
        api = HfApi()

        def read(name: str) -> dict[str, list[int]]:
            header = api.parse_safetensors_file_metadata(self.repository.name, name, revision=self.commit)
            return {key: tensor.shape for key, tensor in header.tensors.items()}

        return {key: shape for shapes in self._for_each(names, read) for key, shape in shapes.items()}

    def _for_each(self, names: Sequence[str], request: Callable[[str], T]) -> list[T]:
        def request_with_retries(name: str) -> T:
            return self.repository.with_retries(partial(request, name))

        with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
            return list(pool.map(request_with_retries, names))


@dataclass(frozen=True)
class Repository:
    name: str
    kind: Literal["model", "dataset"]
    field: str
    """The field of the spec that names it."""

    def snapshot(self, revision: str) -> Snapshot:
        commit = str(
            self.with_retries(lambda: HfApi().repo_info(self.name, repo_type=self.kind, revision=revision)).sha
        )
        files = self.with_retries(partial(self._files, commit))
        if stray := next((name for name in (commit, *(file.path for file in files)) if not is_confined(name)), None):
            message = f"the hub lists {stray!r:.200} for {self.name}, which is not a path inside it; check HF_ENDPOINT"
            raise JobError(Reason.STORAGE_UNAVAILABLE, message, self.field)
        sizes = {file.path: file.size or 0 for file in files}
        return Snapshot(self, commit, sizes, {file.path: file.lfs.sha256 for file in files if file.lfs})

    def _files(self, commit: str) -> list[RepoFile]:
        """Lists the files through the paged tree API, since the `siblings` of `repo_info` may be silently truncated."""
        try:
            tree = HfApi().list_repo_tree(self.name, recursive=True, revision=commit, repo_type=self.kind)
            return [entry for entry in tree if isinstance(entry, RepoFile)]
        except errors.HfHubHTTPError as error:
            if _status(error) != 404:
                raise
            problem = f"the hub knows {self.name}, but does not list its files"
            advice = "if HF_ENDPOINT names a mirror, it must serve the tree API; or copy the files to a volume"
            raise JobError(Reason.STORAGE_UNAVAILABLE, f"{problem}; {advice}", self.field) from error

    def cache_revision(self, revision: str) -> None:
        """Note a branch's commit in the user's hub cache, so that the branch can be found there offline."""
        self.with_retries(lambda: HfApi().resolve_revision(self.name, repo_type=self.kind, revision=revision))

    def with_retries(self, request: Callable[[], T]) -> T:
        """Retries while the hub is down or overloaded, but never after it has refused the request."""
        waits = iter(RETRY_SECONDS)
        while True:
            try:
                return request()
            except httpx2.InvalidURL:  # Its text may quote a part of a password, so it is not kept as the cause.
                message = "HF_ENDPOINT or a proxy's variable is not a valid URL; percent-encode any password in it"
                raise JobError(Reason.INVALID_SPEC, message, self.field) from None
            except _HUB_ERRORS as error:
                cause = error.__cause__ if isinstance(error, _CACHE_ERRORS) and error.__cause__ else error
                if refusal := _refusal(cause, self.name, self.kind, self.field):
                    raise refusal from error
                summary = _summary(cause)
                wait = next(waits, None)
                requested = _requested_wait(cause)
                if _status(cause) == 429 and (wait is None or requested > MAX_REQUESTED_SECONDS):
                    advice = "try again later" if get_token() else f"its limits are higher with a token: {TOKEN_ADVICE}"
                    message = f"the hub limits the rate of requests (HTTP 429); {advice}"
                    raise RateLimited(message, self.field, requested) from error
                if wait is None or isinstance(cause, errors.OfflineModeIsEnabled):
                    message = f"cannot reach the hub ({summary}); check the network, or copy {self.name} to a volume"
                    raise JobError(Reason.STORAGE_UNAVAILABLE, message, self.field) from error
                wait = max(wait, min(requested, MAX_REQUESTED_SECONDS))
                logger.warning("The hub failed (%s); trying again in %s s", summary, wait)
                time.sleep(wait)


def _refusal(error: BaseException, name: str, kind: str, field: str) -> JobError | None:
    """Returns the error for a request that the hub has refused, or None if the failure may be transient."""
    missing = Reason.MODEL_NOT_FOUND if kind == "model" else Reason.DATASET_NOT_FOUND
    if isinstance(error, errors.HFValidationError):
        return JobError(missing, f"{name!r} is not a repository's name; write owner/name", field)
    status = _status(error)
    if status is None or is_transient(status):
        return None
    if isinstance(error, errors.RevisionNotFoundError):
        revision_field = "spec.model.revision" if kind == "model" else field
        return JobError(missing, f"{name} has no such branch, tag or commit", revision_field)
    if status == 401 and get_token():
        return JobError(Reason.ACCESS_DENIED, "the hub rejected HF_TOKEN; it is wrong or has expired", field)
    if isinstance(error, errors.GatedRepoError):
        advice = "the token's account must accept its terms on the hub" if get_token() else TOKEN_ADVICE
        return JobError(Reason.ACCESS_DENIED, f"{name} is gated; {advice}", field)
    if status == 403:
        return JobError(Reason.ACCESS_DENIED, f"the hub forbids reading {name}; check HF_TOKEN", field)
    return JobError(missing, f"the hub has no {kind} {name}; if it is private, {TOKEN_ADVICE}", field)


def _requested_wait(error: BaseException) -> float:
    """Returns the number of seconds that the hub, or a proxy in front of it, has asked the client to wait."""
    if not isinstance(error, errors.HfHubHTTPError):
        return 0
    headers = error.response.headers
    limit = parse_ratelimit_headers(headers) if _status(error) == 429 else None
    if limit:
        return float(limit.reset_in_seconds)
    after = headers.get("Retry-After", "").strip()
    if date := parsedate_tz(after):
        return mktime_tz(date) - time.time()
    return int(after) if after.isdecimal() else 0


def _summary(error: BaseException) -> str:
    """Describes an error without its own text, which can hold a signed URL or a proxy's password."""
    return f"HTTP {status}" if (status := _status(error)) else type(error).__name__


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
