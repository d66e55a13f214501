"""Writes encoded batches to disk as they come, and keeps their counts."""

import hashlib
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.data.class_labels import ClassLabels
from finetune_trainer.data.encoder import SUMMARY, EncodedBatch
from finetune_trainer.data.examples import IDS_FILE, LABELS_FILE, STORED, Example, Tokens
from finetune_trainer.data.images.store import ImageWriter
from finetune_trainer.data.labels.cells import LabelCells
from finetune_trainer.data.row_warnings import Finding, RowWarnings

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 5
_BAD_ROWS_LOGGED = 20


@dataclass(frozen=True)
class StoredSource:
    rows: int
    dropped: int
    examples: slice
    """The range of this source's examples among all stored examples."""
    file_numbers: NDArray[np.int64]
    """The file that each example came from."""
    digests: NDArray[np.uint64]
    """A hash of each example's tokens."""
    drops: RowWarnings
    """The rows that gave no example, grouped by cause."""


class TokenStore:
    def __init__(self, folder: Path, max_bad_rows: int) -> None:
        self._folder = folder
        self._max_bad_rows = max_bad_rows
        self._summaries = [np.empty(0, SUMMARY)]
        self._sequence_lengths = [np.empty(0, STORED)]
        self._ids_hash, self._labels_hash = hashlib.sha256(), hashlib.sha256()
        self._prompts = bytearray()
        self.notes = RowWarnings()
        self._bad_rows: tuple[str, Finding] | None = None
        """The first bad row's problem, and a finding that counts all bad rows."""
        self._examples = self.tokens = self.unknown_tokens = 0
        self.class_labels = ClassLabels()
        self.label_cells = LabelCells()
        self.images = ImageWriter(folder)
        self.stop_token_ids: set[int] = set()
        self.trained_added_ids: set[int] = set()
        self.has_only_plain_rows = True

    def add(self, batches: Iterable[EncodedBatch], field: str) -> StoredSource:
        reported = started = time.monotonic()
        first_batch, first_example = len(self._summaries), self._examples
        file_numbers, digests = [], []
        rows = dropped = 0
        drops = RowWarnings()
        with (self._folder / IDS_FILE).open("ab") as ids, (self._folder / LABELS_FILE).open("ab") as labels:
            for batch in batches:
                self._count(batch, field)
                for start, image in batch.images:
                    self.images.add(self.tokens + start, image)
                self.tokens += len(batch.input_ids) // STORED.itemsize
                ids.write(batch.input_ids)
                labels.write(batch.labels)
                self._ids_hash.update(batch.input_ids)
                self._labels_hash.update(batch.labels)
                file_numbers.append(batch.file_number)
                digests.append(batch.digests)
                rows += batch.rows
                dropped += batch.dropped
                for cause, finding in batch.drops.items():
                    drops.add(cause, finding)
                if (now := time.monotonic()) - reported > _PROGRESS_SECONDS:
                    reported = now
                    logger.info("Tokenized %s rows, %s a second", f"{rows:,}", f"{rows / (now - started):,.0f}")
        batch_sizes = [len(summaries) for summaries in self._summaries[first_batch:]]
        return StoredSource(
            rows,
            dropped,
            slice(first_example, self._examples),
            np.repeat(np.array(file_numbers, np.int64), batch_sizes),
            np.frombuffer(b"".join(digests), np.uint64),
            drops,
        )

    @property
    def summaries(self) -> NDArray[np.void]:
        return np.concatenate(self._summaries)

    @property
    def prompts(self) -> NDArray[np.uint64]:
        return np.frombuffer(bytes(self._prompts), "<u8")

    @property
    def sequence_lengths(self) -> Tokens:
        return np.concatenate(self._sequence_lengths)

    def digest(
        self, held_out: NDArray[np.bool_], train: NDArray[np.int64], processor: bytes | None, classes: bytes = b""
    ) -> str:
        """Returns a hash of the tokens, labels, pixels and split, which does not depend on how the files were saved.

        `processor` is the hash of the image processor's settings, if there are images. `classes` is the hash of a
        classifier's labels.
        """
        tokens = self._ids_hash.digest() + self._labels_hash.digest() + classes
        if processor is not None:
            tokens += self.images.pixel_hashes.digest() + processor
        return data_hash(tokens, self.sequence_lengths, held_out, train)

    def warnings(self, *, only_evaluated: bool) -> dict[str, Example | str]:
        """Returns each warning's text and sample, the most important first."""
        notes = self.notes.sentences(only_evaluated=only_evaluated)
        if self._bad_rows is None:
            return notes
        problem, finding = self._bad_rows
        return {finding.sentence(f"unreadable and skipped: {problem}"): finding.sample} | notes

    @property
    def spare_bad_rows(self) -> int:
        return self._max_bad_rows - (self._bad_rows[1].count if self._bad_rows else 0)

    def _count(self, batch: EncodedBatch, field: str) -> None:
        for problem, finding in batch.bad_rows:
            self._skip(problem, finding, field)
        self._examples += len(batch.summaries)
        self._summaries.append(np.array(batch.summaries, SUMMARY))
        self._sequence_lengths.append(np.array(batch.sequence_lengths, STORED))
        self._prompts += batch.prompts
        self.class_labels.add(batch.class_labels)
        self.label_cells.add(batch.label_cells)
        self.unknown_tokens += batch.unknown_tokens
        for warning, finding in batch.notes.items():
            self.notes.add(warning, finding)
        self.stop_token_ids |= batch.stop_token_ids
        self.trained_added_ids |= batch.trained_added_ids
        self.has_only_plain_rows &= batch.has_only_plain_rows

    def _skip(self, problem: str, row: Finding, field: str) -> None:
        if self._bad_rows is None:
            self._bad_rows = (problem, row)
        else:
            self._bad_rows[1].count += 1
        count = self._bad_rows[1].count
        if count > self._max_bad_rows:
            limit = f"that makes {count} unreadable rows; " if self._max_bad_rows else ""
            message = f"{row.place}: {problem} ({limit}fix the row, or raise spec.dataset.maxBadRows to skip it)"
            raise JobError(Reason.DATASET_INVALID, message, field)
        if count <= _BAD_ROWS_LOGGED:
            logger.warning("Skipped %s: %s", row.place, problem)


def data_hash(token_hashes: bytes, lengths: Tokens, held_out: NDArray[np.bool_], train: NDArray[np.int64]) -> str:
    """Returns the data hash. It is stored in run.json and compared before a resume, so the method must never change."""
    digest = hashlib.sha256(token_hashes + lengths.tobytes() + held_out.tobytes())
    # Hash the order only if a source is repeated or sampled, so that the hashes of other stored runs stay valid.
    if not np.array_equal(train, np.flatnonzero(~held_out)):
        digest.update(train.astype("<i8").tobytes())
    return digest.hexdigest()
