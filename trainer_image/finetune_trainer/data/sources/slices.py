"""Reads a `split` such as train[:20%]+test as the datasets library does, and finds those rows in the split's files."""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.data.sources.dataset import DataFile

_FORMS = "write it as train[:20%], train[10:20], train[-10%:] or train[:10%]+test, with whole numbers and no spaces"

CountRows = Callable[[DataFile, int | None], int]
"""Counts a file's rows, and may stop once it has reached the given number."""


@dataclass(frozen=True)
class SplitSlice:
    """One term of a sum of splits, such as train[:20%]."""

    split: str | None
    bounds: str = ""
    """What follows the split's name, or an empty string for the whole split."""
    field: str = ""

    def files(self, files: Iterable[DataFile], count_rows: CountRows) -> Iterator[DataFile]:
        """Yields those of the split's files that hold rows of the slice, each with the range of these rows."""
        if not self.bounds:
            yield from files
            return
        counts = {}
        if self._needs_size:
            files = list(files)
            counts = {file.name: count_rows(file, None) for file in files}
        rows = self._rows(sum(counts.values()) if self._needs_size else sys.maxsize)
        seen = 0
        for file in files:
            count = counts[file.name] if counts else count_rows(file, rows.stop - seen)
            if own := range(max(rows.start - seen, 0), min(rows.stop - seen, count)):
                yield replace(file, rows=own)
            seen += count
            if seen >= rows.stop:  # Later files are then neither downloaded nor read.
                break
        if seen <= rows.start:
            raise self._empty(seen)

    @property
    def _needs_size(self) -> bool:
        return "%" in self.bounds or "-" in self.bounds

    def _rows(self, size: int) -> range:
        from datasets import ReadInstruction

        try:
            (part,) = ReadInstruction.from_spec(f"split{self.bounds}").to_absolute({"split": size})
        except ValueError as error:
            raise _malformed(f"{self.split}{self.bounds}", error, self.field) from error
        if part.to <= part.from_:
            raise self._empty(size if self._needs_size else None)
        return range(part.from_, part.to)

    def _empty(self, size: int | None) -> JobError:
        cause = "it does not end after its start" if size is None else f"the split has {size:,}"
        message = f"{self.split}{self.bounds} selects no rows, as {cause}; choose other bounds"
        return JobError(Reason.DATASET_INVALID, message, self.field)


def parse_split(text: str | None, field: str) -> list[SplitSlice]:
    """Returns the terms of `text`. A plain name is not parsed, since a folder's split may have any name."""
    if text is None or not set(text) & set("[]+%:"):
        return [SplitSlice(text)]
    from datasets import ReadInstruction  # Importing it takes a second.

    terms = [term.strip().partition("[") for term in text.split("+")]
    try:
        ReadInstruction.from_spec(text.strip())
    except ValueError as error:
        raise _malformed(text, error, field) from error
    return [SplitSlice(name, bracket + rest, field) for name, bracket, rest in terms]


def _malformed(text: str, error: ValueError, field: str) -> JobError:
    return JobError(Reason.INVALID_SPEC, f"{text!r} is not a valid slice ({str(error).rstrip('.')}); {_FORMS}", field)
