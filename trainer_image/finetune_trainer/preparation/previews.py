"""Checks a job's teacher and reward models without fetching their weights, for `finetune check`."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from finetune_api.facts import DataFacts
from finetune_api.named_models import MODEL_FIELD, TEACHER_FIELD, errors_about, other_models
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.sources import ModelSpec
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.data.prompt_rows import PromptRow, TrainingRows
from finetune_trainer.data.sources.model import peek_model
from finetune_trainer.output.origins import open_base, write_files
from finetune_trainer.preparation.reward_model import check_reward_model_fits, check_reward_model_kind
from finetune_trainer.preparation.teacher import check_teacher_fits, check_teacher_kind


def check_unfetched_models(
    spec: FineTuneJobSpec,
    claims: Mapping[str, str],
    data: DataFacts,
    rows: tuple[Sequence[PromptRow], TrainingRows | None],
    stand_ins: Sequence[str] = (),
) -> list[str]:
    """Makes those of preparation's checks that need only configs and tokenizers, and returns their warnings.

    `rows` are the held-out and the training rows of graders. A field in `stand_ins` holds the model from which an
    unfinished job starts, which does not have the head yet that it will get.
    """
    warnings = []
    for field, model in other_models(spec).items():
        with tempfile.TemporaryDirectory(prefix="finetune-check-") as scratch:
            folder = Path(scratch, "other")
            with errors_about(field), named_storage_errors(field):
                is_adapter = _write_small_files(model, claims, folder)
                if field == TEACHER_FIELD:
                    check_teacher_kind(folder)
                elif field not in stand_ins:
                    if not is_adapter:  # The head of an adapter may show only in its weights.
                        check_reward_model_kind(folder)
                    check_reward_model_fits(spec, folder, data, *rows)
            if field == TEACHER_FIELD:
                student, is_unfinished = Path(scratch, "student"), MODEL_FIELD in stand_ins or field in stand_ins
                with named_storage_errors(MODEL_FIELD):
                    _write_small_files(spec.model, claims, student)
                warnings += check_teacher_fits(spec, student, folder, data, examples=(), may_gain_tokens=is_unfinished)
    return warnings


def _write_small_files(model: ModelSpec, claims: Mapping[str, str], folder: Path) -> bool:
    """Writes the model's config and tokenizer into a new folder, and returns whether it is an adapter."""
    base = open_base(model, claims, lambda whole: peek_model(whole, claims))
    folder.mkdir()
    write_files(base.tuned_files(base.model), folder)
    return base.adapter_rank is not None
