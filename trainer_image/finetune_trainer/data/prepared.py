"""What `prepare` left in the output's .work folder, opened for training."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from upath import UPath

from finetune_api.assignment import Assignment
from finetune_api.base import ApiModel
from finetune_api.errors import JobError
from finetune_api.facts import Facts
from finetune_api.reasons import Reason
from finetune_trainer.base.storage.entries import content_key, local_copy
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.locations import resolve, work_folder
from finetune_trainer.data.examples import IGNORED, Example, Examples
from finetune_trainer.data.record import RECORD_FILE, TOKENIZER_FOLDER, DataRecord
from finetune_trainer.data.sources.model_folder import ModelFolder, stored_model

__all__ = [
    "IGNORED",
    "Example",
    "Examples",
    "PreparationResult",
    "Prepared",
    "model_folder",
    "open_prepared",
    "preparation_path",
    "read_preparation",
]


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
    """Where a hub model lies, as the pods of the job see it."""
    new_token_ids: list[int]
    facts: Facts
    data_hash: str
    model_hash: str


def preparation_path(assignment: Assignment) -> UPath:
    """One for each job, so that a stranger that names the same output changes nothing for its owner."""
    spec = assignment.spec
    settings = spec.model_dump(mode="json", include={"model", "dataset"})
    key = content_key(assignment.owner, settings, spec.training.objective, spec.training.max_length, spec.training.seed)
    return work_folder(assignment) / "jobs" / f"{key}.json"


def read_preparation(assignment: Assignment) -> PreparationResult:
    with named_storage_errors("spec.output.uri"):
        if not (path := preparation_path(assignment)).exists():
            message = "the prepared data is not in .work here; all pods need the same storage, and .work must stay"
            raise JobError(Reason.STORAGE_NOT_SHARED, message, "spec.output.uri")
        return PreparationResult.model_validate_json(path.read_bytes())


def model_folder(assignment: Assignment, receipt: PreparationResult) -> ModelFolder:
    spec = assignment.spec.model
    if receipt.downloaded_model:
        return ModelFolder(resolve(receipt.downloaded_model, assignment), spec.trust_remote_code)
    return stored_model(spec, assignment.claims)


def open_prepared(assignment: Assignment) -> Prepared:
    """Files on S3 are copied to this machine, once for all its ranks."""
    receipt = read_preparation(assignment)
    with named_storage_errors("spec.output.uri"):
        folder = local_copy(work_folder(assignment) / "examples" / receipt.examples)
    with named_storage_errors("spec.model.uri"):
        model_dir = model_folder(assignment, receipt).local(weights=True)
    record = DataRecord.model_validate_json((folder / RECORD_FILE).read_bytes())
    return Prepared(
        model_dir=model_dir,
        tokenizer_dir=folder / TOKENIZER_FOLDER if (folder / TOKENIZER_FOLDER).is_dir() else None,
        stop_token_ids=record.stop_token_ids,
        new_token_ids=receipt.new_token_ids,
        facts=receipt.facts,
        data_hash=receipt.data_hash,
        model_hash=receipt.model_hash,
        model_commit=receipt.facts.model.commit,
        train=Examples.open(folder, "train"),
        eval=Examples.open(folder, "eval") if record.facts.eval_examples else None,
    )
