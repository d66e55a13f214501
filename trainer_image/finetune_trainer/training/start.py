"""Fetches what a run starts from: a whole model, and perhaps an adapter on it.

Earlier work is copied into .work, so that its own job may prune it or go on meanwhile.
"""

import logging
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.sources import ModelSpec
from finetune_trainer.base.storage.entries import content_key, ensure_entry, is_complete, sha256_of
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.locations import work_folder
from finetune_trainer.data.sources.model import fetch_model
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_files import ADAPTER_CONFIG, CONFIG, MODEL_FIELD, IsAdapter
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.data.sources.parent import PARENTS_FOLDER, Parent
from finetune_trainer.output.checkpoints.catalog import MANIFEST_NAME
from finetune_trainer.output.export.settings import tuned_config
from finetune_trainer.output.origins import (
    StoredAdapter,
    StoredCheckpoint,
    adapter_on_hub,
    files_with_adapter,
    find_origin,
    write_files,
)
from finetune_trainer.output.record import RunRecord

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    model: ModelFolder
    """Its `tuned` folder holds the adapter."""
    base_uri: str
    parent: Parent | None
    adapter_hash: str | None = None


def fetch_start(assignment: Assignment, stored_run: RunRecord | None = None) -> Start:
    """`stored_run` is the record of the work that the output holds."""
    spec = assignment.spec.model
    stored = stored_run.spec["model"] if stored_run else {}
    if stored_run is None or (stored["uri"], stored.get("revision")) != (spec.uri, spec.revision):
        return _Fetcher(assignment, {}).fetch(spec)
    parent, base_uri = stored_run.parent, stored_run.base_uri or spec.uri
    # These are the commits that the branches stood for when the run began. .work knows the base's, but may be gone.
    commits = ({parent.uri: parent.commit} if parent else {}) | {base_uri: stored_run.model_commit}
    fetcher = _Fetcher(assignment, commits)
    try:
        return fetcher.fetch(spec)
    except JobError as error:
        is_gone = error.reason in (Reason.MODEL_NOT_FOUND, Reason.STORAGE_UNAVAILABLE)
        if not (is_gone and parent and parent.kept and is_complete(fetcher.entries / parent.kept)):
            raise
        logger.warning("The run goes on from its own copy of %s: %s", parent.uri, error.message)
        kept = fetcher.fetch(spec.model_copy(update={"uri": str(fetcher.entries / parent.kept)}))
        return replace(kept, base_uri=base_uri, parent=parent)


def scratch_assignment(model: ModelSpec, folder: Path, claims: dict[str, str]) -> Assignment:
    """For fetching a model outside a job. `folder` stands for the output."""
    sections = {"model": model, "dataset": {"uri": str(folder)}, "output": {"uri": str(folder)}}
    return Assignment(name="scratch", spec=FineTuneJobSpec.model_validate(sections), claims=claims)


def with_model(assignment: Assignment, model: ModelSpec) -> Assignment:
    return assignment.model_copy(update={"spec": assignment.spec.model_copy(update={"model": model})})


class _Fetcher:
    def __init__(self, assignment: Assignment, commits: dict[str, str | None]) -> None:
        self._assignment = assignment
        self._commits = commits
        self.entries = work_folder(assignment) / PARENTS_FOLDER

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
            return self._adapter(adapter_on_hub(pinned, Path(scratch)))

    def _checkpoint(self, origin: StoredCheckpoint) -> Start:
        def build(folder: Path) -> None:
            from finetune_trainer.training.checkpoint_export import export_checkpoint  # It imports torch.

            logger.info("Making a model of step %d of %s", origin.checkpoint.step, origin.record.name)
            export_checkpoint(origin, self._assignment, folder)

        with named_storage_errors(MODEL_FIELD):
            entry = self.entries / content_key(sha256_of(origin.path / MANIFEST_NAME))
        with named_storage_errors("spec.output.uri", writing=True):
            ensure_entry(entry, build)
        start = self.fetch(origin.spec.model_copy(update={"uri": str(entry)}))
        parent = origin.parent.model_copy(update={"kept": (start.model.tuned or entry).name})
        return replace(start, base_uri=start.base_uri if start.adapter_hash else origin.spec.uri, parent=parent)

    def _adapter(self, origin: StoredAdapter) -> Start:
        adapter = origin.folder
        with named_storage_errors(MODEL_FIELD):
            base = self.fetch(origin.base, is_base=True)
            files = files_with_adapter(base.model, adapter.tokenizer_files(), vocabulary_size=0)
            if size := adapter.resized_vocabulary(base.model):
                base_size = ModelConfig(base.model.path).vocabulary_size or 0
                files[CONFIG] = tuned_config(files[CONFIG], in_fp32=False, base_size=base_size, grown_size=size)
            files[ADAPTER_CONFIG] = (adapter.path / ADAPTER_CONFIG).read_bytes()
            scale = [adapter.config.get(key) for key in ("r", "lora_alpha", "use_rslora", "alpha_pattern")]
            adapter_hash = content_key(sha256_of(adapter.path / adapter.weights_file), scale)
        entry = self.entries / content_key(adapter_hash, {name: content.hex() for name, content in files.items()})

        def build(folder: Path) -> None:
            write_files(files, folder)
            adapter.path.fs.get_file((adapter.path / adapter.weights_file).path, str(folder / adapter.weights_file))

        with named_storage_errors("spec.output.uri", writing=True):
            ensure_entry(entry, build)
        parent = origin.parent.model_copy(update={"kept": entry.name})
        return Start(replace(base.model, tuned=entry), base.base_uri, parent, adapter_hash)
