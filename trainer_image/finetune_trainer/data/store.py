"""Writes encoded batches to disk as they come, and keeps their counts."""

import hashlib
import logging
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.data.encoder import SUMMARY, EncodedBatch
from finetune_trainer.data.examples import IDS_FILE, LABELS_FILE, STORED, Tokens
from finetune_trainer.data.row_warnings import RowWarnings, about_rows

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 5
_BAD_ROWS_LOGGED = 20


class TokenStore:
    def __init__(self, folder: Path, max_bad_rows: int) -> None:
        self._folder = folder
        self._max_bad_rows = max_bad_rows
        self._summaries = [np.empty(0, SUMMARY)]
        self._sequence_lengths = [np.empty(0, STORED)]
        self._ids_hash, self._labels_hash = hashlib.sha256(), hashlib.sha256()
        self._first_bad_row = ("", "")
        self._notes = RowWarnings()
        self.rows = 0
        self.dropped = 0
        self.bad_rows = 0
        self.stop_token_ids: set[int] = set()

    def add(self, batches: Iterable[EncodedBatch], field: str) -> None:
        reported = started = time.monotonic()
        rows_before = self.rows
        with (self._folder / IDS_FILE).open("ab") as ids, (self._folder / LABELS_FILE).open("ab") as labels:
            for batch in batches:
                self._count(batch, field)
                ids.write(batch.input_ids)
                labels.write(batch.labels)
                self._ids_hash.update(batch.input_ids)
                self._labels_hash.update(batch.labels)
                if (now := time.monotonic()) - reported > _PROGRESS_SECONDS:
                    reported = now
                    speed = (self.rows - rows_before) / (now - started)
                    logger.info("Tokenized %s rows, %s a second", f"{self.rows:,}", f"{speed:,.0f}")

    @property
    def summaries(self) -> NDArray[np.void]:
        return np.concatenate(self._summaries)

    @property
    def sequence_lengths(self) -> Tokens:
        return np.concatenate(self._sequence_lengths)

    def digest(self, held_out: NDArray[np.bool_]) -> str:
        """A hash of the tokens, labels and split themselves, so saving a file another way does not change it."""
        tokens = self._ids_hash.digest() + self._labels_hash.digest()
        return hashlib.sha256(tokens + self.sequence_lengths.tobytes() + held_out.tobytes()).hexdigest()

    def warnings(self) -> list[str]:
        place, problem = self._first_bad_row
        skipped = [about_rows(self.bad_rows, place, f"unreadable and skipped: {problem}")] if self.bad_rows else []
        return skipped + self._notes.sentences()

    def _count(self, batch: EncodedBatch, field: str) -> None:
        for place, problem in batch.bad_rows:
            self.bad_rows += 1
            if self.bad_rows > self._max_bad_rows:
                limit = f"that makes {self.bad_rows} unreadable rows; " if self._max_bad_rows else ""
                message = f"{place}: {problem} ({limit}mend the row, or raise spec.dataset.maxBadRows to skip it)"
                raise JobError(Reason.DATASET_INVALID, message, field)
            if self.bad_rows == 1:
                self._first_bad_row = (place, problem)
            if self.bad_rows <= _BAD_ROWS_LOGGED:
                logger.warning("Skipped %s: %s", place, problem)
        self.rows += batch.rows
        self.dropped += batch.dropped
        self._summaries.append(np.array(batch.summaries, SUMMARY))
        self._sequence_lengths.append(np.array(batch.sequence_lengths, STORED))
        self._notes.update(batch.notes)
        self.stop_token_ids |= batch.stop_token_ids
