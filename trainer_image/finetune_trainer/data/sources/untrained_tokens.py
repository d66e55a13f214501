"""Finds end tokens that a base model never saw. Under LoRA its frozen head could not learn to predict them."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from finetune_trainer.data.sources.model_facts import EMBEDDING, HEAD
from finetune_trainer.data.sources.model_files import StoredTensor, read_range
from finetune_trainer.data.sources.model_folder import ModelFolder

# Relative to its norm, the row of <|im_end|> is 0.014 from another row in SmolLM2-135M, and 0.14 in its Instruct model.
_SAME_ROW_DISTANCE = 0.05
_NEIGHBOURS = 256
_STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def any_untrained(model: ModelFolder, token_ids: Collection[int]) -> bool:
    """Unused tokens all get the same gradient in pre-training, so their rows end up almost equal."""
    matrices = {name: t for name, t in model.tensors.items() if len(t.shape) == 2 and t.dtype in _STORAGE}
    rows_needed = max(token_ids, default=0) + 1
    for pattern in (HEAD, EMBEDDING):
        if tables := [t for name, t in matrices.items() if pattern.search(name) and t.shape[0] >= rows_needed]:
            table = max(tables, key=lambda tensor: tensor.shape)
            return any(_has_near_duplicate(table, token_id) for token_id in token_ids)
    return False


def _has_near_duplicate(table: StoredTensor, token_id: int) -> bool:
    first = max(0, token_id - _NEIGHBOURS)
    rows = _rows(table, first, min(table.shape[0], token_id + _NEIGHBOURS))
    row = rows[token_id - first]
    close = np.linalg.norm(rows - row, axis=1) <= _SAME_ROW_DISTANCE * np.linalg.norm(row)
    return int(close.sum()) > 1


def _rows(table: StoredTensor, first: int, end: int) -> NDArray[np.float32]:
    row_bytes = (table.end - table.start) // table.shape[0]
    content = read_range(table.file, table.start + first * row_bytes, table.start + end * row_bytes)
    values = np.frombuffer(content, _STORAGE[table.dtype])
    if table.dtype == "BF16":  # numpy has no bf16, which is the upper half of an fp32.
        values = (values.astype("<u4") << 16).view("<f4")
    return values.astype(np.float32).reshape(end - first, -1)
