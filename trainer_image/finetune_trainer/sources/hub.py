"""The Hugging Face Hub: commits, listings and downloads, with retries and named failures."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import httpx2
from huggingface_hub import DatasetInfo, HfApi, ModelInfo, errors, get_token

from finetune_api.errors import JobError
from finetune_api.reasons import Reason

logger = logging.getLogger(__name__)

RETRY_SECONDS: tuple[float, ...] = (1, 2, 4, 8)
_PARALLEL_FILES = 8
_TOKEN_ADVICE = "set HF_TOKEN, in a cluster from a Secret in spec.pod.env"
# These are about the local cache, and wrap the reply that matters.
_WRAPPERS = (errors.LocalEntryNotFoundError, errors.RevisionResolutionError)

T = TypeVar("T")


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository."""

    repository: "Repository"
    commit: str
    files: list[str]

    def download(self, names: Sequence[str], folder: Path | None = None) -> list[Path]:
        """Into `folder`, or else into the user's hub cache."""
        repo = self.repository

        def fetch(name: str) -> Path:
            path = HfApi().hf_hub_download(repo.name, name, repo_type=repo.kind, revision=self.commit, local_dir=folder)
            return Path(str(path))

        return self._for_each(names, fetch)

    def tensor_shapes(self, names: Sequence[str]) -> dict[str, list[int]]:
        """From the headers of safetensors files, without downloading them."""

        def read(name: str) -> dict[str, list[int]]:
            header = HfApi().parse_safetensors_file_metadata(self.repository.name, name, revision=self.commit)
            return {key: tensor.shape for key, tensor in header.tensors.items()}

        return {key: shape for shapes in self._for_each(names, read) for key, shape in shapes.items()}

    def _for_each(self, names: Sequence[str], request: Callable[[str], T]) -> list[T]:
        with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
            return list(pool.map(lambda name: self.repository.ask(lambda: request(name)), names))


@dataclass(frozen=True)
class Repository:
    name: str
    kind: Literal["model", "dataset"]
    field: str
    """The field of the spec that names it."""

    def snapshot(self, revision: str) -> Snapshot:
        describe = HfApi().model_info if self.kind == "model" else HfApi().dataset_info
        info: ModelInfo | DatasetInfo = self.ask(lambda: describe(self.name, revision=revision))
        return Snapshot(self, str(info.sha), [file.rfilename for file in info.siblings or []])

    def remember(self, revision: str) -> None:
        """Note a branch's commit in the user's hub cache, so that the branch can be found there offline."""
        self.ask(lambda: HfApi().resolve_revision(self.name, repo_type=self.kind, revision=revision))

    def ask(self, request: Callable[[], T]) -> T:
        """Repeat a request while the hub is unwell, and never when it has given an answer."""
        waits = iter(RETRY_SECONDS)
        while True:
            try:
                return request()
            except (httpx2.HTTPError, errors.HFValidationError, errors.OfflineModeIsEnabled, *_WRAPPERS) as error:
                cause = error.__cause__ if isinstance(error, _WRAPPERS) else error
                if refusal := self._refusal(cause):
                    raise refusal from error
                if isinstance(cause, errors.OfflineModeIsEnabled) or (wait := next(waits, None)) is None:
                    raise self._unreachable(cause or error) from error
                logger.warning("The hub failed (%s); trying again in %s s", _summary(cause or error), wait)
                time.sleep(wait)

    def _refusal(self, error: BaseException | None) -> JobError | None:
        missing = Reason.MODEL_NOT_FOUND if self.kind == "model" else Reason.DATASET_NOT_FOUND
        if isinstance(error, errors.HFValidationError):
            return JobError(missing, f"{self.name!r} is not a repository's name; write owner/name", self.field)
        status = _status(error)
        if status is None or status >= 500 or status in (408, 429):
            return None
        if isinstance(error, errors.RevisionNotFoundError):
            field = "spec.model.revision" if self.kind == "model" else self.field
            return JobError(missing, f"{self.name} has no such branch, tag or commit", field)
        if status == 401 and get_token():
            return JobError(Reason.ACCESS_DENIED, "the hub rejected HF_TOKEN; it is wrong or has expired", self.field)
        if isinstance(error, errors.GatedRepoError):
            advice = "the token's account must accept its terms on the hub" if get_token() else _TOKEN_ADVICE
            return JobError(Reason.ACCESS_DENIED, f"{self.name} is gated; {advice}", self.field)
        if status == 403:
            return JobError(Reason.ACCESS_DENIED, f"the hub forbids reading {self.name}; check HF_TOKEN", self.field)
        return JobError(
            missing, f"the hub has no {self.kind} {self.name}; if it is private, {_TOKEN_ADVICE}", self.field
        )

    def _unreachable(self, error: BaseException) -> JobError:
        message = f"cannot reach the hub ({_summary(error)}); check the network, or copy {self.name} to a volume"
        return JobError(Reason.STORAGE_UNAVAILABLE, message, self.field)


def _status(error: BaseException | None) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _summary(error: BaseException) -> str:
    """Without the error's text, which can hold a signed address or a proxy's password."""
    return f"HTTP {status}" if (status := _status(error)) else type(error).__name__
