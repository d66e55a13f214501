"""Uses the `datasets` library to find subsets and splits, from a dataset card and from file names.

Importing that library takes a second, so this module is imported only for a folder of several files.
"""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from datasets.data_files import get_data_patterns, resolve_pattern, sanitize_patterns
from datasets.info import DatasetInfosDict
from datasets.utils.metadata import MetadataConfigs
from huggingface_hub import DatasetCard, DatasetCardData

from finetune_trainer.data.readers.rows import ClassNames

Splits = dict[str, list[str]]
"""The names of each split's files."""

_LAYOUT_SETTINGS = ("data_files", "data_dir", "default", "features", "description", "version")


@dataclass(frozen=True)
class Subset:
    """One config of a card."""

    folder: str
    patterns: dict[str, list[str]] | None
    """The file patterns of each split, or None if the splits are to be inferred from the file names."""
    reader_settings: list[str]
    """The names of its options for the library's own readers, such as `sep`."""


class Card:
    """A parsed dataset card. The constructor raises ValueError for a card that the library cannot use."""

    def __init__(self, text: str) -> None:
        try:
            self._data = DatasetCard(text, ignore_metadata_errors=True).data
            self._configs = MetadataConfigs.from_dataset_card_data(self._data)
            self.subsets = {str(name): _subset(settings) for name, settings in self._configs.items()}
            default = self._configs.get_default_config_name()
        except Exception as error:  # The library checks little, and fails with whatever error a wrong type causes.
            raise ValueError(" ".join(str(error).split())[:200]) from error
        self.default = None if default is None else str(default)

    def class_names(self, subset: str | None) -> ClassNames:
        described = self._data.get("dataset_info") or []
        for info in described if isinstance(described, list) else [described]:
            if isinstance(info, dict) and (subset is None or str(info.get("config_name", "default")) == subset):
                labels = [item for item in info.get("features") or [] if "class_label" in str(item)]
                labels_only = DatasetCardData(dataset_info={"features": labels})
                features = DatasetInfosDict.from_dataset_card_data(labels_only)["default"].features
                return ClassNames.of(features.to_dict() if features else {})
        return ClassNames()


def declared_splits(subset: Subset, names: Sequence[str]) -> Splits:
    assert subset.patterns is not None
    with _skeleton(names) as root:
        return _resolved(subset.patterns, root, root / subset.folder)


def inferred_splits(names: Sequence[str]) -> Splits:
    """Infers splits from the file names, as the library does. A file may be in several splits, or in none."""
    with _skeleton(names) as root, suppress(FileNotFoundError):
        return _resolved(get_data_patterns(str(root)), root, root)
    return {}


def _subset(settings: dict[str, Any]) -> Subset:
    folder = str(settings.get("data_dir") or "")
    patterns = None if settings.get("data_files") is None else sanitize_patterns(settings["data_files"])
    for path in (folder, *(path for paths in (patterns or {}).values() for path in paths)):
        # The library would follow such a path to another folder, or to another host.
        if "://" in path or "::" in path or path.startswith("/") or ".." in PurePosixPath(path).parts:
            raise ValueError(f"it names {path:.100}, which is outside the dataset's folder")
    return Subset(folder, patterns, [str(name) for name in settings if name not in _LAYOUT_SETTINGS])


@contextmanager
def _skeleton(names: Sequence[str]) -> Iterator[Path]:
    """Yields a temporary folder of empty files with these names.

    The library can then resolve the layout of a bucket or a repository without fetching from it.
    """
    with tempfile.TemporaryDirectory(prefix="finetune-") as scratch:
        root = Path(scratch).resolve()
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).touch()
        yield root


def _resolved(patterns: dict[str, list[str]], root: Path, base: Path) -> Splits:
    def matches(pattern: str) -> list[str]:
        try:
            return [Path(path).relative_to(root).as_posix() for path in resolve_pattern(pattern, str(base))]
        except FileNotFoundError:
            return []  # Most of the library's patterns match nothing, and the caller judges an empty split.

    found = {str(split): [name for item in items for name in matches(item)] for split, items in patterns.items()}
    return {split: list(dict.fromkeys(names)) for split, names in found.items()}
