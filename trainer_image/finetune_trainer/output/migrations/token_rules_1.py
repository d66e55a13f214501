"""Recognises the data of a run that began under token rules 1, whose run.json has no hash of its data files."""

from pathlib import PurePosixPath
from typing import Any

from finetune_api.spec.fields import Affects, non_default_settings
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.base.storage.entries import content_key
from finetune_trainer.data.dataset import Dataset
from finetune_trainer.data.prepared import DataRecord, TokenRecord
from finetune_trainer.data.sources.dataset import FileChoice
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.data.sources.untrained_tokens import unused_in_pretraining
from finetune_trainer.output.record import RunRecord

# Those rules knew only these file suffixes, dataset settings and columns.
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt", ".md", ".fasta", ".faa", ".fa")
_SETTINGS = ("columns", "evalFraction", "maxBadRows")
_COLUMNS = ("prompt", "completion", "messages", "text")


def began_under_these_rules(run: RunRecord, spec: FineTuneJobSpec) -> bool:
    """Tells whether the run began under these rules, and the job uses no setting that they lacked."""
    names = non_default_settings(spec, Affects.TOKENS)
    later = {name for name in names if name.startswith("dataset.")} - {f"dataset.{key}" for key in _SETTINGS}
    return run.token_rules == 1 and not later and not spec.model.special_tokens


def every_file(choice: FileChoice) -> list[str]:
    """Chooses every readable file of a folder, because token rules 1 knew neither dataset cards nor splits."""
    if choice.listing.file:
        return [choice.listing.file]
    return choice.readable(lambda name: PurePosixPath(name.lower().removesuffix(".gz")).suffix in _SUFFIXES)


def dataset_settings(spec: FineTuneJobSpec) -> dict[str, Any]:
    """Returns spec.dataset as stored cache keys hash it. Columns outside `_COLUMNS` appear only if they are set."""
    settings = spec.dataset.model_dump(mode="json")
    if columns := settings["columns"]:
        settings["columns"] = {key: name for key, name in columns.items() if name is not None or key in _COLUMNS}
    return settings


def entry_name(run: RunRecord, spec: FineTuneJobSpec, dataset: Dataset, model_files: list[tuple[str, str]]) -> str:
    """Returns the name that the run's trainer would have given to the examples of these files and settings."""
    settings = dataset_settings(spec)
    return content_key(
        (1, run.versions["finetune-operator"], run.versions.get("transformers")),
        [[file for source in sources for file in source.fingerprints()] for sources in (dataset.train, dataset.eval)],
        model_files,
        (spec.model.chat_template, spec.model.trust_remote_code, dataset.file_warnings),
        {key: settings[key] for key in _SETTINGS},
        (spec.training.objective, spec.training.max_length, spec.dataset.eval_fraction and spec.training.seed),
    )


def may_be_same_data(run: RunRecord, spec: FineTuneJobSpec, record: DataRecord, tokens: TokenRecord) -> bool:
    """Returns whether examples with a different hash may still come from the run's data.

    Without .work, only the row count and the settings can be compared. Plain rows are tokenized alike under all rules,
    so if every row is plain, a different hash means different data.
    """
    stored, wanted = run.spec, spec.to_wire()
    settings = [("model", "chatTemplate"), *(("dataset", key) for key in _SETTINGS)]
    same_settings = all(stored[section].get(key) == wanted[section].get(key) for section, key in settings)
    return same_settings and record.facts.rows == run.facts.data.rows and not tokens.has_only_plain_rows


def new_token_ids(model: ModelFolder, record: DataRecord, stop_ids: list[int]) -> list[int]:
    """Under these rules, LoRA trained the rows of the template's tokens only if a stop token was untrained."""
    return record.template_token_ids if unused_in_pretraining(model, stop_ids) else []
