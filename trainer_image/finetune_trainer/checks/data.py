"""Prepares a job's data in a scratch folder, with no weights, and describes the result."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from finetune_api.assignment import Assignment
from finetune_api.facts import DataFacts
from finetune_api.literal_fields import check_literal_fields
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.checks.model_preview import ModelPreview
from finetune_trainer.data.build import SourceCounts, build_examples
from finetune_trainer.data.dataset import find_dataset
from finetune_trainer.data.examples import IGNORED, Example, Examples, TokenSequence
from finetune_trainer.data.images.survey import survey_images
from finetune_trainer.data.labels.store import ExampleLabels
from finetune_trainer.data.prepared import Labels
from finetune_trainer.data.prompt_rows import PromptRow, TrainingRows, open_training_rows, read_held_out_rows
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_files import MODEL_FIELD
from finetune_trainer.data.tokenizer import Tokenizer, decode_runs
from finetune_trainer.objectives.objective import find_objective
from finetune_trainer.output.template_address import fetch_template
from finetune_trainer.packing.steps import StepSchedule

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


@dataclass(frozen=True)
class Stretch:
    """A run of consecutive tokens that are either all trained or all untrained."""

    text: str
    trained: bool


@dataclass(frozen=True)
class GradedSample:
    place: str
    prompt: str
    """The decoded tokens that the model will get."""
    expected: str | None


@dataclass(frozen=True)
class LabelCount:
    name: str
    has_output: bool
    """False for a label that only held-out rows have, and that the model can therefore never give."""
    examples: int
    held_out: int


@dataclass(frozen=True)
class LabelReport:
    counts: list[LabelCount]
    multi_label: bool
    of_samples: list[list[str]]


@dataclass(frozen=True)
class DataReport:
    facts: DataFacts
    data_hash: str
    lengths: dict[str, int]
    warnings: list[str]
    samples: list[list[Stretch]]
    sources: list[SourceCounts]
    warning_samples: dict[str, list[list[Stretch]]]
    """Maps each warning to the first row that caused it: the row's sequences, or its text if it gave none."""
    sequence_names: tuple[str, ...]
    """If an example has several sequences, `samples` lists them one after another, and these are their names."""
    graded_sample: GradedSample | None
    """The first row that graders will score."""
    held_out_rows: list[PromptRow]
    training_rows: TrainingRows | None
    scores_sequences: bool
    labels: LabelReport | None
    steps: int
    chat_template: str | None
    """The text that was read from the address in model.chatTemplate."""


def check_data(assignment: Assignment, samples: int) -> DataReport:
    with tempfile.TemporaryDirectory(prefix="finetune-check-") as scratch, named_storage_errors(MODEL_FIELD):
        folder, claims = Path(scratch), assignment.claims
        objective = find_objective(assignment.spec.training)
        check_literal_fields(assignment.spec)
        dataset = find_dataset(assignment, objective.encoder)
        dataset.check_first_rows()
        template = fetch_template(assignment)
        preview = ModelPreview.write(assignment.spec, claims, folder / "model")
        model = preview.model
        survey = survey_images(dataset, ModelConfig(model.path), assignment.spec.dataset)
        preview.check(has_images=bool(survey))
        if template:
            template.require_tokens_in(model, assignment.spec.model)
        spec = assignment.spec.with_template(template.text if template else None)
        built = build_examples(dataset, model, spec, objective.head.task, folder, survey)
        if spec.training.freeze and built.tokenizer and built.tokenizer.requested_ids:
            preview.check(has_images=bool(survey), adds_tokens=True)  # A named template may have added some.
        record, tokenizer = built.record, built.tokenizer
        counts = [source.examples for source in built.sources]
        if assignment.spec.holds_out_all_rows:
            counts = [source.eval_examples for source in built.sources]
        examples = Examples.open(folder, "eval" if assignment.spec.holds_out_all_rows else "train", sum(counts))
        held_out_rows, training_rows = read_held_out_rows(folder), open_training_rows(folder)
        scores_sequences = assignment.spec.training.scores_sequences
        first_graded = next(iter(training_rows or held_out_rows), None) if assignment.spec.graders else None
        sampled = list(_sample_indices(counts, samples))
        lengths = np.percentile(examples.lengths, list(_PERCENTILES.values()), method="inverted_cdf")

        def shown(sample: Example | str) -> list[list[Stretch]]:
            if isinstance(sample, str):
                return [[Stretch(sample, trained=False)]] if sample else []
            if scores_sequences:  # No single token is trained.
                sample = tuple(TokenSequence(ids, np.full_like(ids, IGNORED)) for ids, _ in sample)
            return [_stretches(sequence, tokenizer, objective.encoder.first_predicted) for sequence in sample]

        return DataReport(
            record.facts,
            record.data_hash,
            dict(zip(_PERCENTILES, map(int, lengths), strict=True)),
            record.warnings,
            [sequence for index in sampled for sequence in shown(examples[index])],
            built.sources,
            {warning: shown(sample) for warning, sample in built.warning_samples.items()} if samples else {},
            objective.encoder.sequence_names,
            _graded_sample(first_graded, tokenizer) if first_graded and samples else None,
            held_out_rows,
            training_rows,
            scores_sequences,
            _label_report(record.labels, folder, examples, sampled) if record.labels else None,
            StepSchedule(examples.lengths, spec.resolved().training).total,
            template.text if template else None,
        )


def _label_report(labels: Labels, folder: Path, examples: Examples, sampled: list[int]) -> LabelReport:
    train, held_out = (ExampleLabels.open(folder, split) for split in ("train", "eval"))
    assert train is not None
    assert held_out is not None
    assert examples.classes is not None
    rows = enumerate(zip(train.names, train.counts(), held_out.counts(), strict=True))
    counts = [LabelCount(name, number < train.outputs, *sizes) for number, (name, *sizes) in rows]
    of_samples = [[train.names[label] for label in examples.classes[index]] for index in sampled]
    return LabelReport(counts, labels.multi_label, of_samples)


def _graded_sample(row: PromptRow, tokenizer: Tokenizer | None) -> GradedSample:
    (prompt,) = decode_runs(tokenizer, row.prompt_ids, [len(row.prompt_ids)])
    return GradedSample(row.place, prompt, row.expected)


def _sample_indices(counts: list[int], samples: int) -> Iterator[int]:
    """Yields the indices of the first `samples` examples of each source. `counts` has the sources' sizes."""
    start = 0
    for count in counts:
        yield from range(start, start + min(samples, count))
        start += count


def _stretches(sequence: TokenSequence, tokenizer: Tokenizer | None, first_predicted: int) -> list[Stretch]:
    trained = sequence.labels != IGNORED
    trained[:first_predicted] = False
    runs = [(flag, len(list(run))) for flag, run in groupby(trained.tolist())]
    texts = decode_runs(tokenizer, sequence.input_ids.tolist(), [length for _, length in runs])
    return [Stretch(text, flag) for text, (flag, _) in zip(texts, runs, strict=True)]
