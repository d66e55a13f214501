"""A job's data files, and the shapes that their first rows show."""

from dataclasses import dataclass
from functools import cached_property

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.data.scan import Scanner
from finetune_trainer.data.sources.dataset import DataFile, find_data_files

URI_FIELD, EVAL_URI_FIELD = "spec.dataset.uri", "spec.dataset.evalUri"


@dataclass(frozen=True)
class Dataset:
    train: list[DataFile]
    eval: list[DataFile]
    scanner: Scanner
    masked: bool
    remarks: list[str]
    """About the choice of files."""

    @cached_property
    def shapes(self) -> list[str]:
        firsts = (next(self.scanner.batches(file, lambda _: None), None) for file in self.train + self.eval)
        return sorted({batch.shape.name for batch in firsts if batch})

    @property
    def has_chats(self) -> bool:
        return bool(set(self.shapes) - {"text", "pre-tokenized"})

    def check_first_rows(self) -> None:
        """Most mistakes show here, with no model needed."""
        if self.has_chats and self.masked:
            message = "masked-lm trains on plain text, and these rows are chats; name a column, as in {text: COLUMN}"
            raise JobError(Reason.DATASET_INVALID, message, "spec.dataset.columns")


def find_dataset(assignment: Assignment) -> Dataset:
    """Reads no rows."""
    spec = assignment.spec.dataset
    masked = assignment.spec.training.objective == "masked-lm"
    remarks: list[str] = []
    train = find_data_files(spec.uri, URI_FIELD, assignment, remarks.append)
    held_out = find_data_files(spec.eval_uri, EVAL_URI_FIELD, assignment, remarks.append) if spec.eval_uri else []
    trained = {file.path for file in train}
    if both := [file.name for file in held_out if file.path in trained]:
        remarks.append(f"{both[0]} is in uri and in evalUri, so its loss is not held out; leave it out of uri")
    return Dataset(train, held_out, Scanner(spec.columns, text_by_line=masked), masked, remarks)
