"""Everything that a job does before it holds a GPU: fetch the model, tokenize the data, report the facts."""

import logging
from importlib.metadata import version

from finetune_api.assignment import Assignment
from finetune_api.facts import Facts
from finetune_api.spec.fields import Affects, non_default_settings
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer import __version__
from finetune_trainer.base.storage.entries import content_key, ensure_entry, fingerprint, write_atomically
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.locations import work_folder
from finetune_trainer.data.build import build_examples
from finetune_trainer.data.dataset import Dataset, find_dataset
from finetune_trainer.data.prepared import FORMAT_VERSION, RECORD_FILE, DataRecord, PreparationResult, preparation_path
from finetune_trainer.data.sources.model import fetch_model
from finetune_trainer.data.sources.model_facts import facts_of
from finetune_trainer.data.sources.model_files import MODEL_FIELD
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.data.sources.untrained_tokens import any_untrained
from finetune_trainer.objectives.objective import find_objective

logger = logging.getLogger(__name__)


def prepare(assignment: Assignment) -> Facts:
    """Writes only under <output>/.work and the model cache, and reuses what is there.

    With everything in place it hashes files, and reads the weights' headers and a few embedding rows. It parses no row,
    loads no tokenizer and asks the hub for no model.
    """
    spec = assignment.spec
    work = work_folder(assignment)
    objective = find_objective(spec.training.objective)
    dataset = find_dataset(assignment, objective.encoder)
    with named_storage_errors("spec.output.uri", writing=True):
        first_time = not preparation_path(assignment).exists()
    if first_time:
        dataset.check_first_rows()  # Most mistakes show here, so this comes before the model's download.
    model = fetch_model(assignment)
    with named_storage_errors(MODEL_FIELD):
        model_facts = facts_of(model)
        model.check_weights()
        model_hash = model.content_hash()
        entry = work / "examples" / _examples_key(dataset, model, spec)
    with named_storage_errors("spec.output.uri", writing=True):
        ensure_entry(entry, lambda folder: build_examples(dataset, model, spec, objective.task, folder))
        record = DataRecord.model_validate_json((entry / RECORD_FILE).read_bytes())
        preparation = PreparationResult(
            examples=entry.name,
            downloaded_model=str(model.path) if model.commit else None,
            new_token_ids=record.template_token_ids if any_untrained(model, record.stop_token_ids) else [],
            facts=Facts(model=model_facts, data=record.facts),
            data_hash=record.data_hash,
            model_hash=model_hash,
        )
        write_atomically(preparation_path(assignment), preparation.model_dump_json())
    for warning in record.warnings:
        logger.warning("%s", warning)
    return preparation.facts


def _examples_key(dataset: Dataset, model: ModelFolder, spec: FineTuneJobSpec) -> str:
    """A hash of everything that the tokenized examples depend on."""
    settings = non_default_settings(spec, Affects.TOKENS)
    if not spec.dataset.eval_fraction:
        settings.pop("training.seed", None)  # Preparation uses the seed only to choose the held-out rows.
    return content_key(
        (FORMAT_VERSION, __version__, version("transformers")),
        [[(file.name, fingerprint(file.path)) for file in files] for files in (dataset.train, dataset.eval)],
        [(name, fingerprint(model.path / name)) for name in model.small_files],
        dataset.file_warnings,
        settings,
    )
