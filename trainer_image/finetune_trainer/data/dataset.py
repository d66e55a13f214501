"""Finds a job's data sources, with their files and the row shapes that their first rows show."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.sources import DataSource
from finetune_api.splits import split_terms
from finetune_trainer.base.storage.entries import fingerprint
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.data.accounting import IgnoreList
from finetune_trainer.data.answer_column import AnswerUse
from finetune_trainer.data.encoder import RowEncoder
from finetune_trainer.data.scan import RowBatch, Scanner
from finetune_trainer.data.shapes.fields import RowFields
from finetune_trainer.data.sources.data_folders import SAMPLES_NAME, list_data, output_inside
from finetune_trainer.data.sources.dataset import DataFile, FileChoice
from finetune_trainer.data.sources.slices import SplitSlice
from finetune_trainer.data.trained_prompts import NO_PROMPTS, Hashes, trained_by_parent

EVAL_URI_FIELD = "spec.dataset.evalUri"

ChooseFiles = Callable[[FileChoice], list[str]]


@dataclass(frozen=True)
class Source:
    spec: DataSource
    field: str
    files: list[DataFile]
    scanner: Scanner
    is_folder: bool

    def batches(self, warn: Callable[[str], object]) -> Iterator[RowBatch]:
        rows_left = self.spec.max_rows
        for number, file in enumerate(self.files):
            for batch in self.scanner.batches(file, warn, rows_left):
                if rows_left is not None:
                    rows_left -= sum(not row.continues for row in batch.rows)
                yield replace(batch, file_number=number)

    def row_at(self, file: int, number: int) -> tuple[str, RowFields]:
        """Reads a row again for an error message, and returns its location and its trained columns."""
        batches = self.scanner.batches(self.files[file], lambda _: None, None)
        batch, row = next(islice(((batch, row) for batch in batches for row in batch.rows), number, None))
        return batch.place(row), {name: batch.fields(row).get(name) for name in batch.shape.columns}

    def fingerprints(self) -> list[tuple[str, str]]:
        """Returns each file's name with a fingerprint of its content.

        A sliced file's name includes its rows, since they also depend on the sizes of the split's other files.
        """
        with named_storage_errors(self.field):
            return [(f"{file.name}{file.rows or ''}", fingerprint(file.path)) for file in self.files]

    @cached_property
    def shapes(self) -> set[str]:
        firsts = (next(self.scanner.batches(file, lambda _: None, self.spec.max_rows), None) for file in self.files)
        return {batch.shape.name for batch in firsts if batch}


@dataclass(frozen=True)
class Dataset:
    train: list[Source]
    eval: list[Source]
    """The source of `evalUri`, if there is one."""
    encoder: type[RowEncoder]
    file_warnings: list[str]
    """Warnings about the choice of files."""
    trained_before: Hashes
    """The hashes of the prompts that earlier stages have trained."""
    is_lenient: bool = False
    """Whether the examples are for a run that began under the lenient rules, and has to get the same ones again."""

    @property
    def shapes(self) -> list[str]:
        return sorted({shape for source in self.train + self.eval for shape in source.shapes})

    @property
    def follows_a_run(self) -> bool:
        """Whether the model lies in the output of the run that trained it."""
        return len(self.trained_before) > 0

    def check_first_rows(self) -> None:
        """Checks that the objective can train on the row shapes. This catches most mistakes, and needs no model."""
        self.encoder.check_shapes(self.shapes)
        graded = [source for source in self.eval or self.train if source.scanner.answers.has_graders]
        if graded and all(source.shapes == {"text"} for source in graded):
            raise nothing_to_grade("they are plain text, which has no prompt to answer", graded[0].field)


def nothing_to_grade(cause: str, field: str) -> JobError:
    fix = "Hold out chats, or rows whose prompt and answer spec.dataset.columns names, or remove spec.graders"
    return JobError(Reason.DATASET_INVALID, f"none of the held-out rows can be graded: {cause}. {fix}", field)


def has_chats(shapes: Collection[str]) -> bool:
    return bool(set(shapes) - {"text", "pre-tokenized"})


def find_dataset(
    assignment: Assignment,
    encoder: type[RowEncoder],
    choose: ChooseFiles = FileChoice.names,
    trained_before: Hashes | None = None,
) -> Dataset:
    """Finds the dataset's files. It reads rows only to place a slice, and to learn how many files `maxRows` needs.

    Without `trained_before`, the prompts of earlier stages are read from the output folder that contains the model.
    """
    spec = assignment.spec.dataset
    ignored = IgnoreList(spec.ignore or ()).columns

    def find(source: DataSource, field: str, warnings: list[str], reserved: Collection[str] = ()) -> Source:
        slices = [SplitSlice(name, bounds, field) for name, bounds in split_terms(source.split, field)]
        listing = list_data(source.uri, field, assignment)
        chosen = []
        for part in slices:
            whole_split = source.model_copy(update={"split": part.split})
            choice = FileChoice(listing, whole_split, field, warnings.append, field == EVAL_URI_FIELD, reserved)
            chosen.append((part, choose(choice)))
        sheet = source.subset if listing.file and not choice.is_held_out else None
        answers = AnswerUse.of(assignment.spec, source, is_eval_uri=choice.is_held_out)
        family = encoder.shapes.for_source(source)
        scanner = Scanner(source, field, encoder.text_by_line, sheet, choice.class_names, family, ignored, answers)
        label = f"{field.split('.')[-2]} " if spec.mix and not choice.is_held_out else ""
        one_by_one = source.max_rows is not None or any(part.bounds for part in slices)
        files = chain.from_iterable(
            part.files(choice.fetch(names, one_by_one=one_by_one, label=label), scanner.count_rows)
            for part, names in chosen
        )
        has_several = sum(len(names) for _, names in chosen) > 1
        needed = _files_for(source.max_rows, files, scanner) if source.max_rows and has_several else files
        return Source(source, field, list(needed), scanner, is_folder=not (listing.file or listing.pattern))

    warnings: list[str] = []
    eval_warnings: list[str] = []
    held_out = [find(source, EVAL_URI_FIELD, eval_warnings) for source in spec.eval_sources()]
    reserved = {file.address: file.name for source in held_out for file in source.files}
    train = [find(source, field, warnings, reserved) for field, source in spec.training_sources().items()]
    warnings += eval_warnings
    if assignment.spec.training.answers_per_prompt:
        _refuse_file_in_place_of_samples([*train, *held_out], assignment)
    if trained_before is None:
        trained_before = trained_by_parent(assignment.spec.model, assignment.claims)
    if trained_before is None and (spec.eval_fraction or spec.eval_uri or assignment.spec.holds_out_all_rows):
        warnings.append("the earlier stage kept no list of its prompts, so it may have trained some held-out rows")
    return Dataset(train, held_out, encoder, warnings, NO_PROMPTS if trained_before is None else trained_before)


def _refuse_file_in_place_of_samples(sources: list[Source], assignment: Assignment) -> None:
    for file in (file for source in sources for file in source.files):
        if file.path.name == SAMPLES_NAME and output_inside(file.path.parent, assignment) == "":
            message = f"{file.name} lies where this job writes its sampled answers; rename it, or choose another output"
            raise JobError(Reason.OUTPUT_CONFLICT, message, file.field)


def _files_for(rows: int, files: Iterator[DataFile], scanner: Scanner) -> Iterator[DataFile]:
    """Yields files until they hold `rows` rows in total, so that later files are neither downloaded nor hashed."""
    for file in files:
        yield file
        rows -= sum(not row.continues for batch in scanner.batches(file, lambda _: None, rows) for row in batch.rows)
        if rows == 0:
            return
