"""Finds tokens that a base model never learned. Under LoRA its frozen head could not learn to predict them."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_facts import EMBEDDING, HEAD
from finetune_trainer.data.sources.model_files import StoredTensor, read_range
from finetune_trainer.data.sources.model_folder import ModelFolder

Embeddings = NDArray[np.float32]

# Relative to its norm, the embedding row of <|im_end|> is 0.014 from another one in SmolLM2-135M, and 0.14 in its
# Instruct model.
_SAME_ROW_DISTANCE = 0.05
_NEIGHBOURS = 256
_SAMPLE_RUNS = _SAMPLE_RUN_ROWS = 32
_NEAR_THE_MEAN = 0.15
"""The distance from the mean embedding row that counts as near, as a fraction of the median distance.

The sampled mean is itself off by about 0.03 of that median.
"""
_STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def unused_in_pretraining(model: ModelFolder, token_ids: Collection[int]) -> set[int]:
    """Returns the tokens that pre-training never saw.

    They all get the same gradient, so their embedding rows end up almost equal.
    """
    table = _table(model, token_ids)
    return {token_id for token_id in token_ids if table and _has_near_duplicate(table, token_id)}


def added_after_training(model: ModelFolder, token_ids: Collection[int]) -> set[int]:
    """Returns the tokens that were added after training.

    Resizing fills the new embedding rows with the mean, with zeros, or with the model's initial noise.
    """
    table = _table(model, token_ids)
    if table is None or not token_ids:
        return set()
    starts = np.linspace(0, max(0, table.shape[0] - _SAMPLE_RUN_ROWS), _SAMPLE_RUNS, dtype=int).tolist()
    sample = np.concatenate([_rows(table, start, start + _SAMPLE_RUN_ROWS) for start in starts])
    rows = np.concatenate([_rows(table, token_id, token_id + 1) for token_id in token_ids])
    mean = sample.mean(axis=0)
    near = _NEAR_THE_MEAN * np.median(np.linalg.norm(sample - mean, axis=1))
    is_new = (np.linalg.norm(rows - mean, axis=1) <= near) | (np.linalg.norm(rows, axis=1) <= near)
    deviation = ModelConfig(model.path).values.get("initializer_range") or 0.02
    if _looks_like_noise(sample, mean, deviation).mean() < 0.1:
        is_new |= _looks_like_noise(rows, mean, deviation)
    return {token_id for token_id, flag in zip(token_ids, is_new, strict=True) if flag}


def _looks_like_noise(rows: Embeddings, mean: Embeddings, deviation: float) -> NDArray[np.bool_]:
    """Returns whether each embedding row looks randomly initialized.

    It must have the initializer's standard deviation and be orthogonal to the mean, both within four standard errors.
    """
    width = rows.shape[1]
    has_its_size = np.abs(rows.std(axis=1) / deviation - 1) < 4 / np.sqrt(2 * width)
    is_unrelated = np.abs(rows @ mean) <= 4 * deviation * np.linalg.norm(mean)
    return np.asarray(has_its_size & is_unrelated, dtype=np.bool_)


def _table(model: ModelFolder, token_ids: Collection[int]) -> StoredTensor | None:
    """Returns the head or, if that is tied and not stored, the embedding."""
    matrices = {name: t for name, t in model.tensors.items() if len(t.shape) == 2 and t.dtype in _STORAGE}
    rows_needed = max(token_ids, default=0) + 1
    for pattern in (HEAD, EMBEDDING):
        if tables := [t for name, t in matrices.items() if pattern.search(name) and t.shape[0] >= rows_needed]:
            return max(tables, key=lambda tensor: tensor.shape)
    return None


def _has_near_duplicate(table: StoredTensor, token_id: int) -> bool:
    first = max(0, token_id - _NEIGHBOURS)
    rows = _rows(table, first, token_id + _NEIGHBOURS)
    row = rows[token_id - first]
    close = np.linalg.norm(rows - row, axis=1) <= _SAME_ROW_DISTANCE * np.linalg.norm(row)
    return int(close.sum()) > 1


def _rows(table: StoredTensor, first: int, end: int) -> Embeddings:
    end = min(end, table.shape[0])
    row_bytes = (table.end - table.start) // table.shape[0]
    content = read_range(table.file, table.start + first * row_bytes, table.start + end * row_bytes)
    values = np.frombuffer(content, _STORAGE[table.dtype])
    if table.dtype == "BF16":  # numpy has no bf16, which is the upper half of an fp32.
        values = (values.astype("<u4") << 16).view("<f4")
    return values.astype(np.float32).reshape(end - first, -1)
