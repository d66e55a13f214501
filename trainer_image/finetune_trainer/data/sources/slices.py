"""Finds the rows of a slice such as train[:20%] in a split's files. The datasets library places the bounds."""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.splits import invalid_slice, split_field
from finetune_trainer.data.sources.dataset import DataFile

CountRows = Callable[[DataFile, int | None], int]
"""Counts a file's rows, and may stop once it has reached the given number."""


@dataclass(frozen=True)
class SplitSlice:
    """One term of a sum of splits, such as train[:20%]."""

    split: str | None
    bounds: str
    """What follows the split's name, or an empty string for the whole split."""
    uri_field: str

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
        from datasets import ReadInstruction  # Importing it takes a second.

        try:
            (part,) = ReadInstruction.from_spec(f"split{self.bounds}").to_absolute({"split": size})
        except ValueError as error:
            raise invalid_slice(f"{self.split}{self.bounds}", str(error), self.uri_field) from error
        if part.to <= part.from_:
            raise self._empty(size if self._needs_size else None)
        return range(part.from_, part.to)

    def _empty(self, size: int | None) -> JobError:
        cause = "it does not end after its start" if size is None else f"the split has {size:,}"
        message = f"{self.split}{self.bounds} selects no rows, as {cause}; choose other bounds"
        return JobError(Reason.DATASET_INVALID, message, split_field(self.uri_field))
