"""Checks what a job would train on. It runs the trainer's data code here, so it needs finetune-operator[trainer]."""

import logging
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from pydantic.alias_generators import to_camel

from finetune_api.assignment import Assignment
from finetune_api.manifest import Manifest
from finetune_api.named_models import MODEL_FIELD
from finetune_api.spec.job import FineTuneJobSpec
from finetune_client.addresses import with_jobs_resolved
from finetune_client.files.access import FileAccess
from finetune_trainer.checks.data import DataReport, Stretch, check_data
from finetune_trainer.grading.trial import try_unprepared_graders
from finetune_trainer.preparation.previews import check_unfetched_models

logger = logging.getLogger(__name__)


def check_manifest(manifest: Manifest, access: FileAccess, samples: int) -> tuple[DataReport, FineTuneJobSpec]:
    """Tokenizes the dataset and tries the graders, with no weights. Also returns the spec as it was checked."""
    spec, stand_ins = with_jobs_resolved(manifest.spec, access)
    if MODEL_FIELD in stand_ins and spec.training.scores_sequences and spec.training.only_evaluates:
        logger.info("The head to evaluate does not exist yet, so the rows are checked as if they were to train one.")
        spec = spec.model_copy(update={"training": spec.training.model_copy(update={"max_steps": 1})})
    report = access.reading(
        lambda claims: check_data(Assignment(name=manifest.name, spec=spec, claims=claims), samples)
    )
    spec = spec.with_template(report.chat_template)
    rows, facts = (report.held_out_rows, report.training_rows), report.facts
    about_models = access.reading(lambda claims: check_unfetched_models(spec, claims, facts, rows, stand_ins))
    steps = 0 if manifest.spec.training.only_evaluates else report.steps
    warnings = [*_warmup_warnings(spec.training.warmup_steps, steps), *about_models, *report.warnings]
    report = replace(report, warnings=warnings, steps=steps)
    if spec.graders:
        job = partial(Assignment, name=manifest.name, spec=spec)
        access.reading(lambda claims: try_unprepared_graders(job(claims=claims), *rows))
    return report, spec


def as_data(report: DataReport) -> dict[str, Any]:
    details: dict[str, Any] = {
        "warnings": report.warnings,
        "lengths": report.lengths,
        "steps": report.steps,
        "dataHash": report.data_hash,
        "samples": _sequences(report.samples),
        "sources": [{to_camel(name): value for name, value in asdict(source).items()} for source in report.sources],
        "warningSamples": {warning: _sequences(sample) for warning, sample in report.warning_samples.items()},
    }
    if report.labels:
        details["labels"] = [label.name for label in report.labels.counts if label.has_output]
        details["multiLabel"] = report.labels.multi_label
        details["labelCounts"] = {
            own.name: {"examples": own.examples, "heldOut": own.held_out} for own in report.labels.counts
        }
        details["sampleLabels"] = report.labels.of_samples
    if report.graded_sample:
        details["gradedSample"] = asdict(report.graded_sample)
    return report.facts.to_wire() | details


def _warmup_warnings(warmup_steps: int | None, steps: int) -> list[str]:
    if not (warmup_steps and 0 < steps <= warmup_steps):
        return []
    return [f"the run ends at step {steps:,}, before the learning rate reaches its peak; lower training.warmupSteps"]


def _sequences(sequences: list[list[Stretch]]) -> list[list[dict[str, object]]]:
    return [[asdict(stretch) for stretch in sequence] for sequence in sequences]
