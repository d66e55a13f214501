"""The Hugging Face Hub: commits, listings and downloads, with retries."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import huggingface_hub  # Its names load on first use, which a job that is prepared already never pays for.

from finetune_api.errors import JobError
from finetune_api.reasons import Reason

logger = logging.getLogger(__name__)

RETRY_SECONDS: tuple[float, ...] = (1, 2, 4, 8)
_PARALLEL_FILES = 8

T = TypeVar("T")


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository."""

    repository: "Repository"
    commit: str
    files: list[str]

    def download(self, names: Sequence[str], folder: Path | None = None) -> list[Path]:
        """Into `folder`, or else into the user's hub cache."""
        repo, api = self.repository, huggingface_hub.HfApi()

        def fetch(name: str) -> Path:
            path = api.hf_hub_download(repo.name, name, repo_type=repo.kind, revision=self.commit, local_dir=folder)
            return Path(str(path))

        return self._for_each(names, fetch)

    def tensor_shapes(self, names: Sequence[str]) -> dict[str, list[int]]:
        """From the headers of safetensors files, without downloading them."""
        api = huggingface_hub.HfApi()

        def read(name: str) -> dict[str, list[int]]:
            header = api.parse_safetensors_file_metadata(self.repository.name, name, revision=self.commit)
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
        api = huggingface_hub.HfApi()
        describe = api.model_info if self.kind == "model" else api.dataset_info
        info = self.ask(lambda: describe(self.name, revision=revision))
        return Snapshot(self, str(info.sha), [file.rfilename for file in info.siblings or []])

    def remember(self, revision: str) -> None:
        """Note a branch's commit in the user's hub cache, so that the branch can be found there offline."""
        self.ask(lambda: huggingface_hub.HfApi().resolve_revision(self.name, repo_type=self.kind, revision=revision))

    def ask(self, request: Callable[[], T]) -> T:
        """Repeat a request while the hub is unwell, and never when it has given an answer."""
        from finetune_trainer.data.sources import hub_failures  # It imports the HTTP client.

        waits = iter(RETRY_SECONDS)
        while True:
            try:
                return request()
            except hub_failures.ERRORS as error:
                cause = hub_failures.cause_of(error)
                if refusal := hub_failures.refusal(cause, self.name, self.kind, self.field):
                    raise refusal from error
                summary = hub_failures.summary(cause)
                if hub_failures.is_offline_mode(cause) or (wait := next(waits, None)) is None:
                    message = f"cannot reach the hub ({summary}); check the network, or copy {self.name} to a volume"
                    raise JobError(Reason.STORAGE_UNAVAILABLE, message, self.field) from error
                logger.warning("The hub failed (%s); trying again in %s s", summary, wait)
                time.sleep(wait)
