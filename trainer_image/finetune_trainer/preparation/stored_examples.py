"""The examples for a run that is under way, which an earlier version may have chosen or tokenized in another way."""

from dataclasses import replace
from pathlib import PurePosixPath

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.fields import Affects, non_default_settings
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.base.storage.entries import content_key
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.locations import resolve
from finetune_trainer.data.dataset import ChooseFiles, Dataset, find_dataset
from finetune_trainer.data.prepared import LAST_LENIENT_RULES, RECORD_FILE, DataRecord
from finetune_trainer.data.sources.dataset import FileChoice
from finetune_trainer.data.trained_prompts import NO_PROMPTS, read_trained_prompts
from finetune_trainer.preparation.verification import examples_are_whole
from finetune_trainer.output.record import RunRecord
from finetune_trainer.preparation.example_cache import CachedExamples, ExampleCache, fingerprints

_KEPT = (
    "this version reads or tokenizes the rows differently, so the run goes on with the examples that it began on; "
    "to train on the corrected ones, start again in a new output"
)
_REPLACED = (
    "this version tokenizes the rows differently and the run's own examples are no longer in .work, "
    "so its remaining steps train on the new ones"
)
_FIRST_ENDINGS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt", ".md", ".fasta", ".faa", ".fa")
_FIRST_SETTINGS = ("columns", "evalFraction", "maxBadRows")
"""The endings and the dataset settings that version 0.1.0 knew."""


def examples_of_stored_run(run: RunRecord, cache: ExampleCache) -> CachedExamples:
    """If the files or settings have changed, the result has another hash than the run, which is then refused."""
    assignment = cache.assignment
    current = _current_examples(cache)
    if current and current.record.data_hash == run.data_hash:
        return replace(current, token_rules=run.token_rules)
    uses_first_rules = run.token_rules == 1 and _has_only_first_settings(assignment.spec)
    dataset = _dataset_of_run(cache, _every_file if uses_first_rules else FileChoice.names)
    dataset = replace(dataset, is_lenient=run.token_rules <= LAST_LENIENT_RULES)
    inputs_hashes = cache.inputs_hashes(dataset)
    with named_storage_errors("spec.output.uri"):
        stored = _entries_of(run, cache)
        is_unchanged = run.inputs_hash in inputs_hashes or (
            uses_first_rules and _first_key(dataset, run, cache) in stored
        )
        if stored and is_unchanged:
            kept = cache.open(cache.folder / stored[0], inputs_hashes[0])
            return replace(kept, token_rules=run.token_rules, resume_warnings=(_KEPT,))
    examples = replace(cache.examples(dataset), token_rules=run.token_rules)
    if examples.record.data_hash == run.data_hash:
        return replace(examples, resume_warnings=(_KEPT,))
    can_be_compared = run.inputs_hash is not None or bool(stored)
    if is_unchanged or (uses_first_rules and not can_be_compared and _may_be_the_same(run, examples, assignment.spec)):
        return replace(examples, replaces_data_hash=run.data_hash, resume_warnings=(_REPLACED,))
    return examples


def _dataset_of_run(cache: ExampleCache, choose: ChooseFiles) -> Dataset:
    """The run's own output says what earlier stages had trained, since those may be gone or have changed."""
    assignment = cache.assignment
    with named_storage_errors("spec.output.uri"):
        prompts = read_trained_prompts(resolve(assignment.spec.output.uri, assignment))
    return find_dataset(assignment, cache.objective.encoder, choose, prompts.inherited if prompts else NO_PROMPTS)


def _current_examples(cache: ExampleCache) -> CachedExamples | None:
    """None for data that this version refuses. It is refused again later, unless the run began on it."""
    try:
        return cache.examples(_dataset_of_run(cache, FileChoice.names))
    except JobError as error:
        if error.reason not in (Reason.DATASET_INVALID, Reason.MODEL_UNSUPPORTED):
            raise
        return None


def _entries_of(run: RunRecord, cache: ExampleCache) -> list[str]:
    """The undamaged cache entries that hold the run's own examples."""
    entries = filter(examples_are_whole, cache.folder.iterdir()) if cache.folder.exists() else ()
    hashes = {
        entry.name: DataRecord.model_validate_json((entry / RECORD_FILE).read_bytes()).data_hash for entry in entries
    }
    return [name for name, data_hash in hashes.items() if data_hash == run.data_hash]


def _every_file(choice: FileChoice) -> list[str]:
    """Version 0.1.0 read all files of a folder, and knew neither cards nor splits."""
    if choice.listing.file:
        return [choice.listing.file]
    return choice.readable(lambda name: PurePosixPath(name.lower().removesuffix(".gz")).suffix in _FIRST_ENDINGS)


def _has_only_first_settings(spec: FineTuneJobSpec) -> bool:
    names = non_default_settings(spec, Affects.TOKENS)
    later = {name for name in names if name.startswith("dataset.")} - {f"dataset.{key}" for key in _FIRST_SETTINGS}
    return not later and not spec.model.special_tokens


def _first_key(dataset: Dataset, run: RunRecord, cache: ExampleCache) -> str:
    """The name that version 0.1.0 would give to the examples of these files and settings."""
    spec = cache.assignment.spec
    settings = spec.dataset.model_dump(mode="json")
    return content_key(
        (1, run.versions["finetune-operator"], run.versions.get("transformers")),
        [[file for source in sources for file in fingerprints(source)] for sources in (dataset.train, dataset.eval)],
        cache.model_files,
        (spec.model.chat_template, spec.model.trust_remote_code, dataset.file_warnings),
        {key: settings[key] for key in _FIRST_SETTINGS},
        (spec.training.objective, spec.training.max_length, spec.dataset.eval_fraction and spec.training.seed),
    )


def _may_be_the_same(run: RunRecord, examples: CachedExamples, spec: FineTuneJobSpec) -> bool:
    """Version 0.1.0 kept no hash of the files in run.json, so without .work only counts and settings remain."""
    stored, wanted = run.spec, spec.to_wire()
    settings = [("model", "chatTemplate"), *(("dataset", key) for key in _FIRST_SETTINGS)]
    same_settings = all(stored[section].get(key) == wanted[section].get(key) for section, key in settings)
    same_rows = examples.record.facts.rows == run.facts.data.rows
    return same_settings and same_rows and not examples.tokens.has_only_plain_rows
