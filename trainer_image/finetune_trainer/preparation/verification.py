"""Whether a folder of tokenized examples still holds what was written into it."""

from pathlib import Path

import numpy as np
from pydantic import ValidationError
from upath import UPath

from finetune_trainer.base.storage.entries import is_complete, listed_hashes, local_copy, sha256_of
from finetune_trainer.data.examples import IDS_FILE, LABELS_FILE, STORED
from finetune_trainer.data.prepared import RECORD_FILE, DataRecord
from finetune_trainer.data.store import data_hash


def examples_are_whole(entry: UPath) -> bool:
    if not is_complete(entry):
        return False
    folder = local_copy(entry)
    try:
        if hashes := listed_hashes(folder):
            return all(sha256_of(UPath(folder / name)) == listed for name, listed in hashes.items())
        return _has_its_data_hash(folder)
    except (FileNotFoundError, EOFError, ValueError, ValidationError):
        return False


def _has_its_data_hash(folder: Path) -> bool:
    """Version 0.1.0 listed no hashes. Its data hash covers the same files, and can be worked out from them again."""
    record = DataRecord.model_validate_json((folder / RECORD_FILE).read_bytes())
    train, held_out = (np.load(folder / f"{split}.npy") for split in ("train", "eval"))
    starts, lengths = np.concatenate([train, held_out], axis=1)
    order = np.argsort(starts)
    if not np.array_equal(starts[order], np.cumsum(lengths[order]) - lengths[order]):
        return False
    is_held_out = order >= train.shape[1]
    tokens = b"".join(bytes.fromhex(sha256_of(UPath(folder / name))) for name in (IDS_FILE, LABELS_FILE))
    found = data_hash(tokens, lengths[order].astype(STORED), is_held_out, np.flatnonzero(~is_held_out))
    return found == record.data_hash
