"""Exports a checkpoint as model/ would be at that step, in one process and one tensor at a time."""

import json
from collections.abc import Callable
from pathlib import Path

from upath import UPath

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.progress import StepProgress
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.base.storage.entries import local_copy
from finetune_trainer.base.storage.locations import POD_PROTOCOL
from finetune_trainer.data.prepared import Prepared
from finetune_trainer.data.sources.expected_base import ExpectedBase
from finetune_trainer.data.sources.model_classifier import ClassifierConfig
from finetune_trainer.data.sources.model_files import CONFIG, MODEL_FIELD
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.data.sources.model_identity import identify
from finetune_trainer.model.architecture import find_architecture
from finetune_trainer.model.earlier_adapter import EarlierAdapter
from finetune_trainer.objectives.objective import find_head
from finetune_trainer.output.checkpoints.catalog import read_manifest
from finetune_trainer.output.checkpoints.recipe import read_recipe
from finetune_trainer.output.export.card import model_card
from finetune_trainer.output.export.checkpoint_model import empty_model, model_of_checkpoint
from finetune_trainer.output.export.companions import Companions, read_companion_files
from finetune_trainer.output.export.description import usage_of
from finetune_trainer.output.export.exporter import BaseSnapshot, Exporter
from finetune_trainer.output.export.folder import CARD, ExportFiles
from finetune_trainer.output.files import matches_digest
from finetune_trainer.output.metrics import METRICS_NAME, parse_metrics, progress_fields
from finetune_trainer.output.migrations.checkpoint_without_recipe import recipe_from_data
from finetune_trainer.output.origins import BaseNotFound, StoredCheckpoint, listed_steps
from finetune_trainer.output.own_copies import OwnCopies
from finetune_trainer.preparation.records import open_prepared
from finetune_trainer.preparation.result import prepare_from
from finetune_trainer.preparation.start import Start, with_model

Fetch = Callable[[Assignment], Start]


def export_checkpoint(origin: StoredCheckpoint, assignment: Assignment, folder: Path, fetch: Fetch) -> None:
    """Writes the export into `folder`, and nothing to the checkpoint's own output.

    `fetch` gets the run's base, into the .work folder of `assignment` if it must be downloaded. It is an argument
    because the two call each other: that base may itself be a checkpoint.
    """
    _check_files(origin)
    fetched = _fetch_base(origin, assignment, fetch)
    # An address that reaches the output through a pod may mean nothing outside this command.
    is_through_pod = origin.output.protocol == POD_PROTOCOL and not origin.moved_base_uri
    record = origin.record if is_through_pod else origin.record.model_copy(update={"base_uri": origin.base.uri})
    base = ModelFolder(UPath(fetched.local(weights=True)), fetched.trust_code)
    head = find_head(record.spec["training"]["objective"])
    stored_recipe = read_recipe(origin.path)
    tuned_config = stored_recipe.changed_files.get(CONFIG) if stored_recipe else None
    classifier = ClassifierConfig.of_model(json.loads(tuned_config)) if tuned_config else None
    directory = Path(base.path.path)
    architecture = find_architecture(directory, head, trust_remote_code=base.trust_code, classifier=classifier)
    model = empty_model(base, architecture)

    def prepare_again(spec: FineTuneJobSpec) -> Prepared:
        scratch = assignment.model_copy(update={"spec": spec})
        prepare_from(Start(base, spec.model.uri, parent=None), origin.record, scratch)
        return open_prepared(scratch)

    recipe = stored_recipe or recipe_from_data(origin.record, base, model, prepare_again)
    is_adapter, in_fp32 = recipe.lora is not None, recipe.precision == "fp32"
    earlier = _earlier_adapter(origin, assignment, base, fetch) if recipe.changes_towers else None
    trained = model_of_checkpoint(origin, model, architecture, base, recipe, earlier)

    of_base = read_companion_files(base, remote_code=record.facts.model.remote_code)
    companions = Companions(of_base, recipe.applied_to(of_base), special_tokens={}, config_patch=recipe.config_patch)
    # Only an adapter states its base's hashes, and computing them reads every weight.
    hashes = record.model_files or (identify(base, earlier={}) if is_adapter else None)
    expected = ExpectedBase(record.model_commit, hashes)
    snapshot = BaseSnapshot.take(base, record.base_address, expected, companions, trained, in_fp32=in_fp32)
    files = ExportFiles(UPath(folder))
    if is_adapter:
        Exporter(trained, snapshot, layout={}).write_adapter(files)
    else:
        Exporter(trained, snapshot, snapshot.layout_of(trained, in_fp32=in_fp32)).write_whole_model(files)

    history = parse_metrics((origin.path / METRICS_NAME).read_bytes())
    progress = StepProgress(
        step=len(history), total_steps=record.total_steps, exported_step=len(history), best_metric=record.best_metric
    )
    progress = progress.model_copy(update=progress_fields(record.held_out_before, history[-1].held_out))
    usage = usage_of(architecture, recipe, record.quantization, is_adapter=is_adapter)
    files.write(CARD, model_card(record, history, usage, progress))


def _earlier_adapter(
    origin: StoredCheckpoint, assignment: Assignment, base: ModelFolder, fetch: Fetch
) -> EarlierAdapter:
    """Reads the adapter that the run started from, preferring the output's own copy to the original."""
    record = origin.record
    assert record.parent is not None
    if kept := OwnCopies(origin.output).named(record.parent.kept):
        folder = origin.output / kept
    else:
        changes = {"uri": record.parent.uri, "revision": record.parent.commit or "main"}
        start = fetch(with_model(assignment, origin.spec.model_copy(update=changes)))
        if start.model.adapter_path is None or start.adapter_hash != record.adapter_hash:
            problem = f"{record.parent.uri} is not the adapter that {record.name!r} started from"
            raise JobError(
                Reason.MODEL_NOT_FOUND,
                f"{problem}; restore it, because the export needs its changes to a vision or audio tower",
                MODEL_FIELD,
            )
        folder = start.model.adapter_path
    directory, head = local_copy(folder), find_head(record.spec["training"]["objective"])
    return EarlierAdapter.read(directory, find_architecture(directory, head, trust_remote_code=base.trust_code))


def _check_files(origin: StoredCheckpoint) -> None:
    manifest = read_manifest(origin.output, origin.checkpoint)
    assert manifest is not None
    for name, digest in manifest.files.items():
        if not matches_digest(origin.path / name, digest):
            problem = f"{origin.checkpoint.path}/{name} is missing or corrupt"
            message = f"{problem}; copy it again, or name another step: {listed_steps(origin.output)}"
            raise JobError(Reason.MODEL_NOT_FOUND, message, MODEL_FIELD)


def _fetch_base(origin: StoredCheckpoint, assignment: Assignment, fetch: Fetch) -> ModelFolder:
    record = origin.record
    try:
        base = fetch(with_model(assignment, origin.base)).model
    except JobError as error:
        if error.reason != Reason.MODEL_NOT_FOUND:
            raise
        message = f"{origin.base.uri}, the base of {record.name!r}, cannot be read ({error.message}); restore it"
        raise BaseNotFound(error.reason, message, MODEL_FIELD) from error
    if difference := origin.expected_base.compare(base)[0]:
        raise origin.wrong_base(difference)
    return base
