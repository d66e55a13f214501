"""Finds the examples for a resumed run, whose data an earlier release may have chosen or tokenized differently."""

from dataclasses import replace

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.locations import resolve
from finetune_trainer.data.dataset import ChooseFiles, Dataset, find_dataset
from finetune_trainer.data.prepared import LAST_LENIENT_RULES, RECORD_FILE, DataRecord
from finetune_trainer.data.sources.dataset import FileChoice
from finetune_trainer.data.trained_prompts import NO_PROMPTS, read_trained_prompts
from finetune_trainer.output.migrations import token_rules_1
from finetune_trainer.output.record import RunRecord
from finetune_trainer.preparation.example_cache import CachedExamples, ExampleCache
from finetune_trainer.preparation.verification import examples_are_intact

_KEPT = (
    "this version reads or tokenizes the rows differently, so the run continues with its original examples; "
    "to train on the corrected ones, start again in a new output"
)
_REPLACED = (
    "this version tokenizes the rows differently and the run's own examples are no longer in .work, "
    "so its remaining steps train on the new ones"
)


def examples_of_stored_run(run: RunRecord, cache: ExampleCache) -> CachedExamples:
    """Returns the run's own examples if they can be found or made again, and otherwise the current ones.

    If the files or settings have changed, the result has another hash than the run, and the caller refuses the job.
    """
    spec = cache.assignment.spec
    current = _current_examples(cache)
    if current and current.record.data_hash == run.data_hash:
        return replace(current, token_rules=run.token_rules)
    uses_first_rules = token_rules_1.began_under_these_rules(run, spec)
    dataset = _dataset_of_run(cache, token_rules_1.every_file if uses_first_rules else FileChoice.names)
    dataset = replace(dataset, is_lenient=run.token_rules <= LAST_LENIENT_RULES)
    inputs_hashes = cache.inputs_hashes(dataset)
    with named_storage_errors("spec.output.uri"):
        stored = _entries_of(run, cache)
        is_unchanged = run.inputs_hash in inputs_hashes or (
            uses_first_rules and token_rules_1.entry_name(run, spec, dataset, cache.model_files) in stored
        )
        if stored and is_unchanged:
            kept = cache.open(cache.folder / stored[0], inputs_hashes[0])
            return replace(kept, token_rules=run.token_rules, resume_warnings=(_KEPT,))
    examples = replace(cache.examples(dataset), token_rules=run.token_rules)
    if examples.record.data_hash == run.data_hash:
        return replace(examples, resume_warnings=(_KEPT,))
    can_be_compared = run.inputs_hash is not None or bool(stored)
    if uses_first_rules and not can_be_compared:
        is_unchanged = token_rules_1.may_be_same_data(run, spec, examples.record, examples.tokens)
    if is_unchanged:
        return replace(examples, replaces_data_hash=run.data_hash, resume_warnings=(_REPLACED,))
    return examples


def _dataset_of_run(cache: ExampleCache, choose: ChooseFiles) -> Dataset:
    """Finds the run's dataset.

    The prompts of earlier stages come from the run's own output, since those stages may have changed or been deleted.
    """
    assignment = cache.assignment
    with named_storage_errors("spec.output.uri"):
        prompts = read_trained_prompts(resolve(assignment.spec.output.uri, assignment))
    return find_dataset(assignment, cache.objective.encoder, choose, prompts.inherited if prompts else NO_PROMPTS)


def _current_examples(cache: ExampleCache) -> CachedExamples | None:
    """Returns None for data that the current rules refuse, because the run may have begun under more lenient ones."""
    try:
        return cache.examples(_dataset_of_run(cache, FileChoice.names))
    except JobError as error:
        if error.reason not in (Reason.DATASET_INVALID, Reason.MODEL_UNSUPPORTED):
            raise
        return None


def _entries_of(run: RunRecord, cache: ExampleCache) -> list[str]:
    """Returns the names of the undamaged cache entries that hold the run's own examples."""
    entries = filter(examples_are_intact, cache.folder.iterdir()) if cache.folder.exists() else ()
    hashes = {
        entry.name: DataRecord.model_validate_json((entry / RECORD_FILE).read_bytes()).data_hash for entry in entries
    }
    return [name for name, data_hash in hashes.items() if data_hash == run.data_hash]
