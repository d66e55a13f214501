"""The records that `prepare` leaves in the output's .work folder, and opening them for training."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from upath import UPath

from finetune_api.assignment import Assignment
from finetune_api.base import ApiModel
from finetune_api.errors import JobError
from finetune_api.facts import DataFacts, Facts
from finetune_api.reasons import Reason
from finetune_api.spec.fields import Affects, non_default_settings
from finetune_trainer.base.storage.entries import content_key, local_copy
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.locations import resolve, work_folder
from finetune_trainer.data.examples import Examples
from finetune_trainer.data.sources.model_folder import ModelFolder, stored_model

RECORD_FILE = "examples.json"
TOKENIZER_FOLDER = "tokenizer"
FORMAT_VERSION: Literal[1] = 1
_FIRST_KEY = {
    "model": ("uri", "revision", "trustRemoteCode", "cacheUri", "chatTemplate"),
    "dataset": ("uri", "columns", "evalFraction", "evalUri", "maxBadRows"),
    "columns": ("prompt", "completion", "messages", "text"),
    "training": ("objective", "maxLength", "seed"),
}
"""The settings that version 0.1.0 hashed into the name of a preparation record. Never add to these."""


class DataRecord(ApiModel):
    """examples.json, which is stored with a set of tokenized examples."""

    format_version: Literal[1] = FORMAT_VERSION
    facts: DataFacts
    data_hash: str
    warnings: list[str]
    """All warnings in full. `facts` holds only the first few, shortened."""
    stop_token_ids: list[int]
    """The tokens that end the trained turns."""
    template_token_ids: list[int]
    """The added tokens that the chat template writes."""


@dataclass(frozen=True)
class Prepared:
    model_dir: Path
    """Config and weights."""
    tokenizer_dir: Path | None
    """With the chat template that was trained on. None when the model has no tokenizer."""
    stop_token_ids: list[int]
    """The tokens that end the trained turns. Empty when the rows are not chats."""
    new_token_ids: list[int]
    """Rows of the embedding and the head that LoRA must train too, because the base model never learned them."""
    facts: Facts
    data_hash: str
    model_hash: str
    model_commit: str | None
    train: Examples
    eval: Examples | None


class PreparationResult(ApiModel):
    """Names the cache entries of one job, so that its trainers need not read the data files again."""

    format_version: Literal[1] = 1
    examples: str
    downloaded_model: str | None
    """The folder into which a hub model was downloaded, as the job's pods see it."""
    new_token_ids: list[int]
    facts: Facts
    data_hash: str
    model_hash: str


def preparation_path(assignment: Assignment) -> UPath:
    """Each job has its own record, so that another job that names the same output cannot replace it."""
    return work_folder(assignment) / "jobs" / f"{_preparation_key(assignment)}.json"


def _preparation_key(assignment: Assignment) -> str:
    """A hash of the job's UID and of every setting that preparation reads.

    A job may be prepared by one version of the trainer and trained by the next, so the key must never change. The
    settings of version 0.1.0 keep the layout that it hashed, and a later one counts only when it is not at its default.
    """
    spec = assignment.spec
    chosen = non_default_settings(spec, Affects.SOURCE | Affects.TOKENS)
    model, dataset = spec.model.model_dump(mode="json"), spec.dataset.model_dump(mode="json")
    if columns := dataset["columns"]:
        dataset["columns"] = {k: v for k, v in columns.items() if v is not None or k in _FIRST_KEY["columns"]}
    sources = {
        "model": {key: model[key] for key in _FIRST_KEY["model"]},
        "dataset": {key: dataset[key] for key in _FIRST_KEY["dataset"]},
    }
    parts = [assignment.owner, sources, spec.training.objective, spec.training.max_length, spec.training.seed]
    hashed = {f"{section}.{key}" for section, keys in _FIRST_KEY.items() for key in keys}
    if later := {name: value for name, value in chosen.items() if name not in hashed}:
        parts.append(later)
    return content_key(*parts)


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


def open_prepared(assignment: Assignment) -> Prepared:
    """Files on S3 are copied to this machine, once for all its ranks."""
    preparation = read_preparation(assignment)
    with named_storage_errors("spec.output.uri"):
        folder = local_copy(work_folder(assignment) / "examples" / preparation.examples)
    with named_storage_errors("spec.model.uri"):
        model_dir = model_folder(assignment, preparation).local(weights=True)
    record = DataRecord.model_validate_json((folder / RECORD_FILE).read_bytes())
    return Prepared(
        model_dir=model_dir,
        tokenizer_dir=folder / TOKENIZER_FOLDER if (folder / TOKENIZER_FOLDER).is_dir() else None,
        stop_token_ids=record.stop_token_ids,
        new_token_ids=preparation.new_token_ids,
        facts=preparation.facts,
        data_hash=preparation.data_hash,
        model_hash=preparation.model_hash,
        model_commit=preparation.facts.model.commit,
        train=Examples.open(folder, "train", record.facts.examples),
        eval=Examples.open(folder, "eval", record.facts.eval_examples) if record.facts.eval_examples else None,
    )
