"""Identifies and checks the models that a job runs without training them: its teacher and its reward models."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from upath import UPath

from finetune_api.facts import DataFacts, ModelFacts
from finetune_api.named_models import MODEL_FIELD, TEACHER_FIELD, errors_about, other_models
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.sources import ModelSpec
from finetune_trainer.base.storage.entries import content_key, local_copy, sha256_of
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.data.examples import Examples
from finetune_trainer.data.prompt_rows import open_training_rows, read_held_out_rows
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_facts import facts_of, with_own_head
from finetune_trainer.data.sources.model_files import CONFIG
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.data.sources.model_identity import KnownFiles, identify
from finetune_trainer.data.sources.other_model import ModelIdentity, StoredModel
from finetune_trainer.model.heads.head import CAUSAL_LM
from finetune_trainer.preparation.reward_model import (
    check_reward_model_fits,
    check_reward_model_kind,
    check_reward_model_weights,
)
from finetune_trainer.preparation.start import Start
from finetune_trainer.preparation.teacher import check_teacher_fits, check_teacher_kind


@dataclass(frozen=True)
class CheckedModel:
    stored: StoredModel
    facts: ModelFacts
    config_dir: Path
    """A local folder with the model's config and tokenizer."""
    warnings: list[str]


def check_other_models(
    spec: FineTuneJobSpec, fetched: Mapping[str, Start], earlier: Mapping[str, ModelIdentity]
) -> dict[str, CheckedModel]:
    """Refuses a model that could not be loaded for its purpose. `earlier` has the hashes that are known."""
    checked = {}
    for field, start in fetched.items():
        known_files = (earlier[field].files if field in earlier else {}) | start.hashed_files
        with errors_about(field), named_storage_errors(field):
            checked[field] = _check(field, start, other_models(spec)[field], known_files)
    return checked


def check_against_examples(
    spec: FineTuneJobSpec, models: Mapping[str, CheckedModel], trained: ModelFolder, examples: UPath, data: DataFacts
) -> list[str]:
    """Refuses a model that cannot read the examples in that folder, and returns all warnings about the models."""
    warnings = []
    for field, model in models.items():
        with named_storage_errors("spec.output.uri"):
            folder = local_copy(examples)
        if field == TEACHER_FIELD:
            with named_storage_errors(MODEL_FIELD):
                student_dir = trained.local(weights=False)
            splits = Examples.open(folder, "train", data.examples), Examples.open(folder, "eval", data.eval_examples)
            warnings += check_teacher_fits(spec, student_dir, model.config_dir, data, chain(*splits))
        else:
            with errors_about(field):
                rows = read_held_out_rows(folder), open_training_rows(folder)
                check_reward_model_fits(spec, model.config_dir, data, *rows)
        warnings += model.warnings
    return warnings


def _check(field: str, start: Start, named: ModelSpec, known_files: KnownFiles) -> CheckedModel:
    model = start.model
    facts = facts_of(model)
    config_dir = local_copy(model.adapter_path) if model.adapter_path else model.local(weights=False)
    model.check_weights()
    if field != TEACHER_FIELD:
        check_reward_model_kind(config_dir)
        check_reward_model_weights(model, config_dir)
    else:
        check_teacher_kind(config_dir)
        facts = _with_teacher_adapter(facts, config_dir) if model.adapter_path else facts
    commits = {start.base_uri: model.commit} | ({start.parent.uri: start.parent.commit} if start.parent else {})
    identity = ModelIdentity(
        files=identify(model, known_files),
        adapter_hash=start.adapter_hash,
        # A teacher reads the student's tokens, so its own tokenizer has no effect on the result.
        tokenizer_hash=None if field == TEACHER_FIELD else _tokenizer_hash(model),
        uri=named.uri,
        revision=named.revision,
        commits={uri: commit for uri, commit in commits.items() if commit},
    )
    size = ModelConfig(model.adapter_path).vocabulary_size if model.adapter_path else None
    stored = StoredModel(
        identity=identity,
        folder=str(model.path),
        adapter_folder=str(model.adapter_path) if model.adapter_path else None,
        vocabulary_size=size if size != facts.vocabulary_size else None,
    )
    return CheckedModel(stored, facts, config_dir, _quantization_warnings(field, start))


def _with_teacher_adapter(facts: ModelFacts, folder: Path) -> ModelFacts:
    """Refuses an adapter that cannot be merged into its base, and returns the facts of the merged model."""
    # These import torch, which takes seconds.
    from finetune_trainer.model.architecture import find_architecture
    from finetune_trainer.model.earlier_adapter import EarlierAdapter

    adapter = EarlierAdapter.read(folder, find_architecture(folder, CAUSAL_LM, trust_remote_code=False))
    return with_own_head(facts) if adapter.unties_head else facts


def _tokenizer_hash(model: ModelFolder) -> str:
    folder, names = model.tokenizing_files
    return content_key({name: sha256_of(folder / name) for name in names if name != CONFIG})


def _quantization_warnings(field: str, start: Start) -> list[str]:
    if not (start.adapter_hash and start.parent and start.parent.quantization):
        return []
    trained_on = f"its base in {start.parent.quantization.upper()}"
    problem = f"The adapter in {field} was trained on {trained_on}, and this job puts it on the unquantized base"
    return [f"{problem}. To use exactly the model that was trained, name that run's merged/."]
