"""The part of preparation that follows the download: check the model, get the examples and record both."""

import logging
from collections.abc import Mapping

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.facts import MAX_WARNINGS, Facts, ModelFacts, RewardModelFacts
from finetune_api.named_models import TEACHER_FIELD
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.base.storage.entries import local_copy
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.locations import work_folder
from finetune_trainer.data.dataset import Dataset
from finetune_trainer.data.prepared import PreparationResult, StartingAdapter
from finetune_trainer.data.sources.adapter_folder import AdapterFolder
from finetune_trainer.data.sources.model_classifier import ClassifierConfig
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_facts import facts_of, shapes_of, with_adapter
from finetune_trainer.data.sources.model_files import MODEL_FIELD
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.data.sources.model_identity import KnownFiles, identify
from finetune_trainer.data.sources.other_model import ModelIdentity
from finetune_trainer.data.sources.untrained_tokens import added_after_training, unused_in_pretraining
from finetune_trainer.model.heads.head import Head
from finetune_trainer.model.stored_selection import facts_by_stored_names
from finetune_trainer.objectives.objective import find_objective
from finetune_trainer.output.migrations import token_rules_1
from finetune_trainer.output.record import RunRecord
from finetune_trainer.output.template_address import FetchedTemplate
from finetune_trainer.preparation.example_cache import CachedExamples, ExampleCache
from finetune_trainer.preparation.other_models import check_against_examples, check_other_models
from finetune_trainer.preparation.records import preparation_path, read_preparation, write_preparation
from finetune_trainer.preparation.start import Start
from finetune_trainer.preparation.stored_examples import examples_of_stored_run

logger = logging.getLogger(__name__)


def prepare_from(
    start: Start,
    data: Dataset | RunRecord,
    assignment: Assignment,
    code_hash: str | None = None,
    other_models: Mapping[str, Start] | None = None,
    template: FetchedTemplate | None = None,
) -> PreparationResult:
    """Writes the job's preparation record. `data` is a new run's dataset, or the record of a run that resumes."""
    stored_run = data if isinstance(data, RunRecord) else None
    chat_template = template.text if template else None
    model, spec = start.model, assignment.spec.with_template(chat_template)
    objective = find_objective(spec.training)
    known_files = _known_files(assignment, stored_run) | start.hashed_files
    with named_storage_errors(MODEL_FIELD):
        model_facts = facts_of(model, spec.model.config_overrides)
        model.check_weights()
        model_hash = model.sampled_hash()
        model_files = identify(model, known_files)
    adapter, size = None, model_facts.vocabulary_size
    if model.adapter_path and start.adapter_hash:
        adapter = StartingAdapter(folder=str(model.adapter_path), hash=start.adapter_hash)
        size = ModelConfig(model.adapter_path).vocabulary_size or size
        if spec.lora:
            folder = AdapterFolder(model.adapter_path)
            model_facts = with_adapter(model_facts, folder.rank, folder.has_experts)
    if spec.model.config_overrides and not model_facts.remote_code:
        from finetune_trainer.model.config_check import check_config_overrides  # It imports torch.

        with named_storage_errors(MODEL_FIELD):
            check_config_overrides(model.local(weights=False), objective.head, spec.model)
    others = check_other_models(spec, other_models or {}, _known_other_models(assignment, stored_run))
    if template:
        template.require_tokens_in(model, assignment.spec.model)
    cache = ExampleCache(assignment.model_copy(update={"spec": spec}), model, objective)
    examples = examples_of_stored_run(data, cache) if isinstance(data, RunRecord) else cache.examples(data)
    if objective.head.scores_sequences and spec.training.only_evaluates:
        with named_storage_errors(MODEL_FIELD):
            trained_head = ClassifierConfig.read(model.adapter_path or model.path)
        ClassifierConfig.of_job(examples.record.labels).require_trained_in(trained_head)
    data_facts = examples.record.facts
    if data_facts.images and data_facts.images.bidirectional and spec.runtime.context_parallel not in ("auto", 1):
        message = (
            "in this model an image's tokens attend to each other, so they cannot be split among ranks; set it to 1"
        )
        raise JobError(Reason.MODEL_UNSUPPORTED, message, "spec.runtime.contextParallel")
    run_warnings = [*examples.resume_warnings, *_quantization_warnings(start, spec)]
    run_warnings += check_against_examples(spec, others, model, cache.folder / examples.name, data_facts)
    teacher = others.get(TEACHER_FIELD)
    warnings = [*run_warnings, *data_facts.warnings][:MAX_WARNINGS]
    with named_storage_errors(MODEL_FIELD):
        new_token_ids = _new_token_ids(examples, model, model_facts.vocabulary_size)
    will_merge = spec.output.merged and stored_run is None  # A run that has begun must be able to resume.
    may_be_refused = spec.lora and (spec.lora.target_modules or spec.lora.experts or will_merge)
    if model_facts.remote_code:  # Only the trainer builds this model, since it may need a GPU image's packages.
        with named_storage_errors(MODEL_FIELD):
            inherited = AdapterFolder(model.adapter_path).whole_modules if model.adapter_path else ()
            model_facts = facts_by_stored_names(model_facts, spec, shapes_of(model), inherited)
    elif adapter or may_be_refused or spec.selects_weights:
        model_facts = _check_adaptation(spec, objective.head, model, model_facts, examples, new_token_ids)
    size = max(max(examples.tokens.requested_ids, default=0) + 1, size)
    is_elsewhere = model.commit or start.base_uri != spec.model.uri or work_folder(assignment) in model.path.parents
    preparation = PreparationResult(
        examples=examples.name,
        downloaded_model=str(model.path) if is_elsewhere else None,
        parent=start.parent,
        base_uri=start.base_uri,
        adapter=adapter,
        new_token_ids=new_token_ids,
        facts=Facts(
            model=model_facts,
            teacher=teacher.facts if teacher else None,
            reward_models=RewardModelFacts.of([other.facts for other in others.values() if other is not teacher]),
            data=data_facts.model_copy(update={"warnings": warnings}),
            has_parent=True if start.parent else None,
        ),
        data_hash=examples.record.data_hash,
        code_hash=code_hash,
        chat_template=chat_template,
        other_models={field: other.stored for field, other in others.items()},
        graded_rows_hash=examples.record.graded_rows_hash,
        model_hash=model_hash,
        model_files=model_files,
        inputs_hash=examples.inputs_hash,
        replaces_data_hash=examples.replaces_data_hash,
        token_rules=examples.token_rules,
        vocabulary_size=size if size != model_facts.vocabulary_size else None,
    )
    with named_storage_errors("spec.output.uri", writing=True):
        write_preparation(assignment, preparation)
    for warning in (*run_warnings, *examples.record.warnings):
        logger.warning("%s", warning)
    return preparation


def _quantization_warnings(start: Start, spec: FineTuneJobSpec) -> list[str]:
    earlier, now = start.parent.quantization if start.parent else None, spec.model.quantization
    if not start.adapter_hash or earlier is None or earlier == now:
        return []
    base = f"the base in {now.upper()}" if now else "the unquantized base"
    problem = f"The adapter was trained on its base in {earlier.upper()}, and this job puts it on {base}"
    advice = f"set model.quantization to {earlier}, or name the run's merged/"
    return [f"{problem}. To start from exactly that model, {advice}."]


def _check_adaptation(
    spec: FineTuneJobSpec,
    head: Head,
    model: ModelFolder,
    facts: ModelFacts,
    examples: CachedExamples,
    new_token_ids: list[int],
) -> ModelFacts:
    """Refuses LoRA settings, frozen weights or an adapter that do not fit the model, and returns its new facts."""
    # These import torch, which takes seconds.
    from finetune_trainer.model.adaptation import find_adaptation
    from finetune_trainer.model.trained_facts import facts_as_trained

    with named_storage_errors(MODEL_FIELD):
        directory = local_copy(model.adapter_path) if model.adapter_path else model.local(weights=False)
    has_adapter = model.adapter_path is not None
    has_images = examples.record.facts.images is not None
    adaptation = find_adaptation(
        spec,
        head,
        directory,
        has_adapter=has_adapter,
        token_rules=examples.token_rules,
        has_images=has_images,
        adds_tokens=bool(examples.tokens.requested_ids),
    )
    if adaptation.earlier:
        with named_storage_errors(MODEL_FIELD):
            adaptation.earlier.tower_tensors(model.tensors)
    return facts_as_trained(facts, spec, adaptation, trains_rows=bool(new_token_ids))


def _known_files(assignment: Assignment, run: RunRecord | None) -> KnownFiles:
    if run and run.model_files:
        return run.model_files
    with named_storage_errors("spec.output.uri", writing=True):
        was_prepared = preparation_path(assignment).exists()
    return (read_preparation(assignment).model_files or {}) if was_prepared else {}


def _known_other_models(assignment: Assignment, run: RunRecord | None) -> dict[str, ModelIdentity]:
    if run:
        return run.other_models
    with named_storage_errors("spec.output.uri", writing=True):
        was_prepared = preparation_path(assignment).exists()
    stored = read_preparation(assignment).other_models if was_prepared else {}
    return {field: model.identity for field, model in stored.items()}


def _new_token_ids(examples: CachedExamples, model: ModelFolder, vocabulary_size: int) -> list[int]:
    """Returns the tokens whose embedding rows LoRA trains.

    A run keeps the rules under which it began, because its checkpoints hold exactly those rows.
    """
    record, tokens = examples.record, examples.tokens
    stops = [token for token in record.stop_token_ids if token < vocabulary_size]
    if examples.token_rules == 1:
        return token_rules_1.new_token_ids(model, record, stops)
    trained = sorted({*stops, *(token for token in tokens.trained_added_ids if token < vocabulary_size)})
    new = {*tokens.requested_ids, *unused_in_pretraining(model, trained), *added_after_training(model, trained)}
    # A base that never learned to end a turn has not learned the template's other tokens either.
    if new.intersection(record.stop_token_ids):
        new.update(record.template_token_ids)
    return sorted(new)
