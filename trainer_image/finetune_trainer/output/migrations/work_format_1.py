"""Reads the earlier layouts of an output's .work folder, whose records all state format 1."""

from pathlib import Path

import numpy as np
from upath import UPath

from finetune_trainer.base.storage.entries import sha256_of
from finetune_trainer.data.examples import IDS_FILE, LABELS_FILE, STORED
from finetune_trainer.data.prepared import RECORD_FILE, TOKENS_FILE, DataRecord, PreparationResult, TokenRecord
from finetune_trainer.data.store import data_hash
from finetune_trainer.output.record import RunRecord


def complete_record(path: UPath) -> UPath:
    """Returns the file that holds the whole preparation record of `path`.

    A record used to be stored twice: whole as NAME.full.json, and with fewer fields as NAME.json. Where the first
    exists, it remains the one that is read and replaced.
    """
    full = path.with_suffix(".full.json")
    return full if full.exists() else path


def lacks_hashes(preparation: PreparationResult, run: RunRecord | None) -> bool:
    """Tells whether a record must be made again, because it has no hashes of the model to compare with the run's."""
    return preparation.model_files is None and run is not None and run.model_files is not None


def read_token_record(entry: UPath) -> TokenRecord:
    """Reads tokens.json. Examples that were made under token rules 1 have none, and get the defaults."""
    file = entry / TOKENS_FILE
    return TokenRecord.model_validate_json(file.read_bytes()) if file.exists() else TokenRecord()


def matches_data_hash(folder: Path) -> bool:
    """Verifies examples whose entry lists no hashes, by computing the data hash in their record from the files."""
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
