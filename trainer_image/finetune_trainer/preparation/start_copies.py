"""Copies a run's starting weights into the output's base/, if deleting .work or the parent would lose them.

This applies to the adapter that the run starts from, and to a base that the trainer exported from a checkpoint. A model
that has an address of its own, such as another run's model/, is not copied.
"""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from upath import UPath

from finetune_api.assignment import Assignment
from finetune_trainer.base.storage.entries import ensure_entry, is_complete, list_hashes
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.locations import resolve
from finetune_trainer.base.storage.scratch import check_disk_request
from finetune_trainer.data.sources.known_files import known_files
from finetune_trainer.data.sources.model_folder import ModelFolder, listed_files
from finetune_trainer.data.sources.parent import BASE_FOLDER
from finetune_trainer.output.own_copies import copy_name
from finetune_trainer.output.record import RunRecord
from finetune_trainer.preparation.start import Start

logger = logging.getLogger(__name__)


def copy_start_into_output(start: Start, assignment: Assignment, stored_run: RunRecord | None) -> Start:
    """Makes the copies, and returns `start` pointing at them.

    It copies nothing if the stored run used another model.
    """
    folder_uri = f"{assignment.spec.output.uri.rstrip('/')}/{BASE_FOLDER}"
    folder, model, name = resolve(folder_uri, assignment), start.model, copy_name(start.base_uri)
    base = folder / name if name else model.path
    adapter = folder / model.adapter_path.name if model.adapter_path else None
    with named_storage_errors("spec.output.uri", writing=True):
        lacks_copy = (name and not is_complete(base)) or (adapter and not is_complete(adapter))
        if lacks_copy and stored_run and not _is_start_of(stored_run, start):
            return start
        if name:
            ensure_entry(base, partial(_copy_model, model))
        if adapter and model.adapter_path:
            ensure_entry(adapter, partial(_copy_adapter, model.adapter_path))
    start = replace(start, model=replace(model, path=base, adapter_path=adapter))
    return replace(start, base_uri=f"{folder_uri}/{name}", hashed_files={}) if name else start


def _is_start_of(run: RunRecord, start: Start) -> bool:
    return run.adapter_hash == start.adapter_hash and run.expected_base.compare(start.model)[0] is None


def _copy_model(model: ModelFolder, target: Path) -> None:
    logger.info("Copying the base into %s/, so that the result does not depend on %s", BASE_FOLDER, model.path)
    model.check_weights()
    code = (file.path.removeprefix(f"{model.path.path}/") for file in model.path.glob("**/*.py"))
    _copy(model.path, {*model.needed_files, *known_files(model.path, {*model.possible_companions, *code})}, target)


def _copy_adapter(source: UPath, target: Path) -> None:
    _copy(source, {name for name in listed_files(source) if (source / name).is_file()}, target)


def _copy(source: UPath, names: set[str], target: Path) -> None:
    check_disk_request(target, sum((source / name).stat().st_size for name in names))
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        source.fs.get_file((source / name).path, str(target / name))
    list_hashes(target)  # `finetune rm` tells the trainer's files from a user's by these.
