"""Identifies and checks the models that a job runs without training them: its teacher and its reward models."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from finetune_api.facts import ModelFacts
from finetune_api.named_models import TEACHER_FIELD, errors_about, other_models
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.base.storage.entries import content_key, local_copy, sha256_of
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_facts import facts_of, with_own_head
from finetune_trainer.data.sources.model_files import CONFIG
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.data.sources.model_identity import KnownFiles, identify
from finetune_trainer.data.sources.other_model import ModelIdentity, StoredModel
from finetune_trainer.model.heads.head import CAUSAL_LM
from finetune_trainer.preparation.start import Start
from finetune_trainer.preparation.teacher import check_teacher_kind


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
            checked[field] = _check(field, start, other_models(spec)[field].revision, known_files)
    return checked


def _check(field: str, start: Start, revision: str, known_files: KnownFiles) -> CheckedModel:
    model = start.model
    facts, config_dir = facts_of(model), model.local(weights=False)
    model.check_weights()
    check_teacher_kind(config_dir)
    if model.adapter_path:
        facts = _with_teacher_adapter(facts, local_copy(model.adapter_path))
    commits = {start.base_uri: model.commit} | ({start.parent.uri: start.parent.commit} if start.parent else {})
    identity = ModelIdentity(
        files=identify(model, known_files),
        adapter_hash=start.adapter_hash,
        # A teacher reads the student's tokens, so its own tokenizer has no effect on the result.
        tokenizer_hash=None if field == TEACHER_FIELD else _tokenizer_hash(model),
        revision=revision,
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
    problem = f"The adapter in {field} was trained on its base in NF4, and this job puts it on the unquantized base"
    return [f"{problem}. To use exactly the model that was trained, name that run's merged/."]
