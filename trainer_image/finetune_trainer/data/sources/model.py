"""Finds a job's model on a volume or S3, or downloads it from the hub or a registry at a pinned revision."""

import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import huggingface_hub
from upath import UPath

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.images import is_image
from finetune_api.reasons import Reason
from finetune_api.spec.sources import ModelSpec
from finetune_api.uris import parse_uri
from finetune_trainer.base.storage.entries import content_key, ensure_entry, stamp_of, write_atomically
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.locations import is_local, resolve, runs_on_users_machine, work_folder
from finetune_trainer.base.storage.scratch import check_disk_request
from finetune_trainer.data.sources import model_files
from finetune_trainer.data.sources.hub import Repository, Snapshot
from finetune_trainer.data.sources.image import ModelImage, user_image_cache
from finetune_trainer.data.sources.model_files import CONFIG, MODEL_FIELD
from finetune_trainer.data.sources.model_folder import ModelFolder, log_left_out, stored_model

logger = logging.getLogger(__name__)

_CONVERTED_FOLDER = "converted"
_COPIES_OF_PICKLES = 2
"""The factor on disk space for pickled weights, which are on the disk together with their converted copy."""
_COMMIT = re.compile(r"[0-9a-f]{40}")
_HAS_COMPANIONS = ".companions"
"""The marker file of a download that has all the files that an export copies.

A download without it has only the files that training reads.
"""


def fetch_model(assignment: Assignment, commit: str | None = None) -> ModelFolder:
    """Fetches the whole model as safetensors, to where every pod can read it. A resumed run passes its `commit`."""
    model = _fetch(assignment, commit)
    with named_storage_errors(MODEL_FIELD):
        model_files.require_config(model.files)
        log_left_out(set(model.possible_companions).difference(model.companion_files), assignment.spec.model.uri)
        if not model_files.has_pickles(model.files):
            return model
        stamps = [(name, stamp_of(model.path / name)) for name in (*model.needed_files, *model.companion_files)]
    entry = work_folder(assignment) / _CONVERTED_FOLDER / content_key(str(model.path), stamps)
    with named_storage_errors("spec.output.uri", writing=True):
        ensure_entry(entry, partial(_convert, model))
    return ModelFolder(entry, model.trust_code, model.commit)


def _convert(model: ModelFolder, folder: Path) -> None:
    """Converts pickles to safetensors, so that each rank can read only its own shard and not the whole file."""
    from finetune_trainer.data.sources.pickles import convert_pickles  # It imports torch, which takes seconds.

    logger.info("Converting the model's pickled weights to safetensors")
    with named_storage_errors(MODEL_FIELD):
        size = sum((model.path / name).stat().st_size for name in model.weight_files)
        check_disk_request(folder if is_local(model.path) else Path(tempfile.gettempdir()), _COPIES_OF_PICKLES * size)
        source = model.local(weights=True)
    convert_pickles([source / name for name in model.weight_files], folder)
    for name in model.companion_files:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, folder / name)


def _fetch(assignment: Assignment, commit: str | None) -> ModelFolder:
    spec = assignment.spec.model
    repository = hub_repository(spec)
    if repository is None and not is_image(spec.uri):
        return stored_model(spec, assignment.claims)
    # A branch or a tag can move between attempts, and a checkpoint fits only the weights that it started from.
    pin = work_folder(assignment) / "commits" / content_key(repository.name if repository else spec.uri, spec.revision)
    with named_storage_errors("spec.output.uri", writing=True):
        revision = commit or (pin.read_text() if pin.exists() else spec.revision)
    if repository is None:
        folder = _from_image(ModelImage(spec.uri, revision), assignment)
    elif spec.cache_uri is None and runs_on_users_machine(assignment):
        folder = _in_user_cache(repository, revision, assignment)
    else:
        folder = _in_shared_cache(repository, revision, assignment)
    with named_storage_errors("spec.output.uri", writing=True):
        write_atomically(pin, str(folder.commit))
    return folder


def peek_model(spec: ModelSpec, claims: Mapping[str, str]) -> ModelFolder:
    """Returns the model's folder with its config and tokenizer, without downloading any weights."""
    if is_image(spec.uri):
        image = ModelImage(spec.uri, spec.revision)
        model = ModelFolder(image.peek(), spec.trust_remote_code, image.digest)
        model_files.require_config(model.files)
        return model
    repository = hub_repository(spec)
    if repository is None:
        return stored_model(spec, claims)
    try:
        snapshot = repository.snapshot(spec.revision)
    except JobError as error:
        return fall_back_to_cache(error, repository, spec.revision, spec.trust_remote_code)
    return _download(snapshot, None, code=spec.trust_remote_code, weights=False)


def hub_repository(spec: ModelSpec) -> Repository | None:
    if parse_uri(spec.uri).scheme != "hf":
        return None
    return Repository(spec.uri.removeprefix("hf://").strip("/"), "model", MODEL_FIELD)


def fall_back_to_cache(error: JobError, repository: Repository, revision: str, trust_code: bool) -> ModelFolder:
    """Returns the copy in the user's hub cache if `error` says that the hub is unreachable, and otherwise raises it."""
    if error.reason != Reason.STORAGE_UNAVAILABLE:
        raise error
    config = huggingface_hub.try_to_load_from_cache(repository.name, CONFIG, revision=revision)
    if not isinstance(config, str):
        raise error
    folder = UPath(config).parent
    logger.warning("The hub cannot be reached; using the cached commit %s", folder.name)
    return ModelFolder(folder, trust_code, commit=folder.name)


def _from_image(image: ModelImage, assignment: Assignment) -> ModelFolder:
    spec = assignment.spec.model
    with named_storage_errors("spec.model.cacheUri" if spec.cache_uri else "spec.output.uri", writing=True):
        if spec.cache_uri:
            cache = resolve(spec.cache_uri, assignment)
        else:
            cache = user_image_cache() if runs_on_users_machine(assignment) else work_folder(assignment)
        return ModelFolder(image.fetch(cache, weights=True), spec.trust_remote_code, image.digest)


def _in_user_cache(repository: Repository, revision: str, assignment: Assignment) -> ModelFolder:
    """Fetches into the user's hub cache.

    A commit never changes, so if its files are all there, the hub is not asked.
    """
    trust_code = assignment.spec.model.trust_remote_code

    def listing(commit: str) -> UPath:
        key = content_key(repository.name, commit, trust_code, _HAS_COMPANIONS)
        return work_folder(assignment) / "commits" / f"{key}.json"

    with named_storage_errors("spec.output.uri"):
        known = json.loads(listing(revision).read_text()) if listing(revision).exists() else None
    snapshot_parts = (f"models--{repository.name.replace('/', '--')}", "snapshots", revision)
    if known and Path(known["folder"]).parts[-3:] != snapshot_parts:
        known = None  # The listing comes from the output, and must not be able to point at a different model.
    # The folder may be in another user's cache. `Path.exists` would then raise, where `os.path.exists` says False.
    if known and all(os.path.exists(Path(known["folder"], name)) for name in known["files"]):  # noqa: PTH110
        return ModelFolder(UPath(known["folder"]), trust_code, revision)
    try:
        snapshot = repository.snapshot(revision)
    except JobError as error:
        return fall_back_to_cache(error, repository, revision, trust_code)
    model = _download(snapshot, None, code=trust_code, weights=True)
    repository.cache_revision(revision)
    files = [*model.needed_files, *model.companion_files]
    with named_storage_errors("spec.output.uri", writing=True):
        write_atomically(listing(snapshot.commit), json.dumps({"folder": model.path.path, "files": files}))
    return model


def _in_shared_cache(repository: Repository, revision: str, assignment: Assignment) -> ModelFolder:
    spec = assignment.spec.model
    cache = resolve(spec.cache_uri, assignment) if spec.cache_uri else work_folder(assignment)
    snapshot = None if _COMMIT.fullmatch(revision) else repository.snapshot(revision)
    commit = snapshot.commit if snapshot else revision
    variant = f"{commit}-with-code" if spec.trust_remote_code else commit
    entry = cache / "models" / repository.name.replace("/", "--") / variant
    hub_hashes: dict[str, str] = {}

    def download(folder: Path) -> None:
        logger.info("Downloading %s at %s", repository.name, commit)
        fetched = _download(snapshot or repository.snapshot(commit), folder, code=spec.trust_remote_code, weights=True)
        hub_hashes.update(fetched.hub_hashes)
        shutil.rmtree(folder / ".cache")
        (folder / _HAS_COMPANIONS).touch()

    with named_storage_errors("spec.model.cacheUri" if spec.cache_uri else "spec.output.uri", writing=True):
        ensure_entry(entry, download)
        if not (entry / _HAS_COMPANIONS).exists():
            _add_companions(entry, repository, commit)
    return ModelFolder(entry, spec.trust_remote_code, commit, hub_hashes)


def _add_companions(entry: UPath, repository: Repository, commit: str) -> None:
    """Downloads the companion files that a cached model lacks.

    A failure is only a warning, because a job that already ran on these weights must not start to depend on the hub.
    """
    try:
        snapshot = repository.snapshot(commit)
        missing = [name for name in model_files.possible_companions(snapshot.sizes) if not (entry / name).exists()]
        with tempfile.TemporaryDirectory(prefix="finetune-") as scratch:
            for name, file in zip(missing, snapshot.download(missing, Path(scratch)), strict=True):
                write_atomically(entry / name, file.read_bytes())
        write_atomically(entry / _HAS_COMPANIONS, "")
    except (JobError, PermissionError) as error:
        logger.warning("The export may lack the base's processor files, which the cached model lacks: %s", error)


def _download(snapshot: Snapshot, folder: Path | None, *, code: bool, weights: bool) -> ModelFolder:
    """Downloads the model into `folder`, or else into the user's hub cache."""
    names = set(model_files.small_files(snapshot.files, code=code))
    names.update(name for name in model_files.PROCESSOR_FILES if name in snapshot.files)
    # The config is fetched first and by itself, so that a gated model is refused after one request.
    (config,) = snapshot.download([CONFIG], folder)
    if weights:
        names.update(model_files.possible_companions(snapshot.sizes))
        names.update(model_files.weight_files(snapshot.files, lambda name: UPath(*snapshot.download([name], folder))))
    copies = _COPIES_OF_PICKLES if model_files.has_pickles(snapshot.files) else 1
    check_disk_request(folder, copies * sum(snapshot.sizes[name] for name in names))
    snapshot.download(sorted(names - {CONFIG}), folder)
    return ModelFolder(UPath(config.parent), code, snapshot.commit, snapshot.hashes)
