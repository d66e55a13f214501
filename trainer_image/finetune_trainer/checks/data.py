"""Prepares a job's data in a scratch folder, with no weights, and describes the result."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from finetune_api.assignment import Assignment
from finetune_api.facts import DataFacts
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.data.build import build_examples
from finetune_trainer.data.dataset import find_dataset
from finetune_trainer.data.examples import IGNORED, Example, Examples
from finetune_trainer.data.sources.model import peek_model
from finetune_trainer.data.sources.model_files import MODEL_FIELD

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


@dataclass(frozen=True)
class Stretch:
    text: str
    trained: bool


@dataclass(frozen=True)
class DataReport:
    facts: DataFacts
    data_hash: str
    lengths: dict[str, int]
    warnings: list[str]
    samples: list[list[Stretch]]


def check_data(assignment: Assignment, samples: int) -> DataReport:
    with tempfile.TemporaryDirectory(prefix="finetune-check-") as scratch, named_storage_errors(MODEL_FIELD):
        folder = Path(scratch)
        dataset = find_dataset(assignment)
        dataset.check_first_rows()
        model = peek_model(assignment.spec.model, assignment.claims)
        record, tokenizer = build_examples(dataset, model, assignment.spec, folder)
        examples = Examples.open(folder, "train")
        lengths = np.percentile(examples.lengths, list(_PERCENTILES.values()), method="inverted_cdf")
        decode = tokenizer.decode if tokenizer else lambda ids: "".join(f" {token}" for token in ids)
        causal = assignment.spec.training.objective == "causal-lm"
        return DataReport(
            record.facts,
            record.data_hash,
            dict(zip(_PERCENTILES, map(int, lengths), strict=True)),
            record.warnings,
            [_stretches(examples[index], decode, causal) for index in range(min(samples, len(examples)))],
        )


def _stretches(example: Example, decode: Callable[[list[int]], str], causal: bool) -> list[Stretch]:
    trained = example.labels != IGNORED
    trained[0] &= not causal
    ids = example.input_ids.tolist()
    stretches: list[Stretch] = []
    end, shown = 0, ""
    for flag, run in groupby(trained.tolist()):
        end += len(list(run))
        # Decoded from the start, because a tokenizer may drop the space that opens a piece.
        text = decode(ids[:end]).rstrip("\ufffd" if end < len(ids) else "")
        stretches.append(Stretch(text[len(shown) :], flag))
        shown = text
    return stretches
