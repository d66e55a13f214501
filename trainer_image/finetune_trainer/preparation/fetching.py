"""Fetches what a run starts from: a whole model, and perhaps an adapter on it.

Earlier work is copied into the output, so that its own job may prune it or keep training meanwhile.
"""

import logging
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.named_models import errors_about, other_models
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.sources import ModelSpec
from finetune_trainer.base.storage.entries import content_key, ensure_entry, list_hashes, sha256_of
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.locations import resolve
from finetune_trainer.base.storage.scratch import check_disk_request
from finetune_trainer.data.sources.adapter_folder import AdapterFolder
from finetune_trainer.data.sources.config_overrides import stored_patch
from finetune_trainer.data.sources.model import fetch_model
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_files import ADAPTER_CONFIG, CONFIG, MODEL_FIELD, IsAdapter
from finetune_trainer.data.sources.model_folder import log_left_out
from finetune_trainer.data.sources.parent import BASE_FOLDER
from finetune_trainer.output.checkpoints.catalog import MANIFEST_NAME
from finetune_trainer.output.export.settings import tuned_config
from finetune_trainer.output.origins import (
    StoredAdapter,
    StoredCheckpoint,
    base_of_run,
    download_adapter,
    files_with_adapter,
    find_origin,
    write_files,
)
from finetune_trainer.output.own_copies import CACHE_FOLDER, OwnCopies, copy_name
from finetune_trainer.output.record import RunRecord
from finetune_trainer.preparation.start import Start, with_model

logger = logging.getLogger(__name__)

_BYTES_IN_FP32 = 4


def fetch_start(assignment: Assignment, stored_run: RunRecord | None = None, *, is_new_run: bool = False) -> Start:
    """Fetches the model that the spec names. `stored_run` is the record of the run that the output holds, if any.

    If a new run starts from a checkpoint, that is exported straight into base/, which saves copying it there later.
    """
    spec = assignment.spec.model
    if stored_run is None or not _names_same_model(stored_run, assignment.spec):
        return _Fetcher(assignment, {}, BASE_FOLDER if is_new_run else CACHE_FOLDER).fetch(spec)
    parent = stored_run.parent
    # These are the commits that the branches pointed at when the run began. .work records the base's commit too, but it
    # may have been deleted.
    commits = ({parent.uri: parent.commit} if parent else {}) | {stored_run.base_address: stored_run.model_commit}
    fetcher = _Fetcher(assignment, commits, CACHE_FOLDER)
    try:
        return fetcher.fetch(spec)
    except JobError as error:
        is_gone = error.reason in (Reason.MODEL_NOT_FOUND, Reason.STORAGE_UNAVAILABLE)
        if not (is_gone and (start := fetcher.own_copy(stored_run))):
            raise
        logger.warning("The run resumes from its own copy of %s: %s", spec.uri, error.message)
        return start


def fetch_other_models(assignment: Assignment, stored_run: RunRecord | None) -> dict[str, Start]:
    """Fetches the teacher and the reward models, and returns each under the field that names it.

    The result does not depend on them once it is trained, so base/ gets no copy of them.
    """
    fetched = {}
    for field, spec in other_models(assignment.spec).items():
        earlier = stored_run.other_models.get(field) if stored_run else None
        commits = earlier.commits if earlier and earlier.revision == spec.revision else {}
        with errors_about(field):
            fetched[field] = _Fetcher(assignment, commits, CACHE_FOLDER).fetch(spec)
    return fetched


def _names_same_model(run: RunRecord, spec: FineTuneJobSpec) -> bool:
    """Returns whether the spec names the run's model, even if the model and the output have been moved together."""
    stored = run.spec["model"]
    is_same_revision = stored.get("revision") == spec.model.revision
    return is_same_revision and run.is_same_address(stored["uri"], spec.model.uri, spec.output.uri)


class _Fetcher:
    def __init__(self, assignment: Assignment, commits: Mapping[str, str | None], models_folder: str) -> None:
        """`models_folder` is the output's folder into which a checkpoint of full fine-tuning is exported."""
        self._assignment = assignment
        self._commits = commits
        self._models_folder = models_folder
        self._output_uri = assignment.spec.output.uri.rstrip("/")
        self._output = resolve(self._output_uri, assignment)

    def fetch(self, spec: ModelSpec, *, is_base: bool = False) -> Start:
        origin = find_origin(spec, self._assignment.claims)
        if isinstance(origin, StoredCheckpoint):
            return self._checkpoint(origin)
        if isinstance(origin, StoredAdapter) and not is_base:
            return self._adapter(origin)
        commit = self._commits.get(origin.spec.uri)
        try:
            return Start(fetch_model(with_model(self._assignment, origin.spec), commit), origin.spec.uri, origin.parent)
        except IsAdapter:
            if is_base:
                raise
        with tempfile.TemporaryDirectory(prefix="finetune-") as scratch:
            pinned = spec.model_copy(update={"revision": commit or spec.revision})
            return self._adapter(download_adapter(pinned, Path(scratch)))

    def own_copy(self, run: RunRecord) -> Start | None:
        """Returns what the run started from, if the output has kept a copy of it."""
        with named_storage_errors("spec.output.uri"):
            base = base_of_run(run, self._assignment.spec.model, self._output_uri, self._output)
            kept = OwnCopies(self._output).named(run.parent.kept if run.parent else None)
        if not run.adapter_hash:
            return replace(self.fetch(base, is_base=True), parent=run.parent) if copy_name(base.uri) else None
        if kept is None:
            return None
        start, adapter = self.fetch(base, is_base=True), AdapterFolder(self._output / kept)
        with named_storage_errors("spec.output.uri"):
            return Start(replace(start.model, adapter_path=adapter.path), start.base_uri, run.parent, _hash_of(adapter))

    def _entry(self, folder: str, name: str, build: Callable[[Path], None]) -> str:
        """Builds the entry `name` in `folder`, unless the output has it already. Returns its path in the output."""
        with named_storage_errors("spec.output.uri", writing=True):
            path = OwnCopies(self._output).named(name) or f"{folder}/{name}"
            ensure_entry(self._output / path, build)
        return path

    def _checkpoint(self, origin: StoredCheckpoint) -> Start:
        def build(folder: Path) -> None:
            from finetune_trainer.preparation.checkpoint_export import export_checkpoint  # It imports torch.

            if "lora" not in origin.record.spec:
                check_disk_request(folder, _BYTES_IN_FP32 * origin.record.facts.model.parameters)
            logger.info("Exporting step %d of %s", origin.checkpoint.step, origin.record.name)
            export_checkpoint(origin, self._assignment, folder, fetch_start)
            list_hashes(folder)  # In base/, `finetune rm` tells the trainer's files from a user's by these.

        with named_storage_errors(MODEL_FIELD):
            name = content_key(sha256_of(origin.path / MANIFEST_NAME))
        if "lora" in origin.record.spec:
            adapter = AdapterFolder(self._output / self._entry(CACHE_FOLDER, name, build))
            return self._adapter(StoredAdapter(origin.spec, adapter, origin.parent, origin.base, origin.expected_base))
        uri = f"{self._output_uri}/{self._entry(self._models_folder, name, build)}"
        start = self.fetch(origin.spec.model_copy(update={"uri": uri}))
        return replace(start, parent=origin.parent.model_copy(update={"kept": name}))

    def _adapter(self, origin: StoredAdapter) -> Start:
        adapter = origin.folder
        with named_storage_errors(MODEL_FIELD):
            base = self.fetch(origin.base, is_base=True)
            difference, hashed = origin.expected_base.compare(base.model) if origin.expected_base else (None, {})
            if difference:
                raise origin.wrong_base(difference)
            files = files_with_adapter(base.model, adapter.tokenizer_files(), vocabulary_size=0)
            if size := adapter.resized_vocabulary(base.model):
                base_size = ModelConfig(base.model.path).vocabulary_size or 0
                files[CONFIG] = tuned_config(files[CONFIG], in_fp32=False, base_size=base_size, resized_vocabulary=size)
            files[ADAPTER_CONFIG] = (adapter.path / ADAPTER_CONFIG).read_bytes()
            adapter_hash = _hash_of(adapter)
            log_left_out(adapter.unknown_files(), origin.parent.uri)

        def build(folder: Path) -> None:
            write_files(files, folder)
            adapter.path.fs.get_file((adapter.path / adapter.weights_file).path, str(folder / adapter.weights_file))

        key = content_key(adapter_hash, {name: content.hex() for name, content in files.items()})
        entry = self._output / self._entry(CACHE_FOLDER, key, build)
        parent = origin.parent.model_copy(update={"kept": key})
        return Start(replace(base.model, adapter_path=entry), base.base_uri, parent, adapter_hash, hashed)


def _hash_of(adapter: AdapterFolder) -> str:
    scale = [adapter.config.get(key) for key in ("r", "lora_alpha", "use_rslora", "alpha_pattern")]
    patch = stored_patch(adapter.path)
    return content_key(sha256_of(adapter.path / adapter.weights_file), scale, *([patch] if patch else []))
