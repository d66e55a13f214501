"""Chooses the files of a data source: one file, a glob, or a subset and split of a folder."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from fsspec.utils import glob_translate
from upath import UPath

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.sources import DataSource
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.data.images.files import ImageFolder
from finetune_trainer.data.readers.formats import FORMATS, format_of
from finetune_trainer.data.readers.rows import ClassNames
from finetune_trainer.data.row_warnings import FileOmission, listed
from finetune_trainer.data.sources.data_folders import Listing
from finetune_trainer.data.sources.splits import HELD_OUT, TRAIN, held_out_words, splits_by_name, standard_name

if TYPE_CHECKING:
    from finetune_trainer.data.sources.hub_layout import Card

_METADATA_FILE = re.compile(r"(readme|licen[cs]e|notice)(\.(md|txt|rst))?|(dataset_infos?|dataset_dict|state)\.json")
_IMAGE_FILE = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?|avif)$", re.IGNORECASE)
_ROWS_IN_ANOTHER_FORMAT = re.compile(
    r"\.(xls[mb]?|ods|numbers|feather|avro|orc|(jsonl?|csv|tsv)\.(bz2|xz|lz4|zip))$", re.IGNORECASE
)
_SETTINGS_THAT_ARE_DETECTED = frozenset({"sep", "delimiter", "encoding", "compression", "lines", "chunksize"})
_CARD = "README.md"
_CARD_KEYS = re.compile(r"\A\s*---.*?^(configs|dataset_info):", re.DOTALL | re.MULTILINE)
_MAX_DESCRIPTION_BYTES = 4 * 2**20


@dataclass(frozen=True)
class DataFile:
    path: UPath
    name: str
    """The name that messages use for it."""
    field: str
    """The field of the spec that names it."""
    address: str
    """The canonical address, which is the same whichever URI led to the file."""
    images: Callable[[Collection[str]], ImageFolder]
    """A function that returns the folder of the images to which the file's rows refer by the given paths."""
    rows: range | None = None
    """The indices of the rows that a slice of the split selects, or None for all rows."""


@dataclass
class FileChoice:
    """Chooses among the files of a listing. `warn` is called for those that are left out."""

    listing: Listing
    source: DataSource
    uri_field: str
    warn: Callable[[str], object]
    is_held_out: bool = False
    """Whether this is `evalUri`, which takes a folder's held-out split."""
    reserved: Collection[str] = ()
    """The addresses of the files that `evalUri` has taken."""
    class_names: ClassNames = field(default_factory=ClassNames)
    """The class names from the dataset card. Calling `names` sets them."""

    def names(self) -> list[str]:
        """Returns the names of the chosen files, in the order in which they are read."""
        if self.listing.file:
            return self._single_file(self.listing.file)
        names = self.readable(format_of)
        with named_storage_errors(self.uri_field):
            if self.listing.pattern:
                return self._of_glob(names)
            return self._of_folder(self._without_caches(names))

    def readable(self, has_reader: Callable[[str], object]) -> list[str]:
        """Returns every data file that the folder or glob holds."""
        names, pattern, uri = self.listing.folder.names, self.listing.pattern, self.source.uri
        visible = sorted(n for n in names if not any(part.startswith((".", "_", "~$")) for part in n.split("/")))
        if pattern:
            visible = [name for name in visible if re.match(glob_translate(pattern), name)]
        data = [name for name in visible if not _METADATA_FILE.fullmatch(PurePosixPath(name).name.lower())]
        chosen = list(filter(has_reader, data))
        if not visible:
            raise JobError(Reason.DATASET_NOT_FOUND, f"found no file at {uri}", self.uri_field)
        if not chosen:
            message = f"{uri} holds {', '.join(visible[:3])}, but no file that ends in {', '.join(FORMATS)}"
            if uri.startswith("hf://") and any(name.endswith(".py") for name in visible):
                message += "; scripts are not run, so add @refs/convert/parquet for the hub's own copy"
            raise JobError(Reason.DATASET_NOT_FOUND, message, self.uri_field)
        if unknown := [name for name in data if not (has_reader(name) or _IMAGE_FILE.search(name))]:
            self.warn(f"files of unknown format are not read: {len(unknown):,}, such as {unknown[0]}")
        return chosen

    def fetch(self, names: list[str], *, one_by_one: bool, label: str = "") -> Iterator[DataFile]:
        """Yields the fetched files. With `one_by_one`, a hub file is downloaded only when the iterator reaches it."""
        folder = self.listing.folder
        for group in ([name] for name in names) if one_by_one else [names]:
            for name, path in zip(group, folder.fetch(group), strict=True):
                images = partial(folder.images, name)
                yield DataFile(path, label + folder.prefix + name, self.uri_field, folder.address(name), images)

    def _single_file(self, name: str) -> list[str]:
        if self.source.subset and format_of(name) != "workbook" and not self.is_held_out:
            raise self._refusal(f"{self.source.uri} is one file, which has no subsets; name its folder", "subset")
        if self.source.split and standard_name(self.source.split) != TRAIN:
            return self._split(splits_by_name([name]))
        return [name]

    def _of_glob(self, names: list[str]) -> list[str]:
        """Chooses all the files that a glob matches, unless a subset or split narrows them."""
        names = self._unreserved(self._in_subset_folder(names))
        if self.source.split:
            return self._split(splits_by_name(names))
        subject = set.intersection(*map(held_out_words, names))
        if not self.is_held_out and (held_out := [name for name in names if held_out_words(name) - subject]):
            self.warn(f"{held_out[0]} is named like held-out data, and is trained because the glob matches it")
        return names

    def _of_folder(self, names: list[str]) -> list[str]:
        card = self._card()
        subset_name = self._subset_name(card) if card and card.subsets else None
        if card:
            self.class_names = card.class_names(subset_name)
        if card and subset_name is not None:
            return self._split(self._splits_of_card(card, subset_name, names), is_declared=True)
        if "dataset_dict.json" in self.listing.folder.names:
            folders = self._description("dataset_dict.json", "splits")
            splits = {str(split): [name for name in names if name.startswith(f"{split}/")] for split in folders}
            return self._split(splits, is_declared=True)
        names = self._unreserved(self._in_subset_folder(names))
        self._note_unread_rows(names)
        return self._split(splits_by_name(names), is_declared=self.listing.folder.has_subset_folders)

    def _note_unread_rows(self, names: list[str]) -> None:
        """Refuses files of rows in an unsupported format, unless they look like copies of files that are read."""
        stems = {name.partition(".")[0] for name in names}
        folders = {PurePosixPath(name).parent for name in names}
        for name in filter(_ROWS_IN_ANOTHER_FORMAT.search, self.listing.folder.names):
            is_hidden = PurePosixPath(name).name.startswith((".", "_", "~$"))
            if PurePosixPath(name).parent in folders and name.partition(".")[0] not in stems and not is_hidden:
                advice = "save it as JSON Lines, CSV or Parquet, or name the other files with a glob"
                self.warn(FileOmission(f"{name} may hold rows, in a format that is not read; {advice}"))

    def _card(self) -> "Card | None":
        text = self._read(_CARD).decode("utf-8-sig", "replace") if _CARD in self.listing.folder.names else ""
        if not _CARD_KEYS.match(text):
            return None
        from finetune_trainer.data.sources.hub_layout import Card

        try:
            return Card(text)
        except ValueError as error:
            raise self._refusal(
                f"{_CARD} cannot be read as a dataset card: {error}; fix it, or name the data files"
            ) from error

    def _subset_name(self, card: "Card") -> str:
        name = self.source.subset or card.default
        if name not in card.subsets and self.is_held_out:
            name = card.default  # evalUri takes the subset of uri only if it has one of that name.
        if name is None or name not in card.subsets:
            raise self._no_subset(list(card.subsets))
        return name

    def _splits_of_card(self, card: "Card", subset_name: str, names: list[str]) -> dict[str, list[str]]:
        from finetune_trainer.data.sources.hub_layout import declared_splits

        subset = card.subsets[subset_name]
        if subset.reader_settings:
            problem = f"{_CARD} gives reader settings, which are not applied: {listed(subset.reader_settings)}"
            changes_rows = not _SETTINGS_THAT_ARE_DETECTED.issuperset(subset.reader_settings)
            self.warn(
                FileOmission(f"{problem}; to read them without these settings, name the files with a glob")
                if changes_rows
                else problem
            )
        if subset.patterns is not None:
            return declared_splits(subset, names)
        inside = [name for name in names if PurePosixPath(name).is_relative_to(subset.folder)]
        return splits_by_name(inside) if inside else {TRAIN: []}

    def _in_subset_folder(self, names: list[str]) -> list[str]:
        """Returns the files of the chosen subset. Without a dataset card, a subset is a folder of that name."""
        folders = list(dict.fromkeys(part for name in names for part in name.split("/")[:-1]))
        subset = self.source.subset
        if self.listing.folder.has_subset_folders:
            folders = list(dict.fromkeys(name.partition("/")[0] for name in names))
            subset = subset or (folders[0] if len(folders) == 1 else "default")
        elif subset is None or (self.is_held_out and subset not in folders):
            return names
        if subset not in folders:
            raise self._no_subset(folders)
        return [name for name in names if subset in name.split("/")[:-1]]

    def _split(self, splits: dict[str, list[str]], *, is_declared: bool = False) -> list[str]:
        """Chooses a split's files.

        If only the file names imply that there are several splits, the user has to choose.
        """
        if wanted := self.source.split:
            name = next((name for name in (wanted, standard_name(wanted)) if name in splits), None)
            if name is None:
                raise self._refusal(f"{self.source.uri} has no split {wanted}; it has {listed(splits)}", "split")
        elif self.is_held_out and (held_out := [s for kind in HELD_OUT for s in splits if kind in held_out_words(s)]):
            name = held_out[0]
            if len(splits) > 1:
                self.warn(f"evalUri has the splits {listed(splits)}, of which {name} is held out")
        elif len(splits) == 1:
            (name,) = splits
            if held_out_words(name):
                self.warn(f"{self.source.uri} has only a {name} split, which is trained")
        elif is_declared and TRAIN in splits and not self.is_held_out:
            name = TRAIN
        else:
            raise self._several_splits(splits)
        if not splits[name]:
            message = f"{self.source.uri} describes a split {name}, but holds no readable file of it"
            raise JobError(Reason.DATASET_NOT_FOUND, message, self.uri_field)
        return self._unreserved(splits[name])

    def _unreserved(self, names: list[str]) -> list[str]:
        """Leaves out the files that `evalUri` has taken. If it has taken them all, they stay, and the caller warns."""
        if not self.reserved:
            return names
        return [name for name in names if self.listing.folder.address(name) not in self.reserved] or names

    def _without_caches(self, names: list[str]) -> list[str]:
        """Keeps only the Arrow files that `save_to_disk` listed in state.json.

        Other Arrow files beside them are caches, or are left from an earlier save.
        """
        for state in (name for name in self.listing.folder.names if PurePosixPath(name).name == "state.json"):
            prefix = state.removesuffix("state.json")
            if beside := {name for name in names if re.fullmatch(rf"{re.escape(prefix)}[^/]*\.arrow", name)}:
                saved = {f"{prefix}{file['filename']}" for file in self._description(state, "_data_files")}
                if missing := sorted(saved - beside):
                    raise self._refusal(f"{state} lists {missing[0]}, which is missing; copy the whole folder")
                names = [name for name in names if name in saved or name not in beside]
        return names

    def _description(self, name: str, key: str) -> list[dict[str, str]]:
        try:
            return list(json.loads(self._read(name))[key])
        except (ValueError, KeyError, TypeError) as error:
            raise self._refusal(
                f"{name} is not in the format that save_to_disk writes; save the dataset again"
            ) from error

    def _read(self, name: str) -> bytes:
        (path,) = self.listing.folder.fetch([name])
        with path.open("rb") as stream:
            return stream.read(_MAX_DESCRIPTION_BYTES)

    def _no_subset(self, subsets: list[str]) -> JobError:
        problem = f"has no subset {self.source.subset}" if self.source.subset else "has several subsets"
        advice = f"choose one of {listed(subsets)}" if subsets else "it has none, so remove this field"
        return self._refusal(f"{self.source.uri} {problem}; {advice}", "subset")

    def _several_splits(self, splits: dict[str, list[str]]) -> JobError:
        chosen = next((name for name in splits if name.startswith(TRAIN)), next(iter(splits)))
        ways = [] if self.is_held_out else [f"with split: {chosen}"]
        if pattern := _glob_for(splits[chosen], [name for names in splits.values() for name in names]):
            ways.append(f"as in {self.source.uri.rstrip('/')}/{pattern}")
        advice = ", or ".join(ways) or "with a glob"
        return self._refusal(f"{self.source.uri} holds several splits ({listed(sorted(splits))}); choose one, {advice}")

    def _refusal(self, message: str, key: str | None = None) -> JobError:
        field = self.uri_field if key is None else f"{self.uri_field.rpartition('.')[0]}.{key}"
        return JobError(Reason.DATASET_INVALID, message, field)


def _glob_for(wanted: list[str], names: list[str]) -> str | None:
    """Returns a glob that matches only the wanted files, such as data/train* for data/train-0.parquet, or None."""
    if not wanted:
        return None
    candidates = (re.sub(r"(?i)(train)[^/]*$|(train[^/]*/).*", r"\1\2*", wanted[0], count=1), wanted[0])
    exact = (c for c in candidates if {name for name in names if re.match(glob_translate(c), name)} == set(wanted))
    return next(exact, None)
