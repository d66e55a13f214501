"""Writes and reads the record of a job's preparation in the output's .work folder, and opens what it names."""

from collections.abc import Mapping
from pathlib import Path

from upath import UPath

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.named_models import errors_about
from finetune_api.reasons import Reason
from finetune_api.spec.fields import Affects, non_default_settings
from finetune_trainer.base.storage.entries import content_key, local_copy, write_atomically
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.locations import resolve, work_folder
from finetune_trainer.data.examples import Examples
from finetune_trainer.data.prepared import RECORD_FILE, TOKENIZER_FOLDER, DataRecord, PreparationResult, Prepared
from finetune_trainer.data.prompt_rows import open_training_rows, read_held_out_rows
from finetune_trainer.data.sources.model_folder import ModelFolder, stored_model
from finetune_trainer.data.sources.model_identity import KnownModel, identify
from finetune_trainer.data.sources.other_model import OpenedModel, StoredModel
from finetune_trainer.data.trained_prompts import PROMPTS_FILE
from finetune_trainer.output.migrations import token_rules_1, work_format_1
from finetune_trainer.preparation.code import code_entry

_ALWAYS_HASHED = {
    "model": ("uri", "revision", "trustRemoteCode", "cacheUri", "chatTemplate"),
    "dataset": ("uri", "columns", "evalFraction", "evalUri", "maxBadRows"),
    "training": ("objective", "maxLength", "seed"),
}
"""The settings that are hashed into a record's name even at their defaults. Adding one would rename every record."""


def preparation_path(assignment: Assignment) -> UPath:
    """Returns the path of the job's record.

    Each job has its own, so another job on the same output cannot replace it.
    """
    return work_format_1.complete_record(work_folder(assignment) / "jobs" / f"{_preparation_key(assignment)}.json")


def _preparation_key(assignment: Assignment) -> str:
    """Returns a hash of the job's UID and of every setting that preparation reads.

    A job may be prepared before an upgrade and trained after it, so the key must never change. That is why a setting
    outside `_ALWAYS_HASHED` counts only when it is not at its default.
    """
    spec = assignment.spec
    chosen = non_default_settings(spec, Affects.SOURCE | Affects.TOKENS)
    model, dataset = spec.model.model_dump(mode="json"), token_rules_1.dataset_settings(spec)
    sources = {
        "model": {key: model[key] for key in _ALWAYS_HASHED["model"]},
        "dataset": {key: dataset[key] for key in _ALWAYS_HASHED["dataset"]},
    }
    parts = [assignment.owner, sources, spec.training.objective, spec.training.max_length, spec.training.seed]
    hashed = {f"{section}.{key}" for section, keys in _ALWAYS_HASHED.items() for key in keys}
    if later := {name: value for name, value in chosen.items() if name not in hashed}:
        parts.append(later)
    if spec.training.only_evaluates:
        parts.append("no steps")
    return content_key(*parts)


def write_preparation(assignment: Assignment, preparation: PreparationResult) -> None:
    write_atomically(preparation_path(assignment), preparation.model_dump_json())


def read_preparation(assignment: Assignment) -> PreparationResult:
    with named_storage_errors("spec.output.uri"):
        if not (path := preparation_path(assignment)).exists():
            message = "the prepared data is not in .work here; all pods need the same storage, and .work must stay"
            raise JobError(Reason.STORAGE_NOT_SHARED, message, "spec.output.uri")
        return PreparationResult.model_validate_json(path.read_bytes())


def model_folder(assignment: Assignment, preparation: PreparationResult) -> ModelFolder:
    spec = assignment.spec.model
    if preparation.downloaded_model:
        return ModelFolder(resolve(preparation.downloaded_model, assignment), spec.trust_remote_code)
    return stored_model(spec, assignment.claims)


def open_for_grading(assignment: Assignment) -> tuple[Path, Path | None]:
    """Returns the folders of the examples and of the code. Unlike `open_prepared`, this copies no weights."""
    preparation = read_preparation(assignment)
    with named_storage_errors("spec.output.uri"):
        return local_copy(work_folder(assignment) / "examples" / preparation.examples), _code_dir(
            assignment, preparation
        )


def _code_dir(assignment: Assignment, preparation: PreparationResult) -> Path | None:
    return local_copy(code_entry(assignment, preparation.code_hash)) if preparation.code_hash else None


def open_other_models(assignment: Assignment, models: Mapping[str, StoredModel]) -> dict[str, OpenedModel]:
    opened = {}
    for field, stored in models.items():
        with errors_about(field), named_storage_errors(field):
            model = ModelFolder(resolve(stored.folder, assignment), trust_code=False)
            adapter_dir = local_copy(resolve(stored.adapter_folder, assignment)) if stored.adapter_folder else None
            known = KnownModel(model.path, stored.identity.files)
            opened[field] = OpenedModel(field, stored, known, model.local(weights=True), adapter_dir)
    return opened


def open_prepared(assignment: Assignment) -> Prepared:
    """Opens what preparation stored. Files on S3 are copied to this machine, once for all its ranks."""
    preparation = read_preparation(assignment)
    with named_storage_errors("spec.output.uri"):
        folder = local_copy(work_folder(assignment) / "examples" / preparation.examples)
        adapter_dir = local_copy(resolve(preparation.adapter.folder, assignment)) if preparation.adapter else None
        code_dir = _code_dir(assignment, preparation)
    with named_storage_errors("spec.model.uri"):
        model = model_folder(assignment, preparation)
        base = KnownModel(model.path, preparation.model_files or identify(model, earlier={}))
        model_dir = model.local(weights=True)
    record = DataRecord.model_validate_json((folder / RECORD_FILE).read_bytes())
    return Prepared(
        model_dir=model_dir,
        config_dir=adapter_dir or model_dir,
        base_uri=preparation.base_uri or assignment.spec.model.uri,
        parent=preparation.parent,
        adapter=preparation.adapter,
        tokenizer_dir=folder / TOKENIZER_FOLDER if (folder / TOKENIZER_FOLDER).is_dir() else None,
        stop_token_ids=record.stop_token_ids,
        new_token_ids=preparation.new_token_ids,
        facts=preparation.facts,
        data_hash=preparation.data_hash,
        base=base,
        model_commit=preparation.facts.model.commit,
        train=Examples.open(folder, "train", record.facts.examples),
        eval=Examples.open(folder, "eval", record.facts.eval_examples) if record.facts.eval_examples else None,
        inputs_hash=preparation.inputs_hash,
        token_rules=preparation.token_rules,
        vocabulary_size=preparation.vocabulary_size,
        labels=record.labels,
        held_out_rows=read_held_out_rows(folder),
        training_rows=open_training_rows(folder),
        code_dir=code_dir,
        chat_template=preparation.chat_template,
        code_hash=preparation.code_hash,
        other_models=open_other_models(assignment, preparation.other_models),
        graded_rows_hash=preparation.graded_rows_hash,
        prompts_file=folder / PROMPTS_FILE if (folder / PROMPTS_FILE).exists() else None,
    )
