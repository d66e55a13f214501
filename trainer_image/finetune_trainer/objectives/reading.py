"""Reading prepared examples as documents for the job's objective."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.training import TrainingSpec
from finetune_trainer.data.prepared import Examples
from finetune_trainer.packing.documents import Document, masked_document, next_token_document
from finetune_trainer.packing.packs import common_prefixes, prefix_order
from finetune_trainer.packing.steps import step_bounds

Reader = Callable[[Examples, int, int], Document]
"""Turns the example at an index into its document for an epoch."""

_SAMPLE = 256
_WORTHWHILE_SHARE = 0.05


def choose_reader(training: TrainingSpec, config: Any, tokenizer_dir: Path | None) -> Reader:
    if training.objective == "causal-lm":
        return _read_next_token
    mask_token = _mask_token(config, tokenizer_dir)

    def read_masked(examples: Examples, index: int, epoch: int) -> Document:
        example, random = examples[index], np.random.RandomState([training.seed, epoch, index])
        return masked_document(example.input_ids, example.labels, random, mask_token, config.vocab_size)

    return read_masked


def prefixes_pay(examples: Examples, training: TrainingSpec) -> bool:
    """Whether a step's worth of examples, drawn evenly from the data, start alike for long enough."""
    count = min(int(step_bounds(np.asarray(examples.lengths[:_SAMPLE]), training)[1]), _SAMPLE)
    sample = [_read_next_token(examples, index, 0) for index in np.linspace(0, len(examples) - 1, count, dtype=int)]
    shared = common_prefixes([sample[index] for index in prefix_order(sample)])
    return bool(shared.sum() >= _WORTHWHILE_SHARE * sum(map(len, sample)))


def _read_next_token(examples: Examples, index: int, epoch: int) -> Document:
    example = examples[index]
    return next_token_document(example.input_ids, example.labels)


def _mask_token(config: Any, tokenizer_dir: Path | None) -> int:
    token: int | None = getattr(config, "mask_token_id", None)
    if token is None and tokenizer_dir is not None:
        token = AutoTokenizer.from_pretrained(tokenizer_dir, local_files_only=True).mask_token_id
    if token is None:
        message = "Neither the model's config nor its tokenizer names a mask token. Use causal-lm, or another model."
        raise JobError(Reason.MODEL_UNSUPPORTED, message, "spec.training.objective")
    return token
