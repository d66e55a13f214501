"""The model as a folder: found on a volume or S3, or fetched from the hub at a pinned commit."""

import hashlib
import logging
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from upath import UPath

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.sources import ModelSpec
from finetune_api.uris import parse_uri
from finetune_trainer.sources import model_files
from finetune_trainer.sources.hub import Repository, Snapshot
from finetune_trainer.sources.model_files import CONFIG, MODEL_FIELD, WEIGHT_INDEX, Tensor
from finetune_trainer.storage.entries import content_key, ensure_entry, local_copy, write_whole
from finetune_trainer.storage.failures import named_storage_errors
from finetune_trainer.storage.locations import resolve, resolve_mounted, runs_on_users_machine, work_folder

logger = logging.getLogger(__name__)

_COMMIT = re.compile(r"[0-9a-f]{40}")
_SAMPLES = 64
_SAMPLE_BYTES = 2**16


@dataclass(frozen=True)
class ModelFolder:
    path: UPath
    trust_code: bool
    commit: str | None = None

    @cached_property
    def files(self) -> list[str]:
        templates = self.path / model_files.TEMPLATE_FOLDER
        names = [file.name for file in self.path.iterdir()]
        return names + [
            f"{templates.name}/{file.name}" for file in (templates.iterdir() if templates.name in names else ())
        ]

    @property
    def small_files(self) -> list[str]:
        return model_files.small_files(self.files, code=self.trust_code)

    @property
    def weight_files(self) -> list[str]:
        return model_files.weight_files(self.files, self.path.joinpath)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        headers = (model_files.read_tensors(self.path / name) for name in self.weight_files)
        return {name: tensor for header in headers for name, tensor in header.items()}

    def check_weights(self) -> None:
        """An interrupted copy leaves a short file, which would otherwise show only once GPUs are held."""
        ends = {tensor.file: tensor.end for tensor in sorted(self.tensors.values(), key=lambda tensor: tensor.end)}
        for file, end in ends.items():
            if (size := file.stat().st_size) < end:
                raise model_files.damaged(file.name, f"has {size:,} of its {end:,} bytes")

    def content_hash(self) -> str:
        """Tells models apart wherever they lie, from the config and evenly spread samples of each weight file."""
        digest = hashlib.sha256((self.path / CONFIG).read_bytes())
        for file in (self.path / name for name in self.weight_files):
            size = file.stat().st_size
            starts = list(range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)))
            ends = [min(size, start + _SAMPLE_BYTES) for start in starts]
            digest.update(str(size).encode())
            for sample in file.fs.cat_ranges([file.path] * len(starts), starts, ends, on_error="raise"):
                digest.update(sample)
        return digest.hexdigest()

    def local(self, *, weights: bool) -> Path:
        index = [WEIGHT_INDEX] if WEIGHT_INDEX in self.files else []
        return local_copy(self.path, self.small_files + (index + self.weight_files if weights else []))


def fetch_model(assignment: Assignment) -> ModelFolder:
    """The whole model, where every pod of the job can read it."""
    spec = assignment.spec.model
    repository = hub_repository(spec)
    if repository is None:
        return stored_model(spec, assignment.claims)
    # A branch can move between attempts, and a checkpoint fits only the weights that it started from.
    pin = work_folder(assignment) / "commits" / content_key(repository.name, spec.revision)
    with named_storage_errors("spec.output.uri", writing=True):
        revision = pin.read_text() if pin.exists() else spec.revision
    if spec.cache_uri is None and runs_on_users_machine(assignment):
        folder = in_user_cache(repository, revision, trust_code=spec.trust_remote_code, weights=True)
    else:
        folder = _in_shared_cache(repository, revision, assignment)
    with named_storage_errors("spec.output.uri", writing=True):
        write_whole(pin, str(folder.commit))
    return folder


def peek_model(spec: ModelSpec, claims: Mapping[str, str]) -> ModelFolder:
    """Config and tokenizer, with no weights downloaded."""
    if repository := hub_repository(spec):
        return in_user_cache(repository, spec.revision, trust_code=spec.trust_remote_code, weights=False)
    return stored_model(spec, claims)


def stored_model(spec: ModelSpec, claims: Mapping[str, str]) -> ModelFolder:
    path = resolve_mounted(spec.uri, claims, {})
    with named_storage_errors(MODEL_FIELD):
        if not path.is_dir():
            advice = "name the folder that holds config.json, or hf://owner/name for a model on the hub"
            raise JobError(Reason.MODEL_NOT_FOUND, f"{spec.uri} is not a folder; {advice}", MODEL_FIELD)
    return ModelFolder(path, spec.trust_remote_code)


def hub_repository(spec: ModelSpec) -> Repository | None:
    return Repository(spec.uri.removeprefix("hf://").strip("/"), "model", MODEL_FIELD) if _on_hub(spec) else None


def in_user_cache(repository: Repository, revision: str, *, trust_code: bool, weights: bool) -> ModelFolder:
    try:
        snapshot = repository.snapshot(revision)
    except JobError as error:
        if error.reason == Reason.STORAGE_UNAVAILABLE and (cached := cached_model(repository, revision, trust_code)):
            logger.warning("The hub cannot be reached; using the cached commit %s", cached.commit)
            return cached
        raise
    folder = _download(snapshot, None, code=trust_code, weights=weights)
    if weights:
        repository.remember(revision)
    return ModelFolder(UPath(folder), trust_code, snapshot.commit)


def cached_model(repository: Repository, revision: str, trust_code: bool) -> ModelFolder | None:
    config = try_to_load_from_cache(repository.name, CONFIG, revision=revision)
    return ModelFolder(UPath(config).parent, trust_code, Path(config).parent.name) if isinstance(config, str) else None


def _on_hub(spec: ModelSpec) -> bool:
    return parse_uri(spec.uri).scheme == "hf"


def _in_shared_cache(repository: Repository, revision: str, assignment: Assignment) -> ModelFolder:
    spec = assignment.spec.model
    cache = resolve(spec.cache_uri, assignment) if spec.cache_uri else work_folder(assignment)
    snapshot = None if _COMMIT.fullmatch(revision) else repository.snapshot(revision)
    commit = snapshot.commit if snapshot else revision
    variant = f"{commit}-with-code" if spec.trust_remote_code else commit
    entry = cache / "models" / repository.name.replace("/", "--") / variant

    def download(folder: Path) -> None:
        logger.info("Downloading %s at %s", repository.name, commit)
        _download(snapshot or repository.snapshot(commit), folder, code=spec.trust_remote_code, weights=True)
        shutil.rmtree(folder / ".cache")

    with named_storage_errors("spec.model.cacheUri" if spec.cache_uri else "spec.output.uri", writing=True):
        ensure_entry(entry, download)
    return ModelFolder(entry, spec.trust_remote_code, commit)


def _download(snapshot: Snapshot, folder: Path | None, *, code: bool, weights: bool) -> Path:
    small = model_files.small_files(snapshot.files, code=code)
    # One file alone first, so that a gated model is refused after one request.
    (config,) = snapshot.download([CONFIG], folder)
    large = (
        model_files.weight_files(snapshot.files, lambda n: UPath(*snapshot.download([n], folder))) if weights else []
    )
    snapshot.download([name for name in small + large if name != CONFIG], folder)
    return config.parent
