"""A job's data files, and the shapes that their first rows show."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from finetune_api.assignment import Assignment
from finetune_trainer.data.encoder import RowEncoder
from finetune_trainer.data.scan import Scanner
from finetune_trainer.data.sources.dataset import DataFile, find_data_files

URI_FIELD, EVAL_URI_FIELD = "spec.dataset.uri", "spec.dataset.evalUri"


@dataclass(frozen=True)
class Dataset:
    train: list[DataFile]
    eval: list[DataFile]
    scanner: Scanner
    encoder: type[RowEncoder]
    file_warnings: list[str]
    """Warnings about the choice of files."""

    @cached_property
    def shapes(self) -> list[str]:
        firsts = (next(self.scanner.batches(file, lambda _: None), None) for file in self.train + self.eval)
        return sorted({batch.shape.name for batch in firsts if batch})

    def check_first_rows(self) -> None:
        """Most mistakes show here, with no model needed."""
        self.encoder.check_shapes(self.shapes)


def has_chats(shapes: Collection[str]) -> bool:
    return bool(set(shapes) - {"text", "pre-tokenized"})


def find_dataset(assignment: Assignment, encoder: type[RowEncoder]) -> Dataset:
    """Finds the files, and reads no rows."""
    spec = assignment.spec.dataset
    file_warnings: list[str] = []
    train = find_data_files(spec.uri, URI_FIELD, assignment, file_warnings.append)
    held_out = find_data_files(spec.eval_uri, EVAL_URI_FIELD, assignment, file_warnings.append) if spec.eval_uri else []
    trained = {file.path for file in train}
    if both := [file.name for file in held_out if file.path in trained]:
        file_warnings.append(f"{both[0]} is in uri and in evalUri, so its loss is not held out; leave it out of uri")
    return Dataset(train, held_out, Scanner(spec.columns, text_by_line=encoder.text_by_line), encoder, file_warnings)
